"""Reads a config's rotary position embedding (RoPE) and its scaling, as a frequency per pair of
dimensions.

A row's result must not depend on how many rows share its pass. So dynamic scaling is refused, and
LongRoPE's factors go by the context length that the model is loaded with, not by the text's.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.formats.config import MAX_SIZE, Config
from forerun.models.operations import Rope

FULL, SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"


def rope_settings(layer_type: str, stored: Config, options: Config, context: int) -> Config:
    """Returns one type of layer's settings, from any of the forms that configs have them in.

    `options` has the family's defaults. Only a family with `rope_local_base_freq` has a RoPE for
    each type. Its newer configs nest `rope_parameters` by type, and in its older ones
    `rope_scaling` is for the full layers.
    """
    theta = stored.get("rope_theta", options.get("rope_theta"))
    scaling, given = _object(stored, "rope_scaling"), _object(stored, "rope_parameters")
    divisors = options.get("rope_freqs")  # which is how a GGUF file states some scalings
    if "rope_local_base_freq" in options.values:
        full, by_type = layer_type == FULL, given or options.get("usual_rope", {})
        given = _object(Config(stored.owner, by_type), layer_type)
        theta = options.positive("rope_theta" if full else "rope_local_base_freq")
        given = given | scaling if full else given
        divisors = divisors if full else None
    else:
        given = scaling or given or options.get("usual_rope", {})
    settings = {
        "rope_type": given.get("type", "default"),
        "rope_theta": theta,
        _SHARE: stored.get(_SHARE, options.get(_SHARE)),
        _ORIGINAL: stored.get(_ORIGINAL, context),
        **given,
        "rope_freqs": divisors,
    }
    if options.flag("long_rope") and settings["rope_type"] in ("longrope", "su", "yarn"):
        settings |= {"rope_type": "longrope", _ORIGINAL: options.get(_ORIGINAL)}
        settings["factor"] = given.get("factor") or context / options.size(_ORIGINAL)
    return Config(stored.owner, settings)


def _object(config: Config, key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key, {}), dict):
        config.invalid(key, "an object")
    return value


def context_lengths(rope: Config, options: Config, stated: int) -> tuple[int, int]:
    """Returns the context that the model gets, and the longest that it can be loaded with."""
    if rope.get("rope_type") == "longrope":
        original = min(stated, rope.size(_ORIGINAL))
        return stated if options.get("context_length", 0) > original else original, stated
    if rope.get("rope_type") == "yarn" and rope.get("factor") is not None:
        # Model cards say to add YaRN and to leave `max_position_embeddings` as it is.
        stated = max(stated, int(min(rope.size(_ORIGINAL) * rope.positive("factor"), MAX_SIZE)))
    return stated, stated


def stretched_context(stored: Config, stated: int) -> int:
    """Returns the context with any YaRN, for a config of any family."""
    none = Config(stored.owner, {})
    return context_lengths(rope_settings("", stored, none, stated), none, stated)[1]


def read_ropes(rope: Config, options: Config, head_dim: int, context: int) -> tuple[Rope, Rope]:
    """Returns the RoPE of the queries and that of the keys."""
    if head_dim % 2 or head_dim > 4096:
        options.invalid("head_dim", "even, and at most 4096")
    if nested := [key for key, value in rope.values.items() if isinstance(value, dict)]:
        rope.refuse(nested[0])  # settings for each type of layer
    # Proportional RoPE pairs all dimensions, and gives only its share of the pairs a frequency.
    share = 1 if rope.get("rope_type") == "proportional" else rope.positive(_SHARE, 1)
    turning = int(head_dim * share)
    if share != 1 and not (options.flag("partial_rope") and turning in range(2, head_dim, 2)):
        rope.refuse(_SHARE)
    frequencies, scale = _frequencies(rope, options, turning, context)
    keys = Rope(tuple(frequencies.tolist()), scale, head_dim - turning)
    if options.flag("scales_queries") and rope.get(beta := "llama_4_scaling_beta"):
        return replace(keys, growth=rope.positive(beta), period=rope.size(_ORIGINAL)), keys
    return keys, keys


def _frequencies(
    rope: Config, options: Config, dimensions: int, context: int
) -> tuple[NDArray[np.floating], float]:
    """Returns each pair's frequency, and the scale of the sines and cosines."""
    theta = rope.positive("rope_theta", 10000)
    if theta <= 1:
        rope.invalid("rope_theta", "above 1")
    # Rounded as transformers does, since the error grows with the position.
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions)
    plain = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.get("rope_freqs") is not None:
        plain /= _divisors(rope, "rope_freqs", len(plain))
    scale = 1.0
    match rope.get("rope_type"):
        case "default":
            return plain, scale
        case "longrope" if options.flag("long_rope"):
            for key in rope.values.keys() & {"short_mscale", "long_mscale"}:
                rope.refuse(key)
            key = "long_factor" if context > rope.size(_ORIGINAL) else "short_factor"
            stretch = math.log(max(rope.positive("factor"), 1), rope.size(_ORIGINAL, low=2))
            scale = rope.positive("attention_factor", math.sqrt(1 + stretch))
            return plain / _divisors(rope, key, len(plain)), scale
        case "proportional":
            plain[int(rope.positive(_SHARE, 1) * dimensions // 2) :] = 0
            return plain / rope.positive("factor", 1), scale
        case "linear":
            slowed = np.ones(len(plain))
        case "llama3":
            slowed = _llama3_share(rope, plain)
        case "yarn":
            slowed = _yarn_share(rope, dimensions, theta)
            scale = _yarn_scale(rope)
        case _:
            rope.refuse("rope_type")
    return plain * (1 - slowed) + plain / rope.positive("factor") * slowed, scale


def _divisors(config: Config, key: str, count: int) -> NDArray[np.float32]:
    listed = config.get(key)
    fits = isinstance(listed, list) and len(listed) == count
    if not (fits and all(type(x) in (int, float) and 1e-30 < x < 1e38 for x in listed)):
        config.invalid(key, f"a list of {count} positive numbers")
    return np.array(listed, np.float32)


def _llama3_share(rope: Config, plain: NDArray[np.floating]) -> NDArray[np.float64]:
    """Returns how far each pair is slowed, which is fully if it turns few times in the original
    context."""
    turns = rope.size(_ORIGINAL) * plain.astype(np.float64) / math.tau
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    return np.clip((high - turns) / max(high - low, 1e-9), 0, 1)


def _yarn_share(rope: Config, head_dim: int, theta: float) -> NDArray[np.float64]:
    def pair_with(turns: float) -> float:
        original = rope.size(_ORIGINAL)
        return head_dim / 2 * math.log(original / (turns * math.tau), theta)

    low, high = pair_with(rope.positive("beta_fast", 32)), pair_with(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return np.clip((np.arange(head_dim // 2, dtype=np.float64) - low) / (high - low or 1e-3), 0, 1)


def _yarn_scale(rope: Config) -> float:
    growth = 0.1 * math.log(max(rope.positive("factor"), 1))
    scale = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = (1 + growth * rope.positive("mscale")) / (
            1 + growth * rope.positive("mscale_all_dim")
        )
    return rope.positive("attention_factor", scale)
