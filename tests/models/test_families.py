"""The native back end computes what transformers does, or refuses."""

import numpy as np
import pytest
import torch
from devices import load_on, on_triton
from references import IDS, edited, expected_logits
from support import (
    GEMMA,
    GPT2,
    SMOL,
    logits_of,
    save_tiny,
    tiny_model,
)
from tiny_families import (
    FAMILIES,
    FULL,
    GEMMA_4,
    GEMMA_4_LARGE,
    GEMMA_ROPES,
    GPT_OSS,
    GRANITE,
    GRANITE_4,
    HYBRIDS,
    LFM2,
    LFM2_EXPERTS,
    LINEAR,
    QWEN3_MOE,
    QWEN_35,
    long_rope,
)
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
)

import forerun
from forerun import _native
from forerun.api.loading import load_target


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 64, "factor": 8.0}
VARIANTS = {
    "llama": ("llama", {}),
    "llama tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama wide heads": ("llama", {"head_dim": 80, "num_key_value_heads": 1}),
    "llama linear": ("llama", rope("linear", factor=4.0)),
    "llama 3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "llama yarn": ("llama", rope("yarn", **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 16}),
    "mistral unwindowed": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2 window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3 biases": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "olmo2": ("olmo2", {}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3 scaled": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA_ROPES}),
    "gemma3 untied": (
        "gemma3_text",
        GEMMA | {"tie_word_embeddings": False, "attention_bias": True},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2 relu": ("gpt2", {"activation_function": "relu", "n_inner": 90}),
    "gpt2 fading": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    **FAMILIES,
    "smollm3 window": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9},
    ),
    "granite biases": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite 4 unturned": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": None}),
    "qwen3 moe unnormalised": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": False}),
    "qwen3 moe every other": (
        "qwen3_moe",
        QWEN3_MOE | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
    ),
    "qwen3 moe partly dense": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [1]}),
    "qwen3 moe all chosen": ("qwen3_moe", QWEN3_MOE | {"num_experts_per_tok": 7}),
    "gpt-oss clamped": ("gpt_oss", GPT_OSS | {"swiglu_limit": 0.8, "swiglu_alpha": 1.1}),
    "qwen3.5 ending recurrent": (
        "qwen3_5_text",
        QWEN_35 | {"layer_types": [FULL, LINEAR] * 2, "linear_conv_kernel_dim": 2},
    ),
    "qwen3.5 yarn": (
        "qwen3_5_text",
        QWEN_35 | rope("yarn", partial_rotary_factor=0.5, **ORIGINAL) | {"attention_bias": True},
    ),
    "lfm2 stated width": ("lfm2", LFM2 | {"block_auto_adjust_ff_dim": False, "conv_L_cache": 5}),
    "lfm2 moe scaled": (
        "lfm2_moe",
        LFM2
        | LFM2_EXPERTS
        | {"norm_topk_prob": False, "use_expert_bias": False, "routed_scaling_factor": 1.7},
    ),
    "gemma 4 unified": ("gemma4_unified_text", GEMMA_4 | GEMMA_4_LARGE),
    "phi 3.5": ("phi3", long_rope(6)),
}
NOT_ON_TRITON = ("granite 4 experts", "granite moe", "qwen3 moe", "gpt-oss", "phi 4", "ministral")
NOT_ON_TRITON += ("gemma 4", *HYBRIDS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, tmp_path, monkeypatch):
    family, settings = VARIANTS[variant]
    reference = tiny_model(family, **settings)
    reference.save_pretrained(tmp_path)
    expected = expected_logits(reference)
    for kernels in _native.instruction_sets():
        monkeypatch.setenv("FORERUN_KERNELS", kernels)
        model = load_target(tmp_path, "f32").model
        assert kernels in model.backend
        np.testing.assert_allclose(logits_of(model, IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "variant",
    [
        on_triton(name, slow=name != "gemma3")
        for name in VARIANTS
        if not name.startswith(NOT_ON_TRITON)
    ],
)
def test_logits_on_triton_match_transformers(variant, tmp_path):
    family, settings = VARIANTS[variant]
    reference = tiny_model(family, **settings)
    reference.save_pretrained(tmp_path)
    found = logits_of(load_on("triton", tmp_path, "f32").model, IDS)
    np.testing.assert_allclose(found, expected_logits(reference), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "variant",
    [
        on_triton(n)
        for n in FAMILIES
        if n.startswith(NOT_ON_TRITON) and n not in (*HYBRIDS, "gemma 4 small")
    ],
)
def test_torch_runs_what_triton_has_no_kernels_for(variant, tmp_path, caplog):
    reference = tiny_model(FAMILIES[variant][0], **FAMILIES[variant][1])
    reference.save_pretrained(tmp_path)
    model = load_target(tmp_path, backend="triton").model
    assert model.backend.startswith("torch")
    assert "the Triton one lacks" in caplog.text
    np.testing.assert_allclose(logits_of(model, IDS), expected_logits(reference), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["gpt_oss", "ministral3", "smollm3"])
def test_a_config_without_rope_settings_gets_its_familys(tmp_path, family):
    source = save_tiny(tmp_path / "saved", family, head_dim=16, num_local_experts=5)
    folder = edited(source, tmp_path, rope_parameters=None, layer_types=None, no_rope_layers=None)
    expected = expected_logits(AutoModelForCausalLM.from_pretrained(folder))
    np.testing.assert_allclose(logits_of(load_target(folder).model, IDS), expected, atol=1e-4)


@pytest.mark.parametrize(("weights", "error"), [("bf16", 0.03), ("int8", 0.04), ("int4", 0.5)])
def test_smaller_weights_stay_close(tiny_folder, tiny, weights, error):
    exact, model = logits_of(tiny.model, IDS), load_target(tiny_folder, weights).model
    assert 0 < (logits_of(model, IDS) - exact).std() < error * exact.std()
    assert model.weight_bytes < 0.6 * tiny.model.weight_bytes


def test_a_matrix_too_varied_to_code_is_kept_whole(tmp_path):
    reference = tiny_model().to(torch.bfloat16)
    reference.save_pretrained(tmp_path / "usual")
    reference.lm_head.weight[40:56] *= 4.0 ** -torch.arange(16)[:, None]
    reference.save_pretrained(tmp_path / "varied")
    usual, varied = (load_target(tmp_path / name).model for name in ("usual", "varied"))
    expected = logits_of(usual, IDS)
    expected[:, 40:56] *= 4.0 ** -np.arange(16)
    assert np.array_equal(logits_of(varied, IDS), expected)
    assert (usual.weight_bytes < varied.weight_bytes) == ("avx512_bf16" in usual.backend)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_sharded_16_bit_checkpoints_keep_their_type(tmp_path, dtype, name):
    tiny_model().to(dtype).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    expected = expected_logits(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    assert np.abs(logits_of(load_target(tmp_path, "f32").model, IDS) - expected).max() < 1e-4
    stored = load_target(tmp_path).model
    assert stored.weights == name
    # With f16 weights, only the cache rounds anything.
    assert (logits_of(stored, IDS) - expected).std() < (0.002 if name == "f16" else 0.03)


def test_an_older_config_reads_the_same(tmp_path):
    source = save_tiny(tmp_path / "new", **rope("linear", factor=4.0))
    scaling = {"type": "linear", "factor": 4.0}
    old = edited(source, tmp_path, rope_parameters=None, rope_theta=5000, rope_scaling=scaling)
    assert np.array_equal(*(logits_of(load_target(at).model, IDS) for at in (source, old)))


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_greedy_text_matches_transformers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    llm = forerun.load(name, weights="f32")
    prompt = "Explain why the sky is blue, in café French or 日本語."
    ids = tokenizer(prompt).input_ids
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert llm.encode(prompt) == ids
    output = reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=40)
    expected = output[0, len(ids) :].tolist()
    reply = llm.generate(prompt, temperature=0, max_tokens=40)
    assert reply.token_ids == expected
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        (rope("dynamic", factor=2.0), "dynamic"),
        (rope("longrope"), "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma3", "text_config": []}, "text_config"),
        ({"model_type": "gemma3", "text_config": {"final_logit_softcapping": 30}}, "softcapping"),
        ({"model_type": "gemma3", "quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "rope_scaling": 8}, "rope_scaling"),
        ({"model_type": "granitemoehybrid"}, "mamba"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention", "mamba"]}, "mamba"),
        ({"model_type": "granitemoe", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "granitemoe", "num_local_experts": 10**6}, "num_local_experts"),
        ({"model_type": "granitemoe"}, "lacks the tensor.*block_sparse_moe"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 1}, "mlp_only_layers"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "phi3", **rope("longrope", short_factor=[1])}, "factor"),
        ({"model_type": "phi3", **rope("default", partial_rotary_factor=0.25)}, "partial_rotary"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        ({"model_type": "phi3", "auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"model_type": "phi3", **rope("longrope", long_mscale=1.2)}, "long_mscale"),
        ({"model_type": "qwen3_5_text", "layer_types": ["conv", FULL]}, "conv"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "linear_num_key_heads"),
        ({"model_type": "qwen3_5_text", "linear_conv_kernel_dim": 99}, "linear_conv_kernel_dim"),
        ({"model_type": "lfm2", "conv_bias": True}, "conv_bias"),
        ({"model_type": "gemma4_text"}, "vocab_size_per_layer_input"),
        ({"model_type": "gemma4_unified_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"1": {"skip": True}}},
            "per_layer_config",
        ),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "gemma4_assistant"}, "give it as --draft"),
        ({"hidden_act": "xielu"}, "xielu"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"hidden_size": 64}, "shape"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tiny_folder, tmp_path, changes, named):
    with pytest.raises(forerun.ForerunError, match=named):
        load_target(edited(tiny_folder, tmp_path, **changes), backend="native")


def test_each_matrix_of_a_mixed_checkpoint_keeps_its_type(tmp_path):
    reference = tiny_model().to(torch.float16)
    reference.save_pretrained(tmp_path / "even")
    reference.model.layers[0].self_attn.k_proj.float()
    reference.save_pretrained(tmp_path / "mixed")
    even, mixed = (load_target(tmp_path / name).model for name in ("even", "mixed"))
    assert even.weight_bytes < mixed.weight_bytes < 1.2 * even.weight_bytes
    assert np.array_equal(logits_of(mixed, IDS), logits_of(even, IDS))
