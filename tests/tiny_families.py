"""Settings that give a tiny model of a family each kind of layer, and numbers that all matter."""

GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.11, "residual_multiplier": 0.6}
GRANITE |= {"logits_scaling": 0.7}
EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
GRANITE_4 = GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GRANITE_4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 2}
QWEN3_MOE = {"num_experts": 7, "num_experts_per_tok": 3, "norm_topk_prob": True, "head_dim": 16}
QWEN3_MOE |= {"moe_intermediate_size": 40}
YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 32.0}
YARN |= {"original_max_position_embeddings": 16}
GPT_OSS = EXPERTS | {"head_dim": 16, "sliding_window": 9}
GPT_OSS |= {"rope_parameters": YARN | {"truncate": False}}
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
MINISTRAL = {"head_dim": 16, "rope_parameters": MINISTRAL}


def long_rope(pairs, share=1.0, original=160):
    """Returns Phi's settings for heads in which this many pairs turn."""
    rope = {"rope_type": "longrope", "rope_theta": 5000.0, "partial_rotary_factor": share}
    rope["short_factor"] = [1 + 0.3 * pair for pair in range(pairs)]
    rope["long_factor"] = [2 + 1.1 * pair for pair in range(pairs)]
    return {"original_max_position_embeddings": original, "rope_parameters": rope}


GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
# A value head is more than a strip of the state, and less than two.
QWEN_35 = {"num_hidden_layers": 4, "layer_types": [LINEAR, LINEAR, LINEAR, FULL], "head_dim": 16}
QWEN_35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN_35 |= {"linear_key_head_dim": 12, "linear_value_head_dim": 41}
QWEN_35_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
QWEN_35_EXPERTS |= {"shared_expert_intermediate_size": 50}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "block_multiple_of": 8}
LFM2_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
LFM2_EXPERTS |= {"num_dense_layers": 1}
GEMMA_4 = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "sliding_window": 16}
GEMMA_4 |= {"head_dim": 12, "global_head_dim": 24, "final_logit_softcapping": 3.0}
GEMMA_4 |= {"hidden_size_per_layer_input": 0}
GEMMA_4_SMALL = {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
GEMMA_4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA_4_SMALL |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 101}
GEMMA_4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
GEMMA_4_EXPERTS |= {"moe_intermediate_size": 40}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", QWEN_35),
    "qwen3.5 moe": ("qwen3_5_moe_text", QWEN_35 | QWEN_35_EXPERTS),
    "lfm2": ("lfm2", LFM2),
    "lfm2 moe": ("lfm2_moe", LFM2 | LFM2_EXPERTS),
}
# One of each family, or two where its layers can be of quite different kinds.
FAMILIES = {
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", GRANITE_4 | {"shared_intermediate_size": 90}),
    "granite 4 experts": (
        "granitemoehybrid",
        GRANITE_4 | EXPERTS | {"shared_intermediate_size": 50},
    ),
    "granite moe": ("granitemoe", GRANITE | EXPERTS),
    "qwen3 moe": ("qwen3_moe", QWEN3_MOE),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "phi 3": ("phi3", {"sliding_window": 16}),
    "phi 4 mini": ("phi3", long_rope(4, 0.7) | {"tie_word_embeddings": True}),
    "ministral 3": ("ministral3", MINISTRAL),
    **HYBRIDS,
    "gemma 4": ("gemma4_text", GEMMA_4 | GEMMA_4_LARGE),
    "gemma 4 small": ("gemma4_text", GEMMA_4 | GEMMA_4_SMALL),
    "gemma 4 moe": ("gemma4_text", GEMMA_4 | GEMMA_4_LARGE | GEMMA_4_EXPERTS),
}
