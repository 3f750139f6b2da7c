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
    # Modules that its published configs name as their own code, and that transformers has too.
    absorbed: tuple[str, ...] = ()
    gguf: str | None = None  # its general.architecture. A file is read as the first family with it.
    # There, row 2i of a head of Q or K is row i, and row 2i + 1 is its pair.
    gguf_interleaves_rope: bool = False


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
        norms=Norms(
            after_mixer="post_attention_layernorm",
            before_mlp="pre_feedforward_layernorm",
            after_mlp="post_feedforward_layernorm",
            qk=_QK_NORMS,
        ),
        # The published multimodal configs leave out whatever has its default.
        options={
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "hidden_act": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
            "attention_bias": False,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "layer_types": None,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        fixed={"norm_adds_one": True, "scales_embedding": True},
        aliases={"hidden_activation": "hidden_act"},
        gguf="gemma3",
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
MULTIMODAL = {"gemma3": "gemma3_text", "mistral3": "mistral"}
