"""What the plug-in cannot do, refused by name."""

from typing import Any

import torch

from forerun.errors import ForerunError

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

# These look at no other row, so they can be given one row at a time.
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


def check_call(
    model: Any, input_ids: torch.Tensor, processors: Any, config: Any, model_kwargs: dict[str, Any]
) -> torch.Tensor:
    """Returns which of the input ids are not padding."""
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise _cannot(f"do {mode.replace('_', ' ')}")
    if model.config.is_encoder_decoder:
        raise _cannot("run an encoder-decoder model")
    for name, value in model_kwargs.items():
        if value is not None and name not in _UNDERSTOOD:
            raise _cannot(f"take {name}")
    for kind in map(type, processors if len(input_ids) > 1 else ()):
        if kind.__name__ not in _ROW_BY_ROW or not kind.__module__.startswith("transformers."):
            raise _cannot(f"use {kind.__name__} in a batch, since it may depend on the other rows")

    given = model_kwargs.get("attention_mask")
    mask = torch.ones_like(input_ids, dtype=torch.bool) if given is None else given.bool()
    if mask.shape != input_ids.shape or getattr(config, "_mask_length", mask.shape[1]) not in (
        None,
        mask.shape[1],
    ):
        raise _cannot("go on from a cache alone: pass the whole text as input_ids")
    if not (mask.numel() and mask[:, -1].all()):
        raise _cannot('take an empty row, or padding on the right: use padding_side="left"')
    positions = model_kwargs.get("position_ids")
    if positions is not None and (positions != mask.cumsum(1) - 1)[mask].any():
        raise _cannot("take position_ids of the caller's own")
    return mask


def _cannot(what: str) -> ForerunError:
    return ForerunError(f"forerun.hf cannot {what}")
