"""The model families that the native back end runs, as data. A new one is an entry in FAMILIES."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    gguf: str | None = None  # its general.architecture in a GGUF file, which is llama for Mistral
    gguf_interleaves_rope: bool = (
        False  # there, row 2i of a head of Q or K is i, and 2i + 1 its pair
    )


_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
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
        }
    ),
    "qwen2": Family(options=_QWEN, fixed={"qkv_bias": True}, gguf="qwen2"),
    "qwen3": Family(
        norms=Norms(qk=_QK_NORMS),
        options={**_QWEN, "head_dim": 128, "attention_bias": False},
        gguf="qwen3",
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
        fixed={"attention_bias": True, "mlp_bias": True, "layer_norm": True, "transposed": True},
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

# Multimodal checkpoints, and the family of the text model whose config is their `text_config`.
MULTIMODAL = {"gemma3": "gemma3_text"}
