"""Tiny models of each family that a GGUF file can describe, and the types that their tensors
get."""

import tiny_families
from support import GEMMA, tiny_model

SCALED = {"rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_3 = GEMMA | {"num_hidden_layers": 7, "sliding_window_pattern": 6, "head_dim": 32}
GEMMA_3 |= {"query_pre_attn_scalar": 32}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "olmo2": {},
    "gemma3_text": GEMMA_3,
    "gpt2": {},
}
# llama.cpp needs keys as wide as values.
_QWEN_35 = {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
_QWEN_35 |= {"linear_num_value_heads": 4}
_GEMMA_4 = {"head_dim": 64, "global_head_dim": 128, "final_logit_softcapping": 10.0}
# The settings of tiny_families.py, with sizes that blocks of 256 fit.
WIDER = {
    "granite 4": {"shared_intermediate_size": 512},
    "granite 4 experts": {"shared_intermediate_size": 256},
    "qwen3 moe": {"moe_intermediate_size": 256, "head_dim": 64},
    "gpt-oss": {"head_dim": 64},
    "phi 4 mini": tiny_families.long_rope(24, 0.75),
    "ministral 3": {"head_dim": 64},
    "qwen3.5": _QWEN_35,
    "qwen3.5 moe": _QWEN_35
    | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    "lfm2": {"block_multiple_of": 256},
    "lfm2 moe": {"moe_intermediate_size": 256},
    "gemma 4": _GEMMA_4,
    "gemma 4 small": _GEMMA_4 | {"hidden_size_per_layer_input": 256},
    "gemma 4 moe": _GEMMA_4 | {"moe_intermediate_size": 256},
}
# What llama-quantize gives most matrices, the values and some down projections, and the head.
MIXES = {
    "Q4_K_M": ("Q4_K", "Q6_K", "Q6_K"),
    "Q3_K_M": ("Q3_K", "Q5_K", "Q6_K"),
    "IQ4_XS": ("IQ4_XS", "Q5_K", "Q6_K"),
    "Q2_K": ("Q2_K", "Q4_K", "Q6_K"),
}
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}


def mix(name):
    def type_of(tensor, inputs):
        kind = 2 if not tensor.startswith("blk.") else "attn_v" in tensor or "0.ffn_down" in tensor
        dtype = MIXES[name][kind]
        return FALLBACKS.get(dtype, "Q4_0") if inputs % 256 else dtype

    return type_of


def wide_model(family, width=256, **settings):
    inner = {} if family == "gpt2" else {"intermediate_size": 512, "num_key_value_heads": 2}
    if family in FAMILIES:
        own = FAMILIES[family]
    else:
        wider, (family, own) = WIDER.get(family, {}), tiny_families.FAMILIES[family]
        own = own | wider
    if "vocab_size_per_layer_input" in own and "vocab_size" in settings:
        own = own | {"vocab_size_per_layer_input": settings["vocab_size"]}
    sizes = {"hidden_size": width, "num_attention_heads": 4, **own, **inner}
    return calmed(tiny_model(family, **sizes | settings))


def calmed(model):
    """Random gains of 2, or scores without a scale, would blow any rounding up over many layers."""
    kind = model.config.model_type
    for name, weight in model.named_parameters():
        if kind.startswith("gemma3") and ("post_" in name or "_norm" in name):
            weight -= 1.6 if "post_" in name else 1
        if kind.startswith("gemma4") and ("q_norm" in name or "post_" in name):
            weight *= 0.1 if "q_norm" in name else 0.4
        if kind.startswith("qwen3_5") and "layernorm" in name and ".0." not in name:
            weight -= 0.5
    return model
