"""Decides whether speculation is safe for a call, and runs other calls in transformers' loop."""

from typing import Any

import torch
from transformers import GenerationMixin
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticCache,
    get_layer_types_and_kwargs,
)
from transformers.generation.utils import GENERATION_MODES_MAPPING

from forerun.backends.torch.hazards import fixed_rope_length, hazard_in, homes_of
from forerun.common.errors import ForerunError

_MODES = ("greedy_search", "sample", "assisted_generation")
_UNDERSTOOD = {
    "attention_mask",
    "position_ids",
    "cache",
    "use_cache",
    "logits_to_keep",
    "output_hidden_states",
    "output_attentions",
}

# The plug-in bypasses these methods, so a model that overrides one cannot use it.
_REPLACED = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_prefill",
    "_sample",
)
# These families' own versions add nothing for text within the original context.
_ALIKE = {f"transformers.models.{n}.modeling_{n}" for n in ("gemma3", "gemma4", "phi3", "phimoe")}

# These processors look at no other row, so they can be given one row at a time.
_ROW_BY_ROW = {
    *(f"{name}LogitsWarper" for name in ("Temperature", "TopK", "TopP", "TopH", "MinP")),
    *(f"{name}LogitsWarper" for name in ("Typical", "Epsilon", "Eta")),
    *(f"{name}LogitsProcessor" for name in ("RepetitionPenalty", "NoRepeatNGram", "NoBadWords")),
    *(f"{name}LogitsProcessor" for name in ("SequenceBias", "MinLength", "MinNewTokensLength")),
    *(f"{name}LogitsProcessor" for name in ("ForcedBOSToken", "ForcedEOSToken", "InfNanRemove")),
    *(f"{name}LogitsProcessor" for name in ("SuppressTokens", "SuppressTokensAtBegin")),
    "ExponentialDecayLengthPenalty",
    "LogitNormalization",
}


def mask_of(input_ids: torch.Tensor, model_kwargs: dict[str, Any]) -> torch.Tensor:
    """Returns a mask that is true where the input ids are not padding."""
    given = model_kwargs.get("attention_mask")
    return torch.ones_like(input_ids, dtype=torch.bool) if given is None else given.bool()


def obstacle_in(
    model: Any, input_ids: torch.Tensor, processors: Any, config: Any, model_kwargs: dict[str, Any]
) -> str | None:
    """Names the part of the call that is not known to be safe for speculation, or returns None."""
    if (mode := config.get_generation_mode().value) not in _MODES:
        return str(mode).replace("_", " ")
    if model.config.is_encoder_decoder:
        return "an encoder-decoder model"
    for name, value in model_kwargs.items():
        if value is not None and name not in _UNDERSTOOD:
            return name
    if config.output_attentions and config.return_dict_in_generate:
        return "output_attentions"
    for kind in map(type, processors if len(input_ids) > 1 else ()):
        if kind.__name__ not in _ROW_BY_ROW or not kind.__module__.startswith("transformers."):
            return f"{kind.__name__} in a batch"
    return (
        _in_model(model, config)
        or _in_padding(model, input_ids, config, model_kwargs)
        or _in_cache(input_ids, config, model_kwargs)
    )


def _in_model(model: Any, config: Any) -> str | None:
    for name in _REPLACED:
        *wrappers, home = homes_of(getattr(model, name))
        if home.startswith("peft."):
            return "a peft soft prompt"
        foreign = any(not wrapper.startswith("transformers.") for wrapper in wrappers)
        if foreign or home not in (GenerationMixin.__module__, *_ALIKE):
            return f"its own {name}"
    longest = fixed_rope_length(model.config.get_text_config(decoder=True))
    if longest is not None and config.max_length > longest:
        return f"RoPE that changes past {longest} tokens"
    return hazard_in(model)


def _in_padding(
    model: Any, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]
) -> str | None:
    mask = mask_of(input_ids, model_kwargs)
    length = getattr(config, "_mask_length", None) or mask.shape[1]
    if mask.shape != input_ids.shape or length != mask.shape[1]:
        return "input_ids that leave out the cached text"
    if not (mask.numel() and mask[:, -1].all()):
        return "an empty row, or padding on the right"
    positions = model_kwargs.get("position_ids")
    if positions is None:
        return None if mask.all() else "padding, and no position_ids"
    if positions.shape[1:] != mask.shape[1:] or (positions != mask.cumsum(1) - 1)[mask].any():
        return "position_ids of its own"
    # A window counts padding too, where the plug-in leaves it out.
    text = model.config.get_text_config(decoder=True)
    kinds = {*get_layer_types_and_kwargs(text)[0]}
    if "chunked_attention" in kinds and not mask.all():
        return "padding, and attention in chunks"
    windowed = kinds != {"full_attention"}
    gaps = (mask[:, :-1] & ~mask[:, 1:]).any()
    return "padding inside a row" if gaps and (windowed or hasattr(text, "window_size")) else None


def _in_cache(input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]) -> str | None:
    if (cache := model_kwargs.get("cache")) is None:
        return None
    held = int(cache.get_seq_length())
    plain_layers = {*map(type, cache.layers)} <= {DynamicLayer, DynamicSlidingWindowLayer}
    readable = type(cache) is DynamicCache and plain_layers and not cache.offloading
    if not (readable or (type(cache) is StaticCache and not held)):
        return f"a {type(cache).__name__}"
    if held and (held >= input_ids.shape[1] or len(cache.layers[0].keys) != len(input_ids)):
        return "a cache that does not fit input_ids"
    if held and (config.output_hidden_states or not config.use_cache):
        return "a filled cache, with output_hidden_states or without use_cache"
    return None


def generate_plainly(model: Any, input_ids: torch.Tensor, **arguments: Any) -> Any:
    """Runs the decoding method that `generate` would have run without the plug-in."""
    mode = arguments["generation_config"].get_generation_mode()
    method = "_sample" if mode.value in _MODES else GENERATION_MODES_MAPPING[mode]
    if "/" in method:
        raise ForerunError(
            f"transformers does {mode.value.replace('_', ' ')} with the code at {method}: "
            "leave out Forerun's custom_generate"
        )
    return getattr(type(model), method)(model, input_ids, **arguments)
