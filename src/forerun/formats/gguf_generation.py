"""Turns a GGUF file's sampling keys, and Ollama's parameters, into a generation config."""

from typing import Any

import numpy as np

from forerun.formats.config import Config
from forerun.formats.gguf import Gguf
from forerun.formats.ollama_layers import OllamaLayers

_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_FROM_GGUF = {**_SAMPLING, "repetition_penalty": "penalty_repeat"}
_FROM_OLLAMA = {
    **{key: key for key in _SAMPLING},
    "repetition_penalty": "repeat_penalty",
    "stop_strings": "stop",
}
_OLLAMA_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_OLLAMA_PENALTIES = ("presence_penalty", "frequency_penalty")  # generation_config.json has none


def read_generation_config(gguf: Gguf, ollama: OllamaLayers | None, ends: list[int]) -> Config:
    """Returns the generation_config.json that the model stands for."""
    params = {k: v for k, v in ollama.params.items() if v is not None} if ollama else {}
    values: dict[str, Any] = dict(_OLLAMA_SAMPLING) if ollama else {}
    for ours, key in _FROM_GGUF.items():
        if (value := gguf.metadata.get(f"general.sampling.{key}")) is not None:
            values[ours] = _plain(value)
    values |= {ours: params[key] for ours, key in _FROM_OLLAMA.items() if key in params}
    if values.keys() & _SAMPLING:
        values["do_sample"] = True
    if type(most := params.get("num_predict")) is int and most > 0:  # -1 and -2 mean no limit
        values["max_new_tokens"] = most
    if (suppressed := gguf.metadata.get("tokenizer.ggml.suppress_tokens")) is not None:
        values["suppress_tokens"] = _plain(suppressed)
    penalties = {key: params[key] for key in _OLLAMA_PENALTIES if key in params}
    return Config(gguf.name, {**values, "eos_token_id": ends}, penalties)


def _plain(value: Any) -> Any:
    """Returns the value as JSON had it: an f32 of 0.699999988 was 0.7."""
    if isinstance(value, np.ndarray):
        return value[: 1 << 20].tolist()
    return float(f"{value:.7g}") if isinstance(value, float) else value
