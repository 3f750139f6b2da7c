"""A damaged checkpoint gives a reply or a clear error, never a crash. This file needs no torch, so
it also runs under the sanitizers."""

import json
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun

CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 20,
    "n_embd": 8,
    "n_inner": 8,
    "n_layer": 1,
    "n_head": 2,
    "n_positions": 20,
}
SHAPES = {
    "wte": (20, 8),
    "wpe": (20, 8),
    "h.0.attn.c_attn": (8, 24),
    **dict.fromkeys(("h.0.attn.c_proj", "h.0.mlp.c_fc", "h.0.mlp.c_proj"), (8, 8)),
    **dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), (8,)),
}
WEIGHTS = safetensors.numpy.save(
    {
        f"{name}.{part}": np.random.default_rng(0).normal(size=size).astype(np.float32)
        for name, shape in SHAPES.items()
        for part, size in (("weight", shape), ("bias", shape[-1]))
    }
)


def reply_from(folder, weights=WEIGHTS, config=CONFIG, kind="stored"):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(weights)
    return forerun.load(folder, weights=kind, draft_tokens=2).generate(
        [1, 2, 1], max_tokens=5, seed=0
    )


def test_any_damage(tmp_path):
    outcomes = Counter()
    place = st.integers(0, len(WEIGHTS) - 1)
    values = st.sampled_from([None, 0, -1, 1, 3, 8, 2**24, 2**70, 0.5, "8", [], {}, True, 1e308])
    keys = [
        *CONFIG,
        "head_dim",
        "num_key_value_heads",
        "layer_norm_epsilon",
        "eos_token_id",
        "dtype",
    ]

    @settings(max_examples=400)
    @given(
        st.lists(
            st.tuples(
                place, st.sampled_from([b"\xff" * 4, b"\0\0\x80\x7f\0\0\x80\x7f", b"9", b"\0"])
            ),
            max_size=3,
        ),
        st.dictionaries(st.sampled_from(keys), values, max_size=1),
        st.sampled_from(["stored", "bf16", "int8", "int4"]),
    )
    def check(damage, changes, kind):
        weights = bytearray(WEIGHTS)
        for at, replacement in damage:
            weights[at : at + len(replacement)] = replacement
        try:
            outcomes[len(reply_from(tmp_path, weights, CONFIG | changes, kind).token_ids) > 0] += 1
        except forerun.ForerunError as error:
            outcomes["lines", str(error).count("\n") + 1] += 1

    check()
    assert set(outcomes) == {True, ("lines", 1)}


@pytest.mark.parametrize("length", [0, 5, 100, len(WEIGHTS) - 1])
def test_a_truncated_file_is_named(tmp_path, length):
    with pytest.raises(forerun.ForerunError, match=r"model\.safetensors is truncated"):
        reply_from(tmp_path, WEIGHTS[:length])


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer.json"])
@pytest.mark.parametrize("text", ["", "[]", '{"a": ', "[" * 100_000], ids=len)
def test_other_damaged_files_are_named(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(forerun.ForerunError, match=name.removesuffix(".json")):
        reply_from(tmp_path)


def test_shards_cannot_lie_outside_the_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    index = {"weight_map": {"wte.weight": "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(forerun.ForerunError, match="its own folder"):
        forerun.load(tmp_path)
