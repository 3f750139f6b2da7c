"""The model families that the native back end runs, as data. A new one is an entry in FAMILIES."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forerun.models.config import Norms, TensorNames


@dataclass(frozen=True)
class Family:
    names: TensorNames = field(default_factory=TensorNames)
    norms: Norms = field(default_factory=Norms)
    # The options that the family reads beyond the common ones, with transformers' defaults.
    options: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # what the config cannot change
    aliases: Mapping[str, str] = field(default_factory=dict)  # the family's name: the common one
    # Values of options that we do not implement, but which leave text as it is.
    harmless: Mapping[str, Any] = field(default_factory=dict)
    # Modules that its published configs name as their own code, and that transformers has too.
    absorbed: tuple[str, ...] = ()
    gguf: str | None = None  # its general.architecture. A file is read as the first family with it.
    # There, row 2i of a head of Q or K is row i, and row 2i + 1 is its pair.
    gguf_interleaves_rope: bool = False
    has_mtp: bool = False  # its checkpoints may hold a layer for multi-token prediction


_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_GRANITE = {
    "attention_bias": False,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_GRANITE_MOE = {**_GRANITE, "num_local_experts": 8, "num_experts_per_tok": 2}
_GRANITE_EXPERTS = TensorNames(
    router="block_sparse_moe.router.layer", experts="block_sparse_moe.experts"
)
_GRANITE_SHARED = replace(
    _GRANITE_EXPERTS, mlp_in=("shared_mlp.input_linear",), mlp_out="shared_mlp.output_linear"
)
# For a config with no settings of its own.
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_QWEN_35 = Family(
    norms=Norms(qk=_QK_NORMS),
    options={
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "attention_bias": False,
        "partial_rotary_factor": 0.25,
        "layer_types": None,
        "sliding_window_pattern": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    fixed={
        "recurrent_type": "linear_attention",
        "gated_attention": True,
        "norm_adds_one": True,
        "partial_rope": True,
    },
    aliases={"full_attention_interval": "sliding_window_pattern"},
    gguf="qwen35",
    has_mtp=True,
)
_LFM2 = Family(
    TensorNames(
        attention_out="self_attn.out_proj",
        mlp_in=("feed_forward.w1", "feed_forward.w3"),
        mlp_out="feed_forward.w2",
        router="feed_forward.gate",
        experts="feed_forward.experts",
        choice_bias="feed_forward.expert_bias",
        final_norm="model.embedding_norm",
    ),
    Norms(
        before_mixer="operator_norm",
        before_mlp="ffn_norm",
        qk=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    ),
    options={
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "layer_types": None,
        "conv_L_cache": 3,
    },
    fixed={"recurrent_type": "conv", "hidden_act": "silu"},
    aliases={"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"},
)
_GEMMA_NORMS = Norms(
    after_mixer="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
    qk=_QK_NORMS,
)
# The published multimodal configs leave out whatever has its default.
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window_pattern": 6,
    "layer_types": None,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GEMMA_4 = Family(
    TensorNames(
        router="router.proj",
        experts="experts",
        expert_scales="router.per_expert_scale",
        layer_scale="layer_scalar",
    ),
    replace(
        _GEMMA_NORMS,
        values=True,
        after_dense="post_feedforward_layernorm_1",
        before_router="router.scale",
        before_experts="pre_feedforward_layernorm_2",
        after_experts="post_feedforward_layernorm_2",
    ),
    options={
        **_GEMMA,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "final_logit_softcapping": None,
        "per_layer_config": None,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
    },
    fixed={
        "scales_embedding": True,
        "scale_attn_weights": False,
        "ends_with_full_attention": True,
        "usual_rope": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        },
    },
    aliases={
        "hidden_activation": "hidden_act",
        "num_experts": "num_local_experts",
        "top_k_experts": "num_experts_per_tok",
    },
    harmless={"use_bidirectional_attention": "vision"},
    gguf="gemma4",
)

FAMILIES = {
    "llama": Family(
        options={"attention_bias": False, "mlp_bias": False},
        gguf="llama",
        gguf_interleaves_rope=True,
    ),
    "mistral": Family(
        options={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
            "layer_types": None,
        },
        gguf="llama",
    ),
    "ministral3": Family(
        options={
            "vocab_size": 131072,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 34,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
        fixed={"scales_queries": True, "usual_rope": _MINISTRAL_ROPE},
        gguf="mistral3",
        gguf_interleaves_rope=True,
    ),
    "smollm3": Family(
        options={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "attention_bias": False,
            "mlp_bias": False,
            "rope_theta": 2e6,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
            "use_sliding_window": False,
            "sliding_window": None,
            "layer_types": None,
        },
        gguf="smollm3",
        gguf_interleaves_rope=True,
    ),
    "granite": Family(
        options={**_GRANITE, "mlp_bias": False}, gguf="granite", gguf_interleaves_rope=True
    ),
    "granitemoe": Family(
        _GRANITE_EXPERTS, options=_GRANITE_MOE, gguf="granitemoe", gguf_interleaves_rope=True
    ),
    # Granite 4.0 has this type even where it has neither experts nor Mamba layers.
    "granitemoehybrid": Family(
        _GRANITE_SHARED,
        options={
            **_GRANITE_MOE,
            "shared_intermediate_size": 1024,
            "position_embedding_type": None,
            "layer_types": ["mamba"],
        },
        aliases={"layers_block_type": "layer_types"},
        gguf="granite",
    ),
    "phi3": Family(
        TensorNames(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)),
        options={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
        fixed={"long_rope": True, "partial_rope": True},
        absorbed=("configuration_phi3", "modeling_phi3"),
        gguf="phi3",
    ),
    "qwen2": Family(options=_QWEN, fixed={"qkv_bias": True}, gguf="qwen2"),
    "qwen3": Family(
        norms=Norms(qk=_QK_NORMS),
        options={**_QWEN, "head_dim": 128, "attention_bias": False},
        gguf="qwen3",
    ),
    "qwen3_moe": Family(
        norms=Norms(qk=_QK_NORMS),
        options={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "use_sliding_window": False,
            "sliding_window": 4096,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        aliases={"num_experts": "num_local_experts"},
        gguf="qwen3moe",
    ),
    "qwen3_5_text": _QWEN_35,
    "qwen3_5_moe_text": replace(
        _QWEN_35,
        names=TensorNames(
            mlp_in=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
            mlp_out="mlp.shared_expert.down_proj",
            shared_gate="mlp.shared_expert_gate",
        ),
        options={
            **_QWEN_35.options,
            "hidden_size": 2048,
            "num_hidden_layers": 40,
            "num_key_value_heads": 2,
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_intermediate_size": 512,
        },
        aliases={
            **_QWEN_35.aliases,
            "num_experts": "num_local_experts",
            "shared_expert_intermediate_size": "shared_intermediate_size",
        },
        gguf="qwen35moe",
    ),
    "lfm2": replace(
        _LFM2,
        options={
            **_LFM2.options,
            "intermediate_size": 12288,
            "full_attn_idxs": None,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
        },
        aliases={**_LFM2.aliases, "block_ff_dim": "intermediate_size"},
        gguf="lfm2",
    ),
    "lfm2_moe": replace(
        _LFM2,
        options={
            **_LFM2.options,
            "intermediate_size": 7168,
            "moe_intermediate_size": 1792,
            "num_dense_layers": 2,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "norm_topk_prob": True,
            "use_expert_bias": True,
            "routed_scaling_factor": 1.0,
        },
        fixed={**_LFM2.fixed, "sigmoid_router": True},
        aliases={**_LFM2.aliases, "num_experts": "num_local_experts"},
        gguf="lfm2moe",
    ),
    "gpt_oss": Family(
        TensorNames(sinks="self_attn", router="mlp.router"),
        options={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "sliding_window": 128,
            "layer_types": None,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
            "rope_theta": 150000.0,
        },
        fixed={
            "mlp_bias": True,
            "sliding_window_pattern": 2,
            "interleaved_experts": True,
            "usual_rope": _GPT_OSS_ROPE,
        },
        aliases={"num_experts": "num_local_experts"},
        gguf="gpt-oss",
    ),
    "olmo2": Family(
        norms=Norms(
            before_mixer=None,
            after_mixer="post_attention_layernorm",
            before_mlp=None,
            after_mlp="post_feedforward_layernorm",
            qk=_QK_NORMS,
            qk_per_head=False,
        ),
        options={"attention_bias": False, "rms_norm_eps": 1e-5},
        gguf="olmo2",
    ),
    "gemma3_text": Family(
        norms=_GEMMA_NORMS,
        options={
            **_GEMMA,
            "vocab_size": 262208,
            "num_hidden_layers": 26,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
        },
        fixed={"norm_adds_one": True, "scales_embedding": True},
        aliases={"hidden_activation": "hidden_act"},
        gguf="gemma3",
    ),
    "gemma4_text": replace(
        _GEMMA_4,
        options={
            **_GEMMA_4.options,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
            "enable_moe_block": False,
            "num_local_experts": None,
            "num_experts_per_tok": None,
            "moe_intermediate_size": None,
        },
    ),
    "gemma4_unified_text": replace(
        _GEMMA_4,
        options={**_GEMMA_4.options, "sliding_window": 1024, "max_position_embeddings": 262144},
    ),
    "gpt2": Family(
        TensorNames(
            embedding="transformer.wte",
            positions="transformer.wpe",
            layer="transformer.h.{}.",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
            final_norm="transformer.ln_f",
        ),
        Norms(before_mixer="ln_1", before_mlp="ln_2"),
        options={
            "max_position_embeddings": 1024,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        fixed={
            "attention_bias": True,
            "mlp_bias": True,
            "gated": False,
            "layer_norm": True,
            "transposed": True,
        },
        gguf="gpt2",
        aliases={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
        },
    ),
}

# Multimodal checkpoints, and the family of the text model whose config is their `text_config`, if
# that names none.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    **{name: f"{name}_text" for name in ("gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")},
}
# Gemma 4's assistants, and the family of the layers in their `text_config`.
ASSISTANTS = {f"{name}_assistant": f"{name}_text" for name in ("gemma4", "gemma4_unified")}
