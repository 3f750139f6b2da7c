"""The model families that the native back end runs, as data. A new one is an entry in FAMILIES."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.formats.config import Config, UnsupportedModelError
from forerun.models.rope import Rope, context_length, read_rope

MAX_LAYERS = 1024


@dataclass(frozen=True)
class TensorNames:
    """Which tensors a checkpoint has. Several names for one product are fused at load."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # learned positions, in place of rotary ones
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] | None = None
    qk_norms_per_head: bool = True  # or across all heads
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # two names make it gated
    mlp_out: str = "mlp.down_proj"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    norms_after: bool = False  # a block's output is normalised, in place of its input
    layer_norm: bool = False  # LayerNorm with a bias, in place of RMSNorm
    transposed: bool = False  # the layers' matrices are stored [input, output]


@dataclass(frozen=True)
class Family:
    names: TensorNames = TensorNames()
    # The options that the family reads beyond the common ones, with transformers' defaults.
    options: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # what the config cannot change
    aliases: Mapping[str, str] = field(default_factory=dict)  # the family's name: the common one


_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}

FAMILIES = {
    "llama": Family(options={"attention_bias": False, "mlp_bias": False}),
    "mistral": Family(
        options={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
            "layer_types": None,
        }
    ),
    "qwen2": Family(options=_QWEN, fixed={"qkv_bias": True}),
    "qwen3": Family(
        TensorNames(qk_norms=("self_attn.q_norm", "self_attn.k_norm")),
        options={**_QWEN, "head_dim": 128, "attention_bias": False},
    ),
    "olmo2": Family(
        TensorNames(
            attention_norm="post_attention_layernorm",
            qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
            qk_norms_per_head=False,
            mlp_norm="post_feedforward_layernorm",
            norms_after=True,
        ),
        options={"attention_bias": False, "rms_norm_eps": 1e-5},
    ),
    "gpt2": Family(
        TensorNames(
            embedding="transformer.wte",
            positions="transformer.wpe",
            layer="transformer.h.{}.",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
            final_norm="transformer.ln_f",
            layer_norm=True,
            transposed=True,
        ),
        options={
            "max_position_embeddings": 1024,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        fixed={"attention_bias": True, "mlp_bias": True},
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

_COMMON = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "hidden_act",
    "rms_norm_eps",
    "tie_word_embeddings",
)

# Options that would change the arithmetic, with the only value that we implement.
_UNIMPLEMENTED = {
    "quantization_config": None,
    "auto_map": None,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "is_causal": True,
    "rope_interleaved": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
}

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class ModelConfig:
    """One model's sizes and switches."""

    names: TensorNames
    vocab_size: int
    context_length: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # per layer; 0 sees everything
    attention_scales: tuple[float, ...]  # per layer
    rope: Rope | None
    activation: str
    epsilon: float
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    tied: bool

    @property
    def layers(self) -> int:
        return len(self.windows)


def describe(original: Config) -> ModelConfig:
    family = _family(original)
    given = {family.aliases.get(key, key): value for key, value in original.values.items()}
    # As in transformers, a family ignores the options of other families.
    known = {key: given[key] for key in (*_COMMON, *family.options) if key in given}
    config = Config(original.owner, {**family.options, **known, **family.fixed})

    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", hidden_size // heads)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    layers = config.size("num_hidden_layers", high=MAX_LAYERS)
    context = config.size("max_position_embeddings", 2048)
    activation = str(config.get("hidden_act", "silu"))
    if activation not in _ACTIVATIONS:
        config.refuse("hidden_act")
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    fades = config.flag("scale_attn_by_inverse_layer_idx")
    return ModelConfig(
        names=family.names,
        vocab_size=config.size("vocab_size"),
        context_length=context if family.names.positions else context_length(original, context),
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size", 4 * hidden_size),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config, layers),
        attention_scales=tuple(scale / (i + 1) if fades else scale for i in range(layers)),
        rope=None if family.names.positions else read_rope(original, head_dim, context),
        activation=_ACTIVATIONS[activation],
        epsilon=config.positive("rms_norm_eps", 1e-6),
        qkv_bias=config.flag("qkv_bias", config.flag("attention_bias")),
        attention_out_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        tied=config.flag("tie_word_embeddings"),
    )


def _family(config: Config) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UnsupportedModelError(
            f"{config.owner} has the architecture {kind!r:.60}; "
            f"the native back end runs {', '.join(FAMILIES)}"
        )
    for key, implemented in _UNIMPLEMENTED.items():
        if config.get(key, implemented) != implemented:
            config.refuse(key)
    if "Classification" in str(config.get("architectures")):
        config.refuse("architectures")
    return FAMILIES[kind]


def _windows(config: Config, layers: int) -> tuple[int, ...]:
    sliding = config.get("sliding_window") is not None and config.flag("use_sliding_window", True)
    window = config.size("sliding_window") if sliding else 0
    kinds = config.get("layer_types")
    if kinds is None:
        first = config.size("max_window_layers", 0, low=0)
        return tuple(window if layer >= first else 0 for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        config.invalid("layer_types", "a list with an entry per layer")
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        config.refuse("layer_types")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
