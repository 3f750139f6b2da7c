"""A GGUF file gives the logits that transformers gives with the same weights, or is refused."""

import re
from itertools import product

import numpy as np
import pytest
import tiny_families
from gguf_files import gguf_contents, save_gguf, write_gguf
from references import expected_logits
from support import logits_of, random_ids, slow, tiny_model, typical_error
from tiny_gguf_models import FAMILIES, GEMMA_3, LLAMA_3, MIXES, SCALED, calmed, mix, wide_model

import forerun
from forerun import _native
from forerun.api.loading import load_target

IDS = random_ids(50)
VARIANTS = {
    **{family: (family, settings) for family, settings in FAMILIES.items()},
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    **tiny_families.FAMILIES,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_float_files_match_transformers(variant, tmp_path, caplog):
    reference = tiny_model(VARIANTS[variant][0], **VARIANTS[variant][1])
    expected = expected_logits(reference, IDS)
    caplog.clear()
    model = load_target(save_gguf(tmp_path / "m.gguf", reference)).model
    np.testing.assert_allclose(logits_of(model, IDS), expected, atol=1e-4, rtol=0)
    assert (model.weights, caplog.text) == ("f32", "")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("name", "width"), [*((name, 256) for name in MIXES), ("Q4_K_M", 192)])
def test_mixes_match_transformers(family, name, width, tmp_path):
    reference = wide_model(family, width)
    path = save_gguf(tmp_path / "m.gguf", reference, mix(name))
    expected = expected_logits(reference, IDS)
    widened, kept = (load_target(path, weights).model for weights in ("f32", "stored"))
    np.testing.assert_allclose(logits_of(widened, IDS), expected, atol=2e-4, rtol=0)
    assert (logits_of(kept, IDS) - expected).std() < 0.05 * expected.std()
    assert kept.weight_bytes < 1.05 * path.stat().st_size


@pytest.mark.parametrize("family", tiny_families.FAMILIES)
@pytest.mark.parametrize("name", ["Q4_K_M", slow("Q3_K_M"), slow("IQ4_XS")])
def test_mixes_of_the_families_with_further_parts_match_transformers(family, name, tmp_path):
    reference = wide_model(family)
    path = save_gguf(tmp_path / "m.gguf", reference, mix(name))
    expected = expected_logits(reference, IDS)
    widened, kept = (load_target(path, weights).model for weights in ("f32", "stored"))
    np.testing.assert_allclose(logits_of(widened, IDS), expected, atol=2e-4, rtol=0)
    assert typical_error(logits_of(kept, IDS), expected) < 0.05
    assert kept.weight_bytes < 1.05 * path.stat().st_size


def test_an_experts_parts_may_differ_in_type_and_end_within_a_panel(tmp_path, monkeypatch):
    sizes = tiny_families.GPT_OSS | {"hidden_size": 96, "intermediate_size": 40}
    reference = tiny_model("gpt_oss", **sizes)
    types = {"ffn_gate_exps": "MXFP4", "ffn_up_exps": "Q5_1", "ffn_down_exps": "BF16"}
    path = save_gguf(
        tmp_path / "m.gguf", reference, lambda n, _: types.get(n.split(".")[-2], "F32")
    )
    for kernels in _native.instruction_sets():
        monkeypatch.setenv("FORERUN_KERNELS", kernels)
        assert (
            typical_error(logits_of(load_target(path).model, IDS), expected_logits(reference, IDS))
            < 0.01
        )


