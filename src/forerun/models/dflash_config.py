"""Reads a DFlash drafter's config, and refuses one that was not made for the target."""

from dataclasses import dataclass

from forerun.common.errors import ForerunError
from forerun.formats.config import Config
from forerun.formats.dflash import dflash_options, kin_of, refuse_kin
from forerun.models.config import ModelConfig
from forerun.models.head_graphs import require_match
from forerun.models.mixers import MAX_LAYERS
from forerun.models.rope import FULL, SLIDING

# Options that would change the arithmetic, with the only value that we implement.
_UNIMPLEMENTED = {
    "speculators_model_type": None,
    "model_type": "qwen3",
    "projector_type": None,
    "sample_from_anchor": False,
    "rope_is_neox_style": True,
    "attention_value_scale": 1,
    "attention_sink_bias": False,
}
# Keys that a Qwen3 model must not have. The code that `auto_map` names is never run.
_NOT_OF_LAYERS = ("dflash_config", "auto_map", "is_causal", "final_logit_softcapping")


@dataclass(frozen=True)
class DFlashConfig:
    layers: Config  # as that of a Qwen3 model
    causal: tuple[bool, ...]  # by layer: whether a block's rows see only the earlier ones
    hidden_state_layers: tuple[int, ...]
    block_size: int
    mask_token: int


def read_dflash(config: Config, target: ModelConfig) -> DFlashConfig:
    refuse_kin(config.owner, kin_of(config))
    options, name = dflash_options(config), config.owner
    for key, implemented in _UNIMPLEMENTED.items():
        if options.get(key, implemented) != implemented:
            options.refuse(key)
    require_match(name, "hidden size", options.size("hidden_size"), target.hidden_size)
    for what, key, actual in (
        ("vocabulary", "vocab_size", target.vocab_size),
        ("layer count", "num_target_layers", len(target.layers)),
    ):
        require_match(name, what, options.size(key, actual), actual)
    if options.get("draft_vocab_size", target.vocab_size) != target.vocab_size:
        options.refuse("draft_vocab_size")

    count = options.size("num_hidden_layers", high=MAX_LAYERS)
    if not isinstance(kinds := options.get("layer_types", [FULL] * count), list):
        options.invalid("layer_types", "a list with an entry per layer")
    # Sliding layers are causal unless the config says otherwise, as in its authors' code and vLLM.
    key = "causal" if options.get("is_causal") is None else "is_causal"
    return DFlashConfig(
        layers=_layers(config, kinds, target),
        causal=tuple(options.flag(key, kind == SLIDING) for kind in kinds),
        hidden_state_layers=_hidden_state_layers(options, len(target.layers)),
        block_size=options.size("block_size", 16, low=2),
        mask_token=options.size("mask_token_id", low=0, high=target.vocab_size - 1),
    )


def _layers(config: Config, kinds: list[str], target: ModelConfig) -> Config:
    options = dflash_options(config)
    values = {key: value for key, value in config.values.items() if key not in _NOT_OF_LAYERS}
    values |= {"model_type": "qwen3", "vocab_size": target.vocab_size, "layer_types": kinds}
    if options.flag("use_swa"):
        values |= {"use_sliding_window": True, "layer_types": [SLIDING] * len(kinds)}
    if options.get("swa_window_size"):
        values["sliding_window"] = options.size("swa_window_size")
    scales = {
        "embedding_multiplier": options.positive("input_embedding_scale", target.embedding_scale),
        "logits_scaling": 1 / options.positive("output_multiplier", 1),
        "final_logit_softcapping": options.get("final_logit_softcapping"),
    }
    return Config(config.owner, values, {**config.implied, **scales})


def _hidden_state_layers(options: Config, layers: int) -> tuple[int, ...]:
    """The config lists the layers that the states leave, and a model shows those that enter."""
    listed = options.get("target_layer_ids")
    if not (isinstance(listed, list) and listed and all(type(i) is int and i >= 0 for i in listed)):
        options.invalid("target_layer_ids", "a list of layers")
    if max(listed) + 1 >= layers:
        raise ForerunError(
            f"{options.owner} reads the state that enters layer {max(listed) + 1}, but the target "
            f"has layers 0 to {layers - 1}: choose a drafter that was trained for this model"
        )
    return tuple(index + 1 for index in listed)
