"""Generates training data: the target's replies, with their hidden states."""

import random
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forerun.api.llm import service_of
from forerun.api.loading import Loaded
from forerun.backends.model import FINAL, Floats
from forerun.common.prefixes import common_length
from forerun.engine.events import Event, Reply
from forerun.training.prompts import Opening

MAX_PROMPT_TOKENS = 512
_REPLY_TOKENS = 160
_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    prompt_length: int
    states: Floats  # a row per token but the last: the layers' states side by side, FINAL last


class Replies:
    """Runs many requests at once on the target, and records their hidden states."""

    def __init__(self, target: Loaded, layers: tuple[int, ...], seed: int) -> None:
        self._layers = layers if layers[-1] == FINAL else (*layers, FINAL)
        target.model.check_hidden_state_layers(self._layers, "training")
        self._llm = target.with_draft("none")
        self._service = service_of(self._llm)
        self._handle = self._service.submit(stream=False)
        self._random = random.Random(seed)
        per_reply = target.model.bytes_per_token * (MAX_PROMPT_TOKENS // 2 + _REPLY_TOKENS)
        self._most_at_once = max(4, min(64, _CACHE_BYTES // per_reply))
        self._openings: dict[int, Opening] = {}  # by the seeds of the requests that write a prompt
        self._recordings: dict[int, tuple[list[int], list[Floats]]] = {}  # prompt and state rows
        self._first: Example | None = None  # its start is the chat template's, which all share

    def write(self, prompts: Iterator[list[int]] | None) -> Generator[Example | None, None, None]:
        """Yields examples for ever, and None now and then so that the caller can check the time."""
        at_once = min(8, self._most_at_once)  # it grows, so that a slow target finishes some early
        try:
            while True:
                while len(self._handle.unfinished) < at_once:
                    self._reply_to(next(prompts)) if prompts else self._invent()
                match self._handle.get(timeout=0.2):
                    case _, Exception() as error:
                        raise error
                    case seed, Event(reply=Reply() as reply):
                        at_once = min(at_once + 4, self._most_at_once)
                        yield self._finish(seed, reply)
                    case _:
                        yield None
        finally:
            self._stop()

    def cut_short(self) -> list[Example]:
        """Stops, and returns the unfinished replies. In a short run they are most of the data."""
        self._stop()
        return [
            Example(tokens, len(prompt), np.vstack(rows))
            for seed, (prompt, rows) in self._recordings.items()
            if len(prompt) < len(rows) and seed not in self._openings
            if len(rows) == len(tokens := self._handle.unfinished[seed][0].context.tokens) - 1
        ]

    def _stop(self) -> None:
        self._handle.cancel()
        self._service.worker.wait()

    def _invent(self) -> None:
        llm, opening = self._llm, Opening.draw(self._random)
        if not llm.has_tokenizer:
            self._reply_to(self._random.choices(range(self._service.encoder.vocab_size), k=4))
        elif not llm.has_chat_template:
            self._reply_to(llm.encode(opening.start))
        else:
            before = llm.decode(llm.encode("MARK")).rpartition("MARK")[0]
            ids = self._service.encoder.encode_text(before + opening.start, "the prompt")
            room = (self._service.encoder.context_length - len(ids)) // 2
            options: dict[str, Any] = {
                "temperature": 1.0,
                "top_p": 1.0,
                "max_tokens": min(opening.max_tokens, room),
            }
            if opening.task:  # whose text must not end early
                ends = self._service.request(ids, {}).end_tokens
                size = self._service.encoder.vocab_size
                options["logit_bias"] = {token: -100 for token in ends if token < size}
            self._openings[self._record(ids, options, self._first)] = opening

    def _reply_to(self, ids: list[int], known: Example | None = None) -> None:
        self._record(ids, {"temperature": 0.7, "max_tokens": _REPLY_TOKENS}, known or self._first)

    def _record(self, ids: list[int], options: dict[str, Any], known: Example | None) -> int:
        """Starts a request whose hidden states are recorded, and returns its seed."""
        # Cached tokens give no hidden states, so only those whose states are known may be reused.
        rows = list(known.states[: common_length(known.tokens[:-1], ids)]) if known else []

        def watch(start: int, states: Mapping[int, Floats]) -> None:
            rows[start:] = np.hstack([states[layer] for layer in self._layers])

        self._recordings[seed := self._random.getrandbits(62)] = ids, rows
        request = self._service.request(ids, {**options, "seed": seed})
        request = replace(request, hidden_state_layers=self._layers, watch=watch)
        self._handle.add(seed, replace(request, max_cached_tokens=len(rows)))
        return seed

    def _finish(self, seed: int, reply: Reply) -> Example | None:
        prompt, rows = self._recordings.pop(seed)
        example = Example(prompt + reply.token_ids, len(prompt), np.vstack(rows))
        self._first = self._first or example
        if opening := self._openings.pop(seed, None):
            self._reply_to(self._llm.encode(opening.prompt(reply.text)), example)
            return None
        return example
