"""The kernels against float64, and their boundary against any argument. This file needs no torch,
so it also runs under the sanitizers."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import programs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import POOL, SETS

from forerun import _native
from forerun._native import Cache, CacheType, Format, Matrix, Program, ThreadPool, View
from forerun.backends.native.machine import default_kernels

COMPRESSING = "avx512_bf16"
compresses = pytest.mark.skipif(COMPRESSING not in SETS, reason="other kernels keep bf16 as it is")


def multiply(kernels, kind, weights, rows):
    matrix = Matrix(kernels, kind, *weights.shape)
    assert matrix.fill(0, weights)
    return programs.multiply(kernels, matrix, rows)


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize(
    ("kind", "error"),
    [("f32", 1e-6), ("f16", 4e-4), ("bf16", 4e-3), ("int8", 8e-3), ("int4", 0.11)],
)
def test_matmuls_are_as_accurate_as_their_formats(kernels, kind, error):
    random = np.random.default_rng(0)
    for outputs, inputs, count in [(70, 33, 5), (64, 64, 13), (200, 2500, 100)]:
        weights = random.normal(size=(outputs, inputs)).astype(np.float32)
        rows = random.normal(size=(count, inputs)).astype(np.float32)
        exact = rows.astype(np.float64) @ weights.T.astype(np.float64)
        assert (multiply(kernels, Format[kind], weights, rows) - exact).std() < error * exact.std()


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize("kind", [Format.int8, Format.int4])
def test_integer_sums_do_not_saturate(kernels, kind):
    signs = np.float32([[1] * 64, [-1] * 64, [1, -1] * 32, [1] + [-1] * 63])
    np.testing.assert_allclose(multiply(kernels, kind, signs, signs), signs @ signs.T, atol=2)


def test_f16_weights_lose_nothing():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    weights = every[np.isfinite(every)].reshape(-1, 32)
    for kernels in SETS:
        assert np.array_equal(
            multiply(kernels, Format.f16, weights, np.eye(32, dtype="f")), weights.T
        )


def with_high_bytes(kinds, strays, shape=(80, 96)):
    """bf16 weights whose blocks have `kinds` common high bytes, and a weight for each stray one."""
    random = np.random.default_rng(kinds)
    high = random.choice(np.uint16([0x38 + i // 2 | i % 2 << 7 for i in range(kinds)]), shape)
    for output, start in [(0, 0), (16, 64), (48, 32)]:
        places = random.choice(16 * 32, len(strays), replace=False)
        high[output + places // 32, start + places % 32] = strays
    return high << 8 | random.integers(0, 256, shape, np.uint16)


@pytest.mark.parametrize(
    ("kinds", "strays"),
    [(1, []), (11, []), (16, []), (16, [0x44]), (16, [0x44, 0xC4, 0x44, 0x30, 0]), (12, range(9))],
)
@compresses
def test_compressed_bf16_gives_the_bits_of_bf16(kinds, strays):
    weights = with_high_bytes(kinds, list(strays))
    rows = np.random.default_rng(0).normal(size=(25, 96)).astype(np.float32)
    expected = multiply(COMPRESSING, Format.bf16, weights, rows)
    assert np.isfinite(expected).all()
    for count in range(1, 26):
        found = multiply(COMPRESSING, Format.compressed_bf16, weights, rows[:count])
        assert found.tobytes() == expected[:count].tobytes()


@compresses
@pytest.mark.parametrize("strays", [[0x44] * 6, range(6), range(56)])
def test_compressed_bf16_refuses_what_it_cannot_hold(strays):
    weights = with_high_bytes(16, list(strays))
    assert not Matrix(COMPRESSING, Format.compressed_bf16, *weights.shape).fill(0, weights)


@given(
    st.lists(st.floats(width=32, allow_subnormal=False), min_size=1, max_size=90),
    st.integers(1, 99),
)
def test_top_k_is_a_stable_sort(values, k):
    logits = np.float32(values)
    expected = np.argsort(-np.fmax(logits, -np.inf), kind="stable")[:k]
    assert _native.top_k(logits, k)[0].tolist() == expected.tolist()


@pytest.mark.parametrize(("committed", "runs"), [(64 + 6, False), (64 + 7, True)])
def test_a_pass_refuses_a_freed_page_that_its_window_reaches(committed, runs):
    cache = Cache(1, 1, 2, 8, CacheType.f32)
    segment = [[-1, cache.allocate()]], committed, [-1], [0], 0
    with contextlib.nullcontext() if runs else pytest.raises(ValueError, match="no such page"):
        Program(SETS[0], POOL, [cache]).run([segment], [])


REFUSALS = (ValueError, TypeError, MemoryError)
odd = st.sampled_from([-(2**31), -1, 0, 1, 2, 7, 16, 63, 64, 65, 2**24 + 1, 2**31 - 1, 2**40])
small = st.integers(-1, 3) | odd
views = st.tuples(st.integers(0, 3), st.sampled_from([0, 0, 16]), st.sampled_from([16, 32, 32]))
views |= st.tuples(small, odd, odd).filter(lambda view: max(view) < 2**31)
cache_types = st.sampled_from(list(CacheType))
numbers = st.lists(small, max_size=4)
segments = st.tuples(st.lists(numbers, max_size=2), small, numbers, numbers, small) | st.tuples(
    st.lists(st.sampled_from([0, 1, 0, 1, -1]), min_size=1, max_size=3).map(lambda table: [table]),
    st.sampled_from([0, 5, 61, 62, 125]),
    st.tuples(st.just(-1), st.integers(-1, 0), st.integers(-1, 2)).map(list),
    st.lists(st.integers(0, 33), min_size=1, max_size=3),
    st.integers(0, 2),
)


OPERATIONS = ["embed", "linear", "rope", "attend", "copy", "output", "layer_norm", "rms_norm"]
OPERATIONS += [
    "gelu",
    "add",
    "scale",
    "softmax_route",
    "sigmoid_route",
    "repeat",
    "convolve",
    "scan",
    "clustered_linear",
    "decay",
    "soft_cap",
    "clamped_swiglu",
    "experts_silu",
    "other",
    "",
]


def test_no_program_can_crash():
    finished = []

    @settings(max_examples=400)
    @given(st.data(), st.sampled_from(SETS), st.sampled_from(list(Format)), cache_types)
    def check(data, kernels, kind, cache_type):
        cache = Cache(2, 2, 8, data.draw(st.sampled_from([0, 1, 7, 70])), cache_type)
        matrix = Matrix(kernels, kind, 32, 32)
        program = Program(kernels, POOL, [cache])
        cache.fill(cache.allocate(), 0xFF)
        cache.allocate()
        for logit_rows_only in (False, False, False, True):
            program.add_register(32, logit_rows_only)

        def view():
            return View(*data.draw(views))

        def number():
            return data.draw(small)

        def any_operation():
            operands = [view() for _ in range(data.draw(st.integers(0, 4)))]
            reals = st.lists(small.map(float) | st.sampled_from([np.nan, 0.5]), max_size=4)
            sizes = data.draw(st.lists(st.sampled_from([0, 4, 16, 32]), max_size=4))
            vectors = [np.resize(np.float32([1, 1e30, np.nan]), size) for size in sizes]
            name, own = (
                data.draw(st.sampled_from(OPERATIONS)),
                data.draw(st.sampled_from([[matrix], [matrix] * 2, [None], []])),
            )
            program.add(name, view(), operands, data.draw(reals), vectors, own)

        def fitting_operation():
            x, vectors = View(0, 0, 32), [np.ones(data.draw(st.sampled_from([4, 32])), "f")]
            operands = [x] * data.draw(st.integers(0, 3))
            program.add(
                data.draw(st.sampled_from(OPERATIONS)), view(), operands, [0], vectors, [matrix]
            )

        def attend():
            out = View(1, 0, data.draw(st.sampled_from([16, 16, 15, 17, 18, 19])))
            program.add("attend", out, [View(0, 0, 16)] * 3, [0, number(), 1, number()])

        def experts():
            x, count = View(0, 0, 32), data.draw(st.sampled_from([1, 2, 2, 3]))
            stacks = [Matrix(kernels, kind, 64, 32)] * data.draw(st.sampled_from([3, 3, 2]))
            biases = (
                [np.ones(data.draw(st.sampled_from([64, 64, 32])), "f")] * (count + 1)
                if count < 3
                else []
            )
            program.add("experts_silu", View(2, 0, 32), [x, View(1, 0, count)], [], biases, stacks)

        calls = [
            experts,
            any_operation,
            fitting_operation,
            attend,
            lambda: program.add("output", view()),
            lambda: matrix.fill(
                number(), np.full((data.draw(st.integers(0, 40)), 32), np.inf, "f")[::-1]
            ),
            lambda: cache.move_slots(data.draw(numbers), data.draw(numbers), number()),
            lambda: cache.copy(number(), number()),
            lambda: cache.release(number()),
        ]
        for index in data.draw(st.lists(st.integers(0, len(calls) - 1), min_size=4, max_size=16)):
            with contextlib.suppress(*REFUSALS):
                calls[index]()
        for _ in range(3):
            with contextlib.suppress(*REFUSALS):
                finished.append(program.run(data.draw(st.lists(segments, max_size=2)), []))

    check()
    assert sum(len(table) for tables in finished for table in tables) > 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: Matrix(SETS[0], Format.f32, 0, 4),
        lambda: Matrix(SETS[0], Format.f32, 2**24, 2**24),
        lambda: Matrix("other", Format.f32, 4, 4),
        lambda: Matrix(SETS[0], Format.f32, 4, 4).fill(0, np.ones((4, 4), np.int8)),
        lambda: Cache(2**24, 2**24, 2**24, 0, CacheType.f16).allocate(),
        lambda: Cache(1, 1, 2, 0, CacheType.f16).release(0),
        lambda: Cache(1, 1, 2, -1, CacheType.f16),
        lambda: Program(SETS[0], POOL, [Cache(1, 1, 2, 0, CacheType.f16)] * 2),
        lambda: Program(SETS[0], POOL, [None]),
        lambda: ThreadPool(0),
        lambda: ThreadPool(10**6),
        lambda: Program(SETS[0], None, None),
        lambda: _native.top_k(np.zeros(0, "f"), 1),
        lambda: _native.top_k(np.zeros(4, "f"), -1),
        lambda: _native.log_sum_exp(np.frombuffer(bytes(17), "f", offset=1)),
        lambda: _native.gumbel_argmax(0, 0, np.zeros(0, "f"), 1.0),
    ],
)
def test_bad_arguments_raise(call):
    with pytest.raises(REFUSALS):
        call()


def test_a_matmul_of_several_formats_writes_each_part():
    kernels, random = SETS[0], np.random.default_rng(0)
    rows, bias = (random.normal(size=size).astype("f") for size in ((40, 96), 64 + 20 + 50))
    parts = [(Format.int4, 64), (Format.f16, 20), (Format.int8, 50)]
    weights = [random.normal(size=(outputs, 96)).astype("f") for _, outputs in parts]
    matrices = [Matrix(kernels, kind, outputs, 96) for kind, outputs in parts]
    assert all(matrix.fill(0, own) for matrix, own in zip(matrices, weights, strict=True))
    program = Program(kernels, ThreadPool(7), [])
    x, y = (View(program.add_register(width, False), 0, width) for width in (96, len(bias)))
    program.add("input", x)
    program.add("linear", y, [x], vectors=[bias], matrices=matrices)
    program.add("output", y)
    (found,) = program.run([([], 0, list(range(-1, 39)), [0] * 40, 0)], [rows])
    expected = np.hstack([programs.multiply(kernels, matrix, rows) for matrix in matrices]) + bias
    assert found.tobytes() == expected.tobytes()
    # The second part's last group reaches into the third part, which must therefore wait.
    assert sum(region.work == _native.Work.matmul for region in program.regions()) == 2


def test_intels_processors_do_without_the_bf16_dot_product():
    sets = ["avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"]
    assert default_kernels(sets, intel=True) == "avx512_vnni"
    assert default_kernels(sets, intel=False) == "avx512_bf16"
    assert default_kernels(sets[3:], intel=True) == "avx2"
    assert default_kernels(["amx", *sets], intel=True) == "amx"
    if (described := Path("/proc/cpuinfo")).exists():
        assert _native.is_intel() == ("GenuineIntel" in described.read_text())


@pytest.mark.skipif("amx" not in _native.instruction_sets(), reason="no AMX")
@pytest.mark.parametrize(("stack_bytes", "expected"), [(1 << 16, "amx"), (1 << 12, "avx512_vnni")])
def test_a_process_that_is_refused_amx_does_without(stack_bytes, expected):
    script = f"""
import ctypes
stack = ctypes.create_string_buffer({stack_bytes})
described = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
assert ctypes.CDLL(None).sigaltstack(described, None) == 0
from forerun.backends.native.machine import Machine
print(Machine.detect().kernels)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == expected