def test_merged_gates_and_ups_of_experts_give_the_same_bits(tmp_path):
    keys, tensors = gguf_contents(wide_model("granite moe"), lambda name, inputs: "Q4_K")
    apart = load_target(write_gguf(tmp_path / "apart.gguf", keys, tensors)).model
    for layer in range(2):
        parts = [tensors.pop(f"blk.{layer}.ffn_{part}_exps.weight")[0] for part in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(parts, axis=1), "Q4_K"
    merged = load_target(write_gguf(tmp_path / "merged.gguf", keys, tensors)).model
    assert logits_of(merged, IDS).tobytes() == logits_of(apart, IDS).tobytes()
    keys = {k.replace("granitemoe", "gptoss"): v for k, v in keys.items() if "scale" not in k}
    keys["general.architecture"] = "gptoss"
    with pytest.raises(forerun.ForerunError, match="pull it again"):
        load_target(write_gguf(tmp_path / "ollama.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("family", "spellings"),
    [
        (
            "gpt-oss",
            {"gpt-oss": "gptoss", "attn_output": "attn_out", "post_attention_norm": "ffn_norm"}
            | {"sinks.weight": "sinks", "scaling.type": "unstated"},
        ),
        (
            "ministral 3",
            {"yarn_log_multiplier": "mscale_all_dim"}
            | {"attention.temperature_scale": "rope.scaling_beta"},
        ),
    ],
)
def test_ollamas_own_spellings_read_the_same(tmp_path, family, spellings):
    def respelt(name):
        return re.sub("|".join(spellings), lambda found: spellings[found[0]], name)

    reference = tiny_model(VARIANTS[family][0], **VARIANTS[family][1])
    keys, tensors = ({respelt(k): v for k, v in own.items()} for own in gguf_contents(reference))
    keys["general.architecture"] = respelt(keys["general.architecture"])
    model = load_target(write_gguf(tmp_path / "m.gguf", keys, tensors)).model
    np.testing.assert_allclose(
        logits_of(model, IDS), expected_logits(reference, IDS), atol=1e-4, rtol=0
    )


def test_phis_long_factors_come_with_a_long_context(tmp_path):
    reference = tiny_model("phi3", **tiny_families.long_rope(6, original=40))
    path = save_gguf(tmp_path / "m.gguf", reference)
    assert load_target(path).model.context_length == 40
    found = logits_of(load_target(path, context_length=100).model, IDS)
    np.testing.assert_allclose(found, expected_logits(reference, IDS), atol=1e-4, rtol=0)


def test_parts_of_different_types_keep_their_columns_and_biases(tmp_path, monkeypatch):
    sizes = {"hidden_size": 96, "head_dim": 10, "intermediate_size": 40}  # no part ends on a panel
    reference = tiny_model(attention_bias=True, mlp_bias=True, **sizes)
    types = {"attn_q": "Q4_0", "attn_k": "Q4_0", "attn_v": "BF16", "ffn_up": "MXFP4"}
    path = save_gguf(
        tmp_path / "m.gguf", reference, lambda n, _: types.get(n.split(".")[-2], "F16")
    )
    expected = expected_logits(reference, IDS)
    for kernels in _native.instruction_sets():
        monkeypatch.setenv("FORERUN_KERNELS", kernels)
        assert (logits_of(load_target(path).model, IDS) - expected).std() < 0.02 * expected.std()


def test_merged_and_split_files_give_the_same_bits(tmp_path):
    keys, tensors = gguf_contents(wide_model("llama"), lambda name, inputs: "Q4_K")
    whole = load_target(write_gguf(tmp_path / "whole.gguf", keys, tensors)).model
    for layer in range(2):
        parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight")[0] for part in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(parts), "Q4_K"
    write_gguf(tmp_path / "m.gguf", keys, tensors, split_max_tensors=9, small_first_shard=True)
    split = load_target(tmp_path / "m-00001-of-00003.gguf").model
    assert logits_of(split, IDS).tobytes() == logits_of(whole, IDS).tobytes()


def test_quantised_weights_are_never_rounded_again(tmp_path, caplog):
    path = save_gguf(
        tmp_path / "m.gguf", wide_model("llama"), mix("Q4_K_M"), {"general.file_type": 15}
    )
    assert f"draft: {path} (Q4_K_M)" in forerun.load(path, draft=path).description
    assert not caplog.text
    stored, asked = (load_target(path, weights).model for weights in ("stored", "int4"))
    assert logits_of(asked, IDS).tobytes() == logits_of(stored, IDS).tobytes()
    assert asked.weights == "Q4_K_M"
    assert "quantised already" in caplog.text


def test_ollamas_gemma_3_gives_the_published_models_logits(tmp_path, caplog):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    }
    sizes = GEMMA_3 | {"rope_parameters": ropes, "max_position_embeddings": 131072}
    keys, tensors = gguf_contents(reference := tiny_model("gemma3_text", **sizes))
    keys = {key: value for key, value in keys.items() if ".rope." not in key}
    keys |= {"gemma3.rope.global.freq_base": 5000.0, "gemma3.rope.local.freq_base": 70.0}
    keys |= {"gemma3.attention.head_count_kv": [2] * 7, "gemma3.final_logit_softcapping": 30.0}
    tensors["v.blk.0.attn_q.weight"] = np.ones((4, 4), np.float16)
    model = load_target(write_gguf(tmp_path / "m.gguf", keys, tensors)).model
    np.testing.assert_allclose(
        logits_of(model, IDS), expected_logits(reference, IDS), atol=1e-4, rtol=0
    )
    assert not caplog.text


def test_the_largest_gemma_3_scales_its_scores_by_its_width(tmp_path):
    sizes = GEMMA_3 | {"num_hidden_layers": 62, "query_pre_attn_scalar": 72 // 6}
    reference = calmed(tiny_model("gemma3_text", **sizes))
    found = logits_of(load_target(save_gguf(tmp_path / "m.gguf", reference)).model, IDS)
    np.testing.assert_allclose(found, expected_logits(reference, IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("keys", "tensors", "named"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "softcapping"),
        ({"llama.expert_count": 8}, {}, "expert_count"),
        ({"llama.logit_scale": 2.0}, {}, "logit_scale"),
        ({"llama.attention.temperature_scale": 0.1}, {}, "temperature_scale"),
        ({"llama.expert_gating_func": 2}, {}, "expert_gating_func"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(6, "f")}, "attn_sinks"),
        ({}, {"rope_factors_long.weight": np.ones(6, "f")}, "longrope"),
        ({"llama.rope.dimension_count": 4}, {}, "rope.dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.attention.sliding_window": 16}, {}, "sliding_window"),
        ({"llama.attention.head_count_kv": [2, 3]}, {}, "num_key_value_heads"),
        ({"llama.block_count": 3}, {}, "lacks the tensor"),
        ({"llama.feed_forward_length": 96}, {}, "shape"),
        ({"prism.hadamard.version": 1}, {}, "rotated"),
        ({}, {"output.weight": (np.ones((2, 66), "u1"), "IQ2_XXS")}, "IQ2_XXS.*Q2_K file"),
        ({}, {"output.weight": (np.ones((2, 110), "u1"), "IQ3_S")}, "IQ3_S.*Q3_K_M file"),
        ({}, {"rope_freqs.weight": np.zeros(6, "f")}, "rope_freqs"),
        ({}, {"token_embd.weight": None}, "no weights"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, "f")}, "blk.0.attn_q.scale"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, keys, tensors, named):
    own, stored = gguf_contents(tiny_model())
    stored = {name: tensor for name, tensor in (stored | tensors).items() if tensor is not None}
    with pytest.raises(forerun.ForerunError, match=named):
        load_target(write_gguf(tmp_path / "m.gguf", own | keys, stored))


