"""Reads generation_config.json. Each key that changes the text is honoured or refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from forerun.common.errors import ForerunError
from forerun.common.validation import MAX_VOCABULARY, whole_number
from forerun.formats.config import Config
from forerun.sampling.options import checked
from forerun.sampling.processors import Floats

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_OUR_SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}  # for a file that says nothing
_TRANSFORMERS_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}

# Keys that are not implemented, each with the value at which it does nothing.
_REFUSED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "watermarking_config")),
}
_REFUSED_IF_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_REFUSED_IF_GREEDY = {"penalty_alpha": 0}
_MOST = 2**31 - 1


@dataclass(frozen=True)
class Bans:
    """The keys that forbid or force tokens. They act like transformers' processors for them."""

    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    bad_words_ids: list[list[int]] = field(default_factory=list)
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: list[int] = field(default_factory=list)
    forced_eos_token_id: list[int] = field(default_factory=list)

    def apply(
        self, ends: list[int], prompt_length: int, limit: int, tokens: list[int], logits: Floats
    ) -> Floats:
        """Masks the logits. With its first three arguments bound, it is a stateless processor."""
        written, banned = len(tokens) - prompt_length, list(self.suppress_tokens)
        first_free = 1 if prompt_length == 1 and self.forced_bos_token_id else 0
        if written == first_free:
            banned += self.begin_suppress_tokens
        if len(tokens) < self.min_length or written < self.min_new_tokens:
            banned += ends
        for *before, last in self.bad_words_ids:
            if tokens[len(tokens) - len(before) :] == before and (before or last not in ends):
                banned.append(last)
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens):
            grams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
            banned += grams[(grams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1].tolist()
        logits[[token for token in banned if token < len(logits)]] = -np.inf

        forced = self.forced_eos_token_id if written == limit - 1 else []
        forced = forced or (self.forced_bos_token_id if len(tokens) == 1 else [])
        # What a jury or a grammar forbids stays forbidden.
        if forced := [t for t in forced if t < len(logits) and logits[t] > -np.inf]:
            logits = np.full_like(logits, -np.inf)
            logits[forced] = 0
        return logits


@dataclass(frozen=True)
class GenerationConfig:
    owner: str = ""  # the file that it was read from
    defaults: Mapping[str, Any] = field(default_factory=lambda: _OUR_SAMPLING)  # request options
    end_tokens: frozenset[int] = frozenset()
    max_new_tokens: int | None = None
    max_length: int | None = None  # of the prompt and the reply together
    bans: Bans = field(default_factory=Bans)

    @classmethod
    def read(cls, config: Config) -> "GenerationConfig":
        try:
            ends = config.get("eos_token_id")
            ends = ends if isinstance(ends, list) else [ends]
            new, length = (
                None if config.get(key) is None else whole_number(key, config.get(key), 1, 2**127)
                for key in ("max_new_tokens", "max_length")
            )
            _refuse_the_unimplemented(config)
            end_tokens = frozenset(token for token in ends if type(token) is int and token >= 0)
            return cls(config.owner, _defaults(config), end_tokens, new, length, _bans(config))
        except ForerunError as error:
            raise ForerunError(f"in {config.owner}, {error}") from None

    def limit_after(self, prompt_length: int) -> int:
        """Returns the default `max_tokens` for a prompt of this length."""
        limit = self.max_new_tokens or (self.max_length or _MOST) - prompt_length
        if limit < 1:
            raise ForerunError(
                f"the prompt has {prompt_length} tokens, and max_length in the model's "
                f"{Path(self.owner).name} is {self.max_length}: give max_tokens",
                "max_tokens",
            )
        return min(limit, _MOST)


def _refuse_the_unimplemented(config: Config) -> None:
    by_mode = _REFUSED_IF_SAMPLING if config.get("do_sample") is True else _REFUSED_IF_GREEDY
    for key, idle in (_REFUSED | by_mode).items():
        if config.get(key, idle) not in (idle, [], {}):
            raise ForerunError(
                f"{key} is {config.get(key)!r:.40}, which Forerun does not implement: remove it "
                "there, or in a copy from `hf download --local-dir`"
            )


def _defaults(config: Config) -> dict[str, Any]:
    given = {key: config.get(key) for key in (*_SAMPLING, "repetition_penalty")}
    given = {key: value for key, value in given.items() if value is not None} | {**config.implied}
    if type(given.get("top_k")) is int:
        given["top_k"] = max(given["top_k"], 0)  # other engines write -1 for off
    defaults = {key: checked(key, value, MAX_VOCABULARY) for key, value in given.items()}
    if config.get("do_sample") is None and not given.keys() & _SAMPLING:
        defaults = _OUR_SAMPLING | defaults
    else:
        greedy = {} if config.get("do_sample") is True else {"temperature": 0}
        defaults = _TRANSFORMERS_SAMPLING | defaults | greedy
    if stops := config.get("stop_strings"):
        defaults["stop"] = checked("stop", stops, MAX_VOCABULARY)
    return defaults


def _bans(config: Config) -> Bans:
    def ids(key: str, given: Any) -> list[int]:
        listed = given if isinstance(given, list) else [given]
        return [whole_number(f"each of {key}", token, 0, MAX_VOCABULARY) for token in listed]

    words = config.get("bad_words_ids", [])
    if not (isinstance(words, list) and all(word and isinstance(word, list) for word in words)):
        raise ForerunError("bad_words_ids must be a list of lists of token ids")
    values: dict[str, Any] = {}
    for key, default in vars(Bans()).items():
        if isinstance(default, int):
            values[key] = whole_number(key, config.get(key, 0), 0, _MOST)
        elif key != "bad_words_ids":
            values[key] = ids(key, config.get(key, []))
    if config.get("min_new_tokens") is not None:
        values["min_length"] = 0  # as in transformers, min_new_tokens overrides it
    return Bans(bad_words_ids=[ids("bad_words_ids", word) for word in words], **values)
