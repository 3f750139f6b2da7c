"""A damaged model, head or adapter gives a reply or a clear error, never a crash. This file needs
no torch, so it also runs under the sanitizers."""

import json
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import shared_data, slow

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

ODD_VALUES = st.sampled_from(
    [None, 0, -1, 1, 3, 8, 2**24, 2**70, 0.5, "8", [], [-1, 99], {}, {"c_fc": "x"}, True, 1e308]
)


def reply_from(folder, weights=WEIGHTS, config=CONFIG, kind="stored"):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(weights)
    return forerun.load(folder, weights=kind, draft_tokens=2).generate(
        [1, 2, 1], max_tokens=5, seed=0
    )


def fuzz(works, examples, *strategies):
    """Every example must work or get an error of one line, and some must do each."""
    outcomes = Counter()

    @settings(max_examples=examples)
    @given(st.tuples(*strategies))
    def check(example):
        try:
            outcomes[works(*example)] += 1
        except forerun.ForerunError as error:
            outcomes["lines", str(error).count("\n") + 1] += 1

    check()
    assert set(outcomes) == {True, ("lines", 1)}


def test_any_damage(tmp_path):
    place = st.integers(0, len(WEIGHTS) - 1)
    keys = [
        *CONFIG,
        "head_dim",
        "num_key_value_heads",
        "layer_norm_epsilon",
        "eos_token_id",
        "dtype",
    ]

    replacements = [b"\xff" * 4, b"\0\0\x80\x7f\0\0\x80\x7f", b"9", b"\0"]

    def replies(damage, changes, kind):
        weights = bytearray(WEIGHTS)
        for at, replacement in damage:
            weights[at : at + len(replacement)] = replacement
        return len(reply_from(tmp_path, weights, CONFIG | changes, kind).token_ids) > 0

    fuzz(
        replies,
        400,
        st.lists(st.tuples(place, st.sampled_from(replacements)), max_size=3),
        st.dictionaries(st.sampled_from(keys), ODD_VALUES, max_size=1),
        st.sampled_from(["stored", "bf16", "int8", "int4"]),
    )


TENSOR_FAULTS = [
    lambda values: values,
    lambda values: None,
    lambda values: values[:-1],
    lambda values: values[..., :0],
    lambda values: values.T.copy(),
    lambda values: values[None],
    lambda values: values.ravel()[0, ...],
    lambda values: np.full(values.shape, np.nan, np.float32),
    lambda values: np.full(values.shape, -(2**40)),
]


def damage_and_run(files, config, tensors, **options):
    """Spoils a setting or a tensor at a time. A text that is written must be the target's own."""

    def keeps_the_text(changes, name, fault):
        spoilt = tensors | {name: fault(tensors[name])}
        files[0].write_text(json.dumps(config | changes))
        safetensors.numpy.save_file({k: v for k, v in spoilt.items() if v is not None}, files[1])
        llm = forerun.load(draft_tokens=3, **options)
        drafted, plain = (
            llm.generate([1, 2, 1], max_tokens=6, seed=0, max_draft_tokens=most).token_ids
            for most in (3, 0)
        )
        return drafted == plain

    fuzz(
        keeps_the_text,
        120,
        st.dictionaries(st.sampled_from(sorted(config)), ODD_VALUES, max_size=1),
        st.sampled_from(sorted(tensors)),
        st.just(TENSOR_FAULTS[0]) | st.sampled_from(TENSOR_FAULTS),
    )


@pytest.mark.parametrize(
    "kind",
    [
        "mlp-untied",
        "eagle3",
        *map(slow, ["mlp-tied-scaled", "medusa", "eagle1", "eagle3-speculators"]),
    ],
)
def test_any_damage_to_a_head(tmp_path, kind):
    heads = shared_data("heads")
    (weights,) = (heads / kind).glob("m*.safetensors")
    damage_and_run(
        (tmp_path / "config.json", tmp_path / weights.name),
        json.loads((heads / kind / "config.json").read_text()),
        safetensors.numpy.load_file(weights),
        model=heads / "target",
        draft=tmp_path,
    )


def test_any_damage_to_an_adapter(tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    reply_from(tmp_path)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "fan_in_fan_out": True}
    config |= dict.fromkeys(("use_rslora", "use_dora", "rank_pattern", "alpha_pattern"))
    name = "base_model.model.transformer.h.0.mlp.c_fc.lora_{}.weight"
    damage_and_run(
        (adapter / "adapter_config.json", adapter / "adapter_model.safetensors"),
        config | {"base_model_name_or_path": str(tmp_path)},
        {name.format("A"): np.ones((2, 8), "f"), name.format("B"): np.ones((8, 2), "f")},
        model=tmp_path,
        jurors=[adapter],
    )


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