@pytest.mark.parametrize("option", [{"backend": "torch"}, {"device": "cuda"}])
def test_only_the_native_back_end_runs_a_gguf_file(tmp_path, option):
    with pytest.raises(forerun.ForerunError, match="GGUF file"):
        load_target(save_gguf(tmp_path / "m.gguf", tiny_model()), **option)


def test_a_file_that_will_not_fit_is_refused_with_a_size(tmp_path, monkeypatch):
    path = save_gguf(tmp_path / "m.gguf", wide_model("llama"), mix("Q4_K_M"))
    monkeypatch.setattr("forerun.backends.native.weights.WORKING_BYTES", 0)
    for share, weights, remedy in (
        (0.9, "stored", "a file of at most"),
        (2, "f32", "stored would"),
    ):
        room = share * path.stat().st_size
        monkeypatch.setattr("forerun.backends.native.weights.available_memory", lambda n=room: n)
        with pytest.raises(forerun.ForerunError, match=remedy):
            load_target(path, weights)
    assert load_target(path).model.weights == "Q4_K"


def test_yarns_attention_factor_is_ignored_as_llama_cpp_and_transformers_do(tmp_path):
    scaling = SCALED | {"rope_type": "yarn", "attn_factor": 0.878}  # as DeepSeek-R1's Qwen3 has
    reference = tiny_model("qwen3", head_dim=32, rope_parameters=scaling)
    path = save_gguf(
        tmp_path / "m.gguf", reference, keys={"qwen3.rope.scaling.yarn_attn_factor": 0.878}
    )
    found = logits_of(load_target(path).model, IDS)
    np.testing.assert_allclose(found, expected_logits(reference, IDS), atol=1e-4, rtol=0)


