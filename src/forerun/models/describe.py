"""Reads a checkpoint's config.json into a ModelConfig, or refuses what we do not implement."""

from forerun.formats.config import Config, UnsupportedModelError
from forerun.models.config import AttentionConfig, LayerConfig, MlpConfig, ModelConfig
from forerun.models.families import FAMILIES, MULTIMODAL, Family
from forerun.models.operations import CacheSpec
from forerun.models.rope import context_length, read_rope, rope_settings_for

MAX_LAYERS = 1024
_FULL, _SLIDING = "full_attention", "sliding_attention"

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
    "use_bidirectional_attention": False,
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


def describe(stored: Config) -> ModelConfig:
    original = _text_config(stored)
    family, values = _family(original), original.values
    given = {**values, **{new: values[own] for own, new in family.aliases.items() if own in values}}
    # As in transformers, a family ignores the options of other families.
    known = {key: given[key] for key in (*_COMMON, *family.options) if key in given}
    config = Config(original.owner, {**family.options, **known, **family.fixed, **stored.implied})

    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", hidden_size // heads)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if not (activation := _ACTIVATIONS.get(str(config.get("hidden_act", "silu")))):
        config.refuse("hidden_act")
    inner = config.size("intermediate_size", 4 * hidden_size)
    mlp = MlpConfig(inner, activation, config.flag("mlp_bias"))
    context, kinds = config.size("max_position_embeddings", 2048), _layer_types(config)
    rotating = () if family.names.positions else (_FULL, _SLIDING)
    rotary = {kind: rope_settings_for(kind, original, config) for kind in rotating}
    divisors = config.get("rope_divisors", 1)
    ropes = {kind: read_rope(own, head_dim, context, divisors) for kind, own in rotary.items()}
    slides = config.get("sliding_window") is not None and config.flag("use_sliding_window", True)
    windows = {_FULL: 0, _SLIDING: config.size("sliding_window") if slides else 0}
    scale = config.positive("query_pre_attn_scalar", head_dim) ** -0.5
    scale = scale if config.flag("scale_attn_weights", True) else 1.0

    def layer(index: int, kind: str) -> LayerConfig:
        attention = AttentionConfig(
            heads=heads,
            cache=CacheSpec(kv_heads, head_dim, windows[kind]),
            scale=scale / (index + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale,
            rope=ropes.get(kind),
            qkv_bias=config.flag("qkv_bias", config.flag("attention_bias")),
            out_bias=config.flag("attention_bias"),
        )
        return LayerConfig(attention, mlp, family.norms)

    return ModelConfig(
        names=family.names,
        layers=tuple(layer(index, kind) for index, kind in enumerate(kinds)),
        vocab_size=config.size("vocab_size"),
        context_length=context_length(rotary[_FULL], context) if rotary else context,
        hidden_size=hidden_size,
        embedding_scale=hidden_size**0.5 if config.flag("scales_embedding") else 1.0,
        tied=config.flag("tie_word_embeddings"),
        transposed=config.flag("transposed"),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        norm_offset=float(config.flag("norm_adds_one")),
        layer_norm=config.flag("layer_norm"),
    )


def _text_config(config: Config) -> Config:
    """Returns the config of a multimodal checkpoint's text model, or any other as it is."""
    if not (family := MULTIMODAL.get(str(config.get("model_type")))):
        return config
    if not isinstance(text := config.get("text_config", {}), dict):
        config.invalid("text_config", "an object")
    outer = ("tie_word_embeddings", "quantization_config", "auto_map", "architectures")
    given = {key: config.values[key] for key in outer if config.get(key) is not None}
    return Config(config.owner, {**text, **given, "model_type": family})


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


def _layer_types(config: Config) -> list[str]:
    count = config.size("num_hidden_layers", high=MAX_LAYERS)
    kinds = config.get("layer_types")
    if kinds is None:
        first = config.size("max_window_layers", 0, low=0)
        period = config.size("sliding_window_pattern", count + 1)  # its last layer is full
        return [_SLIDING if i >= first and (i + 1) % period else _FULL for i in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count:
        config.invalid("layer_types", "a list with an entry per layer")
    if any(kind not in (_FULL, _SLIDING) for kind in kinds):
        config.refuse("layer_types")
    return kinds
