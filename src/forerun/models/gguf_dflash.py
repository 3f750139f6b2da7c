"""Reads the keys that a DFlash drafter's GGUF file has beyond those of its Qwen3 layers."""

from typing import Any

from forerun.formats.config import Config
from forerun.formats.gguf import Gguf
from forerun.models.rope import FULL, SLIDING

DFLASH_TENSORS = {"fc": "model.fc", "enc.output_norm": "model.hidden_norm"}

_OPTIONS = {
    "block_size": "block_size",
    "attention.causal": "is_causal",
    "attention.value_scale": "attention_value_scale",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_activation": "hidden_act",
    "sample_from_anchor": "sample_from_anchor",
}
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_SECTIONS = "rope.dimension_sections"  # for text they all have one position


def split_dflash_keys(gguf: Gguf, keys: Config) -> tuple[Config, dict[str, Any]]:
    """Returns the keys that a Qwen3 model could have, and the options that the others stand for."""
    values = {option: keys.get(key) for key, option in _OPTIONS.items() if key in keys.values}
    # The file lists the layers that the states enter.
    entered = keys.get("target_layers")
    entered = entered if isinstance(entered, list) else [entered]
    if not (entered and all(type(index) is int and index > 0 for index in entered)):
        keys.invalid("target_layers", "a list of layers after the first")
    values["dflash_config"] = {
        "target_layer_ids": [index - 1 for index in entered],
        "mask_token_id": gguf.metadata.get("tokenizer.ggml.mask_token_id"),
    }
    tokens = gguf.metadata.get("tokenizer.ggml.tokens")
    values["vocab_size"] = len(tokens) if isinstance(tokens, list) else None
    if keys.get(_WINDOW):
        if not isinstance(pattern := keys.get(_PATTERN), list):
            keys.invalid(_PATTERN, "a list with an entry per layer")
        values |= {"use_sliding_window": True, "sliding_window": keys.size(_WINDOW)}
        values["layer_types"] = [SLIDING if slides else FULL for slides in pattern]
    taken = (*_OPTIONS, _WINDOW, _PATTERN, _SECTIONS)
    return Config(keys.owner, {k: v for k, v in keys.values.items() if k not in taken}), values