def ollamas_qwen(keys, tensors):
    keys |= {"qwen35.rope.dimension_sections": [11, 11, 10], "qwen35.ssm.v_head_reordered": True}
    keys |= {"qwen35.attention.head_count_kv": [0, 0, 0, 2], "qwen35.full_attention_interval": None}
    return keys, {name.replace("ssm_dt.bias", "ssm_dt"): x for name, x in tensors.items()}


def ollamas_gemma_4(keys, tensors):
    for layer in range(2):
        halves = np.split(tensors.pop(f"blk.{layer}.ffn_gate_up_exps.weight")[0], 2, axis=1)
        for part, half in zip(("gate", "up"), halves, strict=True):
            tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = half.copy()
        scales = tensors.pop(f"blk.{layer}.ffn_down_exps.scale")
        tensors[f"blk.{layer}.ffn_gate_inp.per_expert_scale"] = scales
    return keys, tensors | {"model.vision_tower.std_bias": np.ones(4, "f")}


def ollamas_lfm2(keys, tensors):
    tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")
    return keys | {"lfm2.feed_forward_length": 100}, tensors


@pytest.mark.parametrize(
    ("family", "change"),
    [("qwen3.5", ollamas_qwen), ("gemma 4 moe", ollamas_gemma_4), ("lfm2", ollamas_lfm2)],
)
def test_ollamas_own_layouts_give_the_ordinary_files_bits(family, change, tmp_path, caplog):
    keys, tensors = gguf_contents(tiny_model(VARIANTS[family][0], **VARIANTS[family][1]))
    ordinary = load_target(write_gguf(tmp_path / "ordinary.gguf", keys, tensors)).model
    keys, tensors = change(keys, tensors | {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float16)})
    found = logits_of(load_target(write_gguf(tmp_path / "m.gguf", keys, tensors)).model, IDS)
    assert (found.tobytes(), caplog.text) == (logits_of(ordinary, IDS).tobytes(), "")


def test_gemmas_per_layer_embeddings_stay_in_their_file(tmp_path):
    path = save_gguf(tmp_path / "m.gguf", wide_model("gemma 4 small"), mix("Q4_K_M"))
    model = load_target(path).model
    assert not any("embed_tokens_per_layer" in str(matrix) for matrix in model._weights.matrices)
    before = logits_of(model, IDS)
    path.unlink()  # as an update of the model does
    assert logits_of(model, IDS).tobytes() == before.tobytes()


@pytest.mark.parametrize("share", [0, 1])
def test_a_file_that_is_overwritten_under_gemma_gives_an_error_and_no_other_text(tmp_path, share):
    path = save_gguf(tmp_path / "m.gguf", wide_model("gemma 4 small"))
    llm = forerun.load(path, draft="none")
    path.write_bytes(bytes(share * path.stat().st_size))
    with pytest.raises(forerun.ForerunError, match="has changed"):
        llm.generate(IDS, max_tokens=1)


@pytest.mark.parametrize("family", ["qwen3.5 moe", "lfm2 moe", "gemma 4 moe", "gemma 4 small"])
def test_any_key_of_these_families_may_be_damaged(family, tmp_path):
    keys, tensors = gguf_contents(tiny_model(VARIANTS[family][0], **VARIANTS[family][1]))
    refusals = 0
    for key, value in product(list(keys)[1:], (None, 0, 1 << 30, "many", [1, 2], ["a"] * 9, 0.5)):
        if keys[key] is not None:
            try:
                load_target(write_gguf(tmp_path / "m.gguf", keys | {key: value}, tensors))
            except forerun.ForerunError:
                refusals += 1
    assert refusals > 70
