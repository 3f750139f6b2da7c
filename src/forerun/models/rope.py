"""Reads a config's rotary position embedding (RoPE) and its scaling, as a frequency per pair of
dimensions.

Scalings that change with the current length (dynamic, longrope) are refused: with them a row's
result would depend on how many rows share its pass.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from forerun.formats.config import MAX_SIZE, Config
from forerun.models.operations import Rope


def context_length(config: Config, stated: int) -> int:
    """Returns the context that YaRN stretches `stated` to, or `stated` itself without YaRN.

    Model cards say to add YaRN and to leave `max_position_embeddings` as it is.
    """
    rope = _settings(config, stated)
    if rope.get("rope_type") != "yarn" or rope.get("factor") is None:
        return stated
    stretched = rope.size("original_max_position_embeddings") * rope.positive("factor")
    return max(stated, int(min(stretched, MAX_SIZE)))


def rope_settings_for(layer_type: str, stored: Config, options: Config) -> Config:
    """Returns a config with the RoPE of one type of layer. `options` has the family's defaults.

    Only a family with `rope_local_base_freq` has a RoPE for each type. Its newer configs nest
    `rope_parameters` by type, and in its older ones `rope_scaling` is for the full layers.
    """
    if "rope_local_base_freq" not in options.values:
        return stored
    full, nested = layer_type == "full_attention", stored.get("rope_parameters", {})
    scaling = stored.get("rope_scaling", {}) if full else {}
    own = nested.get(layer_type) or {} if isinstance(nested, dict) else nested
    if not (isinstance(own, dict) and isinstance(scaling, dict)):
        stored.invalid("rope_scaling" if isinstance(own, dict) else "rope_parameters", "an object")
    theta = options.positive("rope_theta" if full else "rope_local_base_freq")
    return Config(stored.owner, {"rope_theta": theta, "rope_parameters": own | scaling})


def _key(config: Config) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def _settings(config: Config, context: int) -> Config:
    given = config.get(_key(config), {})
    if not isinstance(given, dict):
        config.invalid(_key(config), "an object")
    inherited = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("original_max_position_embeddings", context),
    }
    return Config(config.owner, {**inherited, **given})


def read_rope(config: Config, head_dim: int, context: int, divisors: ArrayLike) -> Rope:
    """`divisors` slow the pairs down, which is how a GGUF file states Llama 3's scaling."""
    rope = _settings(config, context)
    if rope.get("partial_rotary_factor", 1) != 1:
        rope.refuse("partial_rotary_factor")
    if any(isinstance(value, dict) for value in rope.values.values()):
        config.refuse(_key(config))  # settings per type of layer
    if head_dim % 2 or head_dim > 4096:
        config.invalid("head_dim", "even, and at most 4096")
    theta = rope.positive("rope_theta", 10000)
    if theta <= 1:
        rope.invalid("rope_theta", "above 1")
    # Rounded as transformers does, since the error grows with the position.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    plain = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    plain /= np.asarray(divisors, np.float32)
    scale = 1.0
    match rope.get("rope_type"):
        case "default":
            return Rope(tuple(plain.tolist()))
        case "linear":
            slowed = np.ones(len(plain))
        case "llama3":
            slowed = _llama3_share(rope, plain)
        case "yarn":
            slowed = _yarn_share(rope, head_dim, theta)
            scale = _yarn_scale(rope)
        case _:
            rope.refuse("rope_type")
    frequencies = plain * (1 - slowed) + plain / rope.positive("factor") * slowed
    return Rope(tuple(frequencies.tolist()), scale)


def _llama3_share(rope: Config, plain: NDArray[np.floating]) -> NDArray[np.float64]:
    """Returns how far each pair is slowed, which is fully if it turns few times in the original
    context."""
    turns = rope.size("original_max_position_embeddings") * plain.astype(np.float64) / math.tau
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    return np.clip((high - turns) / max(high - low, 1e-9), 0, 1)


def _yarn_share(rope: Config, head_dim: int, theta: float) -> NDArray[np.float64]:
    def pair_with(turns: float) -> float:
        original = rope.size("original_max_position_embeddings")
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
