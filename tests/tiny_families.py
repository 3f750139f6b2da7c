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
}
