"""Defines and validates a request's options."""

import difflib
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from forerun.common.errors import ForerunError
from forerun.common.validation import invalid, real_number, whole_number
from forerun.sampling.response_format import format_of

ACCEPT_RULES = ("exact", "rejection", "typical", "threshold")
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 100
MAX_DRAFT_TOKENS = 64

# Lowest value, highest value, and whether the lowest itself is allowed.
_REAL_RANGES = {
    "temperature": (0, 100, True),
    "top_p": (0, 1, False),
    "min_p": (0, 1, True),
    "repetition_penalty": (0, 100, False),
    "presence_penalty": (-100, 100, True),
    "frequency_penalty": (-100, 100, True),
    "accept_threshold": (0, 1, True),
}
_WHOLE_RANGES = {
    "max_tokens": (1, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "top_k": (0, 2**31 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "max_draft_tokens": (0, 2**31 - 1),
}


@dataclass(frozen=True)
class Options:
    """A request's options. These defaults are neutral, and `resolve` fills in the model's."""

    max_tokens: int = 2**31 - 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    accept: str = "exact"
    accept_threshold: float = 0.5
    max_draft_tokens: int = MAX_DRAFT_TOKENS
    prediction: str = ""
    response_format: Mapping[str, Any] = field(default_factory=lambda: {"type": "text"})
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    think: bool | None = None
    cache_salt: str = ""
    min_tokens: int = 0
    ignore_eos: bool = False
    suffix: str = ""
    prompt_logprobs: int | None = None


def resolve(given: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int) -> Options:
    """Validates the caller's options and fills in the defaults. None stands for the default."""
    names = [option.name for option in fields(Options)]
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(str(name), names, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(names)}"
            raise ForerunError(f"there is no option {name!r:.60}: {hint}")
    values = {"seed": secrets.randbelow(2**31), **defaults}
    values |= {name: value for name, value in given.items() if value is not None}
    # A request that scores its prompt is the only one that may ask for no tokens.
    only_scores = (
        values.get("max_tokens") == 0 and values.get("prompt_logprobs", False) is not False
    )
    values |= {"max_tokens": 1} if only_scores else {}
    options = Options(**{name: checked(name, value, vocab_size) for name, value in values.items()})
    return replace(options, max_tokens=0) if only_scores else options


def prompt_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a request's options that change its prompt, for `LLM.encode`."""
    return {
        key: given.get(key)
        for key in ("chat_template_kwargs", "response_format", "think", "suffix")
    }


def checked(name: str, value: Any, vocab_size: int) -> Any:
    if name in ("logprobs", "prompt_logprobs") and isinstance(value, bool):
        return 0 if value else None
    if name in _REAL_RANGES:
        return real_number(name, value, *_REAL_RANGES[name])
    if name in _WHOLE_RANGES:
        return whole_number(name, value, *_WHOLE_RANGES[name])
    match name, value:
        case "stop", str() | list() | tuple():
            return _stops([value] if isinstance(value, str) else list(value))
        case "stop_token_ids", list() | tuple() | set():
            return tuple(whole_number("each of " + name, i, 0, vocab_size - 1) for i in value)
        case "logit_bias", Mapping():
            return dict(_bias(token, bias, vocab_size) for token, bias in value.items())
        case "accept", str() if value in ACCEPT_RULES:
            return value
        case ("prediction" | "cache_salt" | "suffix", str()) | ("chat_template_kwargs", Mapping()):
            return value
        case "think" | "ignore_eos", bool():
            return value
        case "response_format", Mapping():
            format_of(value)
            return value
    expected = {
        "stop": "a string or a list of strings",
        "stop_token_ids": "a list of token ids",
        "logit_bias": "a mapping from token ids to numbers",
        "accept": f"one of {', '.join(ACCEPT_RULES)}",
        "prediction": "a string",
        "cache_salt": "a string",
        "response_format": 'a mapping such as {"type": "json_object"}',
        "chat_template_kwargs": "a mapping",
        "think": "true or false",
        "ignore_eos": "true or false",
        "suffix": "a string",
    }
    raise invalid(name, expected[name], value)


def _stops(stops: list[Any]) -> tuple[str, ...]:
    if len(stops) > MAX_STOPS:
        raise ForerunError(f"stop has {len(stops)} strings; the limit is {MAX_STOPS}", "stop")
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
            raise invalid("each stop", f"a string of 1 to {MAX_STOP_LENGTH} characters", stop)
    return tuple(stops)


def _bias(token: Any, bias: Any, vocab_size: int) -> tuple[int, float]:
    if isinstance(token, str) and token.isdecimal() and len(token) < 12:  # JSON's keys
        token = int(token)
    token = whole_number("each key of logit_bias", token, 0, vocab_size - 1)
    return token, bias if bias == -math.inf else real_number("each logit_bias", bias, -1e9, 1e9)
