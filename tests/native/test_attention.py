"""Attention against float64, across spans, threads and types of cache. This file needs no torch, so
it also runs under the sanitizers."""

import numpy as np
import pytest
from programs import SETS

from forerun._native import PAGE_SLOTS, Cache, CacheType, Program, ThreadPool, View

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 24, 0.4
WIDTH = (HEADS + 2 * KV_HEADS) * DIM
TREE = [-1, 0, 0, 1, 2, 3, 4, 6, 5, 8, -1, 9]


class Layer:
    """Takes each row's queries, keys and values, and gives the results and then the entropies."""

    def __init__(self, kernels, cache_type, window, threads, causal=True):
        self.cache = Cache(1, KV_HEADS, DIM, window, CacheType[cache_type])
        self.program = program = Program(kernels, ThreadPool(threads), [self.cache])
        given, width = program.add_register(WIDTH, False), HEADS * DIM
        out = View(program.add_register(width + HEADS, False), 0, width + HEADS)
        keys, values = (View(given, width + i * KV_HEADS * DIM, KV_HEADS * DIM) for i in (0, 1))
        program.add("input", View(given, 0, WIDTH))
        numbers = [0, 0, SCALE, not causal]
        program.add("attend", out, [View(given, 0, width), keys, values], numbers)
        program.add("output", out)
        self.pages = [self.cache.allocate() for _ in range(2048 // PAGE_SLOTS)]
        for page in self.pages:
            self.cache.fill(page, 0xFF)

    def run(self, committed, rows, parents=None):
        parents = parents or list(range(-1, len(rows) - 1))
        segment = [self.pages], committed, parents, [0] * len(rows), 0
        return self.program.run([segment], [np.ascontiguousarray(rows)])[0]


def random_rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, WIDTH)).astype(np.float32)


def in_float64(rows, window, causal=True):
    heads = np.float64(rows).reshape(len(rows), -1, DIM).transpose(1, 0, 2)
    queries, keys, values = np.split(heads, [HEADS, HEADS + KV_HEADS])
    keys, values = (np.repeat(each, HEADS // KV_HEADS, axis=0) for each in (keys, values))
    back = np.subtract.outer(*[np.arange(len(rows))] * 2)
    seen = ((back >= 0) | (not causal)) & (abs(back) < (window or len(rows)))
    weights = np.exp(SCALE * queries @ keys.transpose(0, 2, 1)) * seen
    weights /= weights.sum(-1, keepdims=True)
    entropies = -(weights * np.log2(weights + 1e-300)).sum(-1)
    return np.hstack([*(weights @ values), entropies.T])


def path_to(row):
    return [*path_to(TREE[row]), row] if row >= 0 else []


@pytest.mark.parametrize("window", [0, 600])
@pytest.mark.parametrize(("cache_type", "error"), [("f32", 3e-6), ("f16", 1e-3), ("int8", 0.02)])
def test_results_and_entropies_match_float64(cache_type, error, window):
    exact = in_float64(rows := random_rows(1200), window)
    for kernels in SETS:
        wrong = Layer(kernels, cache_type, window, 2).run(0, rows) - exact
        assert wrong[:, :-HEADS].std() < error * exact[:, :-HEADS].std()
        assert np.abs(wrong[:, -HEADS:]).max() < 15 * error


@pytest.mark.parametrize("window", [0, 3, 600])
@pytest.mark.parametrize("length", [0, 505, 1100])
def test_the_rows_of_a_block_can_see_each_other(length, window):
    exact = in_float64(rows := random_rows(length + 16), window, causal=False)[length:]
    found = []
    for threads in (1, 3, 16):
        layer = Layer(SETS[0], "f32", window, threads, causal=False)
        if length:
            layer.run(0, rows[:length])
        found.append(layer.run(length, rows[length:]))
    np.testing.assert_allclose(found[0], exact, atol=5e-5, rtol=0)
    assert len({each.tobytes() for each in found}) == 1
    with pytest.raises(ValueError, match="must form a chain"):
        layer.run(length, rows[: len(TREE)], TREE)


@pytest.mark.parametrize("window", [0, 3, 600])
@pytest.mark.parametrize("cache_type", ["f32", "f16", "int8"])
@pytest.mark.parametrize("length", [508, 1020, 1024, 1600])
def test_a_node_has_the_bits_of_its_path_on_any_number_of_threads(length, cache_type, window):
    prompt, tree, following = random_rows(length), random_rows(len(TREE), 1), random_rows(1, 2)
    for kernels in (SETS[0], SETS[-2:][0]):
        alone = Layer(kernels, cache_type, window, 1)
        alone.run(0, prompt)
        expected = [alone.run(length, tree[path_to(row)])[-1] for row in range(len(TREE))]
        path = path_to(len(TREE) - 1)
        after = alone.run(length + len(path), following)
        assert np.isfinite(expected).all()
        for threads in (2, 3, 16):
            layer = Layer(kernels, cache_type, window, threads)
            layer.run(0, prompt[:-100])
            layer.run(length - 100, prompt[-100:])
            assert layer.run(length, tree[:1]).tobytes() == expected[0].tobytes()
            layer.run(length, tree[:5], TREE[:5])  # as a draft model grows its tree
            assert layer.run(length, tree[5:], TREE).tobytes() == np.array(expected[5:]).tobytes()
            layer.run(length, random_rows(len(TREE), 9))  # so that they must be stored again
            assert layer.run(length, tree, TREE).tobytes() == np.array(expected).tobytes()
            layer.cache.move_slots(layer.pages, [length + row for row in path], length)
            assert layer.run(length + len(path), following).tobytes() == after.tobytes()


def test_sequences_in_one_pass_have_the_bits_that_they_have_alone():
    layer, rows = Layer(SETS[0], "f16", 0, 16), [random_rows(len(TREE), 1), random_rows(1, 2)]
    tables = layer.pages, [layer.cache.allocate() for _ in layer.pages]
    segments, expected = [], []
    for pages, length, own in zip(tables, (1020, 1536), rows, strict=True):
        layer.pages, parents = pages, TREE[: len(own)]
        layer.run(0, random_rows(length, length))
        expected.append(layer.run(length, own, parents))
        layer.run(length, random_rows(len(own), 9))  # so that the pass must store them again
        segments.append(([pages], length, parents, [0] * len(own), 0))
    (found,) = layer.program.run(segments, [np.vstack(rows)])
    assert found.tobytes() == np.vstack(expected).tobytes()


@pytest.mark.parametrize("cache_type", ["f32", "f16", "int8"])
@pytest.mark.parametrize("column", [HEADS * DIM, WIDTH - 1])
def test_a_nan_reaches_its_descendants_and_no_other_row(cache_type, column):
    tree = random_rows(len(TREE), 1)
    tree[2, column] = np.nan
    for kernels in SETS:
        (layer := Layer(kernels, cache_type, 0, 2)).run(0, random_rows(510))
        poisoned = np.isnan(layer.run(510, tree, TREE)).any(axis=1)
        assert poisoned.tolist() == [2 in path_to(row) for row in range(len(TREE))]


@pytest.mark.parametrize("cache_type", ["f32", "f16", "int8"])
@pytest.mark.parametrize("window", [3, 40])
def test_a_nan_reaches_no_row_past_its_window(cache_type, window):
    rows = random_rows(60)
    rows[2, -1] = np.nan
    for threads in (1, 4, 16):
        poisoned = np.isnan(Layer(SETS[0], cache_type, window, threads).run(0, rows)).any(axis=1)
        assert np.flatnonzero(poisoned).tolist() == list(range(2, 2 + window))
