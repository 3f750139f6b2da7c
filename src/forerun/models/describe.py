"""Reads a checkpoint's config.json into a ModelConfig, or refuses what we do not implement."""

from forerun._native import MAX_CHOSEN
from forerun.formats.config import Config
from forerun.models.config import (
    AttentionConfig,
    ExpertsConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
)
from forerun.models.operations import Activate, CacheSpec
from forerun.models.options import family_of, options_of, text_config
from forerun.models.rope import context_lengths, read_ropes, rope_settings

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
_FULL, _SLIDING = "full_attention", "sliding_attention"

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
    original = text_config(stored)
    config = options_of(original, family := family_of(original))
    hidden_size, stated = config.size("hidden_size"), config.size("max_position_embeddings", 2048)
    # A null here means no RoPE.
    rotates = config.values.get("position_embedding_type", "rope") == "rope"
    kinds = (_FULL, _SLIDING) if rotates and not family.names.positions else ()
    rotary = {kind: rope_settings(kind, original, config, stated) for kind in kinds}
    context, longest = (
        context_lengths(rotary[_FULL], config, stated) if rotary else (stated, stated)
    )
    residual_scale = config.positive("residual_multiplier", 1)
    layers = tuple(
        LayerConfig(attention, *_feed_forward(config, index), family.norms, residual_scale)
        for index, attention in enumerate(_attention_layers(config, rotary, context))
    )
    embedding_scale = hidden_size**0.5 if config.flag("scales_embedding") else 1
    return ModelConfig(
        names=family.names,
        layers=layers,
        vocab_size=config.size("vocab_size"),
        context_length=context,
        longest_context=longest,
        hidden_size=hidden_size,
        embedding_scale=config.positive("embedding_multiplier", embedding_scale),
        logit_scale=1 / config.positive("logits_scaling", 1),
        tied=config.flag("tie_word_embeddings"),
        transposed=config.flag("transposed"),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        norm_offset=float(config.flag("norm_adds_one")),
        layer_norm=config.flag("layer_norm"),
    )


def _attention_layers(
    config: Config, rotary: dict[str, Config], context: int
) -> list[AttentionConfig]:
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    ropes = {kind: read_ropes(own, config, head_dim, context) for kind, own in rotary.items()}
    slides = config.get("sliding_window") is not None and config.flag("use_sliding_window", True)
    windows = {_FULL: 0, _SLIDING: config.size("sliding_window") if slides else 0}
    scale = config.positive("query_pre_attn_scalar", head_dim) ** -0.5
    scale = scale if config.flag("scale_attn_weights", True) else 1.0
    scale = config.positive("attention_multiplier", scale)
    fades, has_rope = config.flag("scale_attn_by_inverse_layer_idx"), _layers_with_rope(config)
    return [
        AttentionConfig(
            heads=heads,
            cache=CacheSpec(kv_heads, head_dim, windows[kind]),
            scale=scale / (index + 1) if fades else scale,
            ropes=ropes.get(kind) if has_rope[index] else None,
            qkv_bias=config.flag("qkv_bias", config.flag("attention_bias")),
            out_bias=config.flag("attention_bias"),
        )
        for index, kind in enumerate(_layer_types(config, has_rope))
    ]


def _layers_with_rope(config: Config) -> list[bool]:
    count = config.size("num_hidden_layers", high=MAX_LAYERS)
    listed = config.get("no_rope_layers")  # despite its name, 1 means that the layer has RoPE
    if listed is None:
        period = config.size("no_rope_layer_interval", count + 1)
        return [(index + 1) % period > 0 for index in range(count)]
    if not isinstance(listed, list) or len(listed) < count or any(x not in (0, 1) for x in listed):
        config.invalid("no_rope_layers", "a list with 0 or 1 for each layer")
    return list(map(bool, listed[:count]))


def _layer_types(config: Config, has_rope: list[bool]) -> list[str]:
    count, kinds = len(has_rope), config.get("layer_types")
    if kinds is None and "no_rope_layers" in config.values:
        return [_FULL if own else _SLIDING for own in has_rope]
    if kinds is None:
        first = config.size("max_window_layers", 0, low=0)
        period = config.size("sliding_window_pattern", count + 1)  # its last layer is full
        return [_SLIDING if i >= first and (i + 1) % period else _FULL for i in range(count)]
    known = (_FULL, _SLIDING, "attention")
    if isinstance(kinds, list) and (other := [kind for kind in kinds if kind not in known]):
        Config(config.owner, {"layer_types": other[0]}).refuse("layer_types")
    if not isinstance(kinds, list) or len(kinds) != count:
        config.invalid("layer_types", "a list with an entry per layer")
    return [_SLIDING if kind == _SLIDING else _FULL for kind in kinds]


def _feed_forward(config: Config, index: int) -> tuple[MlpConfig | None, ExpertsConfig | None]:
    def mlp(width: int) -> MlpConfig:
        return MlpConfig(
            width, _activation(config), config.flag("mlp_bias"), config.flag("gated", True)
        )

    inner = config.size("intermediate_size", 4 * config.size("hidden_size"))
    count = config.size("num_local_experts", 0, low=0, high=MAX_EXPERTS)
    if not isinstance(dense := config.get("mlp_only_layers", []), list):
        config.invalid("mlp_only_layers", "a list of layers")
    if not count or index in dense or (index + 1) % config.size("decoder_sparse_step", 1):
        return mlp(config.size("shared_intermediate_size", inner)), None
    shared = config.size("shared_intermediate_size", 0, low=0)
    return mlp(shared) if shared else None, ExpertsConfig(
        count=count,
        chosen=config.size("num_experts_per_tok", high=min(count, MAX_CHOSEN)),
        renormalise=config.flag("norm_topk_prob", True),
        mlp=mlp(config.size("moe_intermediate_size", inner)),
        interleaved=config.flag("interleaved_experts"),
    )


def _activation(config: Config) -> Activate:
    if "swiglu_limit" in config.values:  # whatever hidden_act says
        return Activate(
            "clamped_swiglu", tuple(map(config.positive, ("swiglu_alpha", "swiglu_limit")))
        )
    if not (kind := _ACTIVATIONS.get(str(config.get("hidden_act", "silu")))):
        config.refuse("hidden_act")
    return Activate(kind)
