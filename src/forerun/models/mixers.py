"""Reads from a config what kind of mixer each layer has, and its sizes."""

from dataclasses import replace

from forerun._native import MAX_TAPS
from forerun.formats.config import Config
from forerun.models.config import AttentionConfig, DeltaNetConfig, Mixer, ShortConvConfig
from forerun.models.operations import Activate, CacheSpec, Rope
from forerun.models.rope import FULL, SLIDING, read_ropes

MAX_LAYERS = 1024
_MAX_HEADS, _MAX_STATE_DIM = 512, 1024
_PER_LAYER = {"head_dim", "num_key_value_heads", "intermediate_size"}


def layer_options(config: Config) -> list[Config]:
    """Returns the options of each layer, with its type as `layer_type`."""
    has_rope, listed = _layers_with_rope(config), config.get("per_layer_config")
    kinds = _layer_types(config, has_rope)
    if config.flag("ends_with_full_attention"):
        kinds[-1] = FULL
    if listed is None:  # Gemma 4's older form
        full = {"head_dim": config.get("global_head_dim")}
        if config.flag("attention_k_eq_v"):
            full["num_key_value_heads"] = config.get("num_global_key_value_heads")
        full = {key: value for key, value in full.items() if value is not None}
        listed = {index: full for index, kind in enumerate(kinds) if kind == FULL}
    if not isinstance(listed, dict) or not all(isinstance(own, dict) for own in listed.values()):
        config.invalid("per_layer_config", "an object for each of some layers")
    changes = {str(index).lstrip("0") or "0": own for index, own in listed.items()}
    if any(own.keys() - _PER_LAYER for own in changes.values()):
        config.refuse("per_layer_config")
    first_shared = len(kinds) - config.size("num_kv_shared_layers", 0, low=0, high=len(kinds))
    return [
        Config(
            config.owner,
            {**config.values, **changes.get(str(index), {})}
            | {"layer_type": kind, "has_rope": has_rope[index], "shared": index >= first_shared},
        )
        for index, kind in enumerate(kinds)
    ]


def read_mixers(
    layers: list[Config], rotary: dict[str, Config], context: int, activation: Activate
) -> list[Mixer]:
    mixers: list[Mixer] = []
    cached, ropes = set[CacheSpec](), dict[tuple[str, int], tuple[Rope, Rope]]()
    for index, config in enumerate(layers):
        if (kind := config.get("layer_type")) == "conv":
            mixers.append(ShortConvConfig(config.size("conv_L_cache", low=2, high=MAX_TAPS)))
            continue
        if kind == "linear_attention":
            mixers.append(_delta_net(config, activation))
            continue
        own = _attention(config, index)
        if (key := (kind, own.cache.head_dim)) not in ropes and kind in rotary:
            ropes[key] = read_ropes(rotary[kind], config, own.cache.head_dim, context)
        if not own.shared:
            cached.add(own.cache)
        elif own.cache not in cached and not config.flag("reads_target_cache"):
            config.invalid("num_kv_shared_layers", "small enough to leave a layer of each type")
        mixers.append(replace(own, ropes=ropes.get(key)) if config.flag("has_rope") else own)
    return mixers


def _attention(config: Config, index: int) -> AttentionConfig:
    heads, is_full = config.size("num_attention_heads"), config.get("layer_type") == FULL
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    slides = config.get("sliding_window") is not None and config.flag("use_sliding_window", True)
    window = config.size("sliding_window") if slides and not is_full else 0
    scale = config.positive("query_pre_attn_scalar", head_dim) ** -0.5
    scale = scale if config.flag("scale_attn_weights", True) else 1.0
    scale = config.positive("attention_multiplier", scale)
    if (gated := config.flag("gated_attention")) and heads > _MAX_HEADS:
        config.invalid("num_attention_heads", f"at most {_MAX_HEADS}")
    return AttentionConfig(
        heads=heads,
        cache=CacheSpec(kv_heads, head_dim, window),
        scale=scale / (index + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale,
        ropes=None,
        qkv_bias=config.flag("qkv_bias", config.flag("attention_bias")),
        out_bias=config.flag("attention_bias"),
        gated=gated,
        values_are_keys=is_full and config.flag("attention_k_eq_v"),
        shared=config.flag("shared"),
    )


def _delta_net(config: Config, activation: Activate) -> DeltaNetConfig:
    key_heads, heads = (
        config.size(f"linear_num_{x}_heads", high=_MAX_HEADS) for x in ("key", "value")
    )
    if heads % key_heads:
        config.invalid("linear_num_key_heads", f"a divisor of the {heads} value heads")
    return DeltaNetConfig(
        key_heads=key_heads,
        value_heads=heads,
        key_dim=config.size("linear_key_head_dim", high=_MAX_STATE_DIM),
        value_dim=config.size("linear_value_head_dim", high=_MAX_STATE_DIM),
        taps=config.size("linear_conv_kernel_dim", low=2, high=MAX_TAPS),
        activation=activation,
        tiled=config.flag("tiled_value_heads"),
    )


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
        return [FULL if own else SLIDING for own in has_rope]
    recurrent = config.get("recurrent_type")
    if kinds is None and recurrent == "conv":
        if not isinstance(full := config.get("full_attn_idxs", [*range(count)]), list):
            config.invalid("full_attn_idxs", "a list of layers")
        return [FULL if index in full else recurrent for index in range(count)]
    if kinds is None:
        first = config.size("max_window_layers", 0, low=0)
        period = config.size("sliding_window_pattern", count + 1)  # its last layer is full
        other = recurrent or SLIDING
        return [other if i >= first and (i + 1) % period else FULL for i in range(count)]
    known = (FULL, recurrent) if recurrent else (FULL, SLIDING, "attention")
    if isinstance(kinds, list) and (unknown := [kind for kind in kinds if kind not in known]):
        Config(config.owner, {"layer_types": unknown[0]}).refuse("layer_types")
    if not isinstance(kinds, list) or len(kinds) != count:
        config.invalid("layer_types", "a list with an entry per layer")
    return [FULL if kind == "attention" else kind for kind in kinds]
