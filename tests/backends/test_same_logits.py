"""A row's logits depend on the tokens of its own path and on nothing else, to the last bit."""

from collections import Counter

import numpy as np
import pytest
import tiny_families
from devices import INTERPRETED, load_on, on_triton
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import held_pages, logits_of, random_ids, save_tiny, slow

from forerun import _native
from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput

FAMILIES = {
    "llama": {"intermediate_size": 1100},  # long prompts cut this into slabs
    "mistral": {"sliding_window": 16},
    "qwen3": {"head_dim": 80},
    "gemma3_text": {"head_dim": 16, "sliding_window": 9, "sliding_window_pattern": 2},
    "gpt2": {},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        family: save_tiny(tmp_path_factory.mktemp(family), family, dtype="float16", **sizes)
        for family, sizes in FAMILIES.items()
    }


@st.composite
def sequences(draw):
    """A prompt's length and chunk size, the tree's parents, and the row whose path is kept."""
    length = draw(st.sampled_from([1, 2, 15, 50, 61, 63, 64, 65, 127, 140]))
    size = draw(st.integers(1, 27))
    parents = [-1, *(row - draw(st.integers(1, min(row, 4))) for row in range(1, size))]
    return length, draw(st.sampled_from([7, 64, 200])), parents, size - draw(st.integers(1, size))


def path_to(row, parents):
    return [*path_to(parents[row], parents), row] if row >= 0 else []


def poison_new_pages(pool):
    take = pool.take

    def take_poisoned():
        page = take()
        pool.cache.fill(page, 0xFF)
        return page

    pool.take = take_poisoned


def decoded(model, tokens, rows=1000):
    """The last token's logits, from plain decoding of at most this many rows."""
    sequence = model.new_sequence()
    model.prefill(sequence, tokens[:-rows])
    for token in tokens[-rows:]:
        (output,) = model.forward([ForwardInput.chain(sequence, [token], 1)])
        sequence.commit([0])
    sequence.release()
    return output.logits[0]


@pytest.mark.parametrize(
    ("kernels", "weights"),
    [
        slow(kernels, weights) if kernels == "portable" and weights != "f32" else (kernels, weights)
        for kernels in _native.instruction_sets()
        for weights in ("f32", "stored", "bf16", "int8", "int4")
    ],
)
def test_any_pass_equals_plain_decoding(folders, kernels, weights, monkeypatch):
    monkeypatch.setenv("FORERUN_KERNELS", kernels)
    models = {
        family: [load_target(folder, weights, threads).model for threads in (1, 2, 5)]
        for family, folder in folders.items()
    }
    assert_any_pass_equals_plain_decoding(models, examples=16)


@pytest.mark.parametrize("kernels", _native.instruction_sets())
@pytest.mark.parametrize("weights", ["f32", slow("bf16"), "int4"])
def test_any_pass_of_the_families_with_further_parts_equals_plain_decoding(
    tmp_path, kernels, weights, monkeypatch
):
    monkeypatch.setenv("FORERUN_KERNELS", kernels)
    models = {}
    for name in ("gpt-oss", "qwen3 moe", "phi 4 mini", "ministral 3"):
        family, sizes = tiny_families.FAMILIES[name]
        sizes = sizes | {"intermediate_size": 300}  # an item of many rows has several groups
        folder = save_tiny(tmp_path / name, family, **sizes)
        models[name] = [
            load_target(folder, weights, n, context_length=512).model for n in (1, 2, 5)
        ]
    assert_any_pass_equals_plain_decoding(models, examples=8, decoded_rows=30)


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        on_triton(family, weights)
        for index, family in enumerate(FAMILIES)
        for place, weights in enumerate(("bf16", "stored", "f32"))
        if place == index % 3 or not INTERPRETED
    ],
)
def test_any_pass_on_triton_equals_plain_decoding(folders, family, weights):
    pair = [load_on("triton", folders[family], weights).model for _ in range(2)]
    if INTERPRETED:  # where decoding a long text takes minutes
        assert_any_pass_equals_plain_decoding({family: pair}, 4, decoded_rows=2, most_sequences=2)
    else:
        assert_any_pass_equals_plain_decoding({family: pair}, examples=8, most_sequences=7)


def assert_any_pass_equals_plain_decoding(models, examples, decoded_rows=1000, most_sequences=3):
    """Takes each family's model for plain decoding, followed by those to compare with it."""
    for _, *others in models.values():
        for pool in (pool for model in others for pool in model.pools):
            poison_new_pages(pool)
    seen, others = Counter(), len(next(iter(models.values()))) - 1

    @settings(max_examples=examples)
    @given(
        st.sampled_from(list(models)),
        st.integers(1, others),
        st.lists(sequences(), min_size=1, max_size=most_sequences),
    )
    @example(next(iter(models)), 1, [(61, 64, [-1, 0, 0, 1, 2, 4], 5)])
    def check(family, other, batch):
        plain, model = models[family][0], models[family][other]
        entries = []
        for seed, (length, chunk, parents, _) in enumerate(batch):
            sequence, prompt = model.new_sequence(), random_ids(length, seed)
            for at in range(0, length, chunk):
                model.forward([ForwardInput.chain(sequence, prompt[at : at + chunk], 0)])
                sequence.commit(list(range(len(sequence.pending))))
            tokens = random_ids(len(parents), seed + 10)
            entries.append(ForwardInput(sequence, tokens, parents, len(parents)))

        for rows, output, (*_, last) in zip(entries, model.forward(entries), batch, strict=True):
            sequence = rows.sequence
            for row, logits in list(enumerate(output.logits))[-decoded_rows:]:
                text = sequence.tokens + [rows.tokens[r] for r in path_to(row, rows.parents)]
                assert logits.tobytes() == logits_of(plain, text)[-1].tobytes()
            path = path_to(last, rows.parents)
            sequence.commit(path)
            seen.update(accepted=len(path) - 1, rejected=len(rows.tokens) - len(path))
            seen["later child"] += any(rows.parents.index(rows.parents[r]) != r for r in path)
            # A fork and its source each go their own way.
            pair = [sequence.fork(max(1, len(sequence.tokens) - 3)), sequence]
            after = model.forward([ForwardInput.chain(s, [7 + i], 1) for i, s in enumerate(pair)])
            for one, result in zip(pair, after, strict=True):
                assert np.isfinite(result.logits).all()
                expected = decoded(plain, one.tokens + one.pending, decoded_rows)
                assert result.logits[0].tobytes() == expected.tobytes()
                one.release()
        assert not held_pages(model)

    check()
    assert min(seen[kind] for kind in ("accepted", "rejected", "later child")) > 0


def test_a_real_model_prefills_as_it_decodes(smol):
    ids = smol.tokenizer.encode("The quick brown fox jumps over the lazy dog. " * 14)
    assert len(ids) > 128
    assert logits_of(smol.model, ids)[-1].tobytes() == decoded(smol.model, ids).tobytes()
