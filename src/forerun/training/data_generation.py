"""Generates training data: the target's replies, with their hidden states."""

import random
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from forerun.api.llm import service_of
from forerun.api.loading import Loaded
from forerun.backends.model import FINAL, Floats
from forerun.backends.prefix_cache import common_length
from forerun.engine.events import Event, Reply

MAX_PROMPT_TOKENS = 512
_WRITTEN_PROMPT_TOKENS = 80
_REPLY_TOKENS = 160
_CACHE_BYTES = 2 << 30

# The target writes its own prompts by continuing these, inside a user's turn.
_OPENINGS = (
    *("What", "What is", "What are", "Why", "Why do", "How", "How do I", "How many", "How does"),
    *("Who", "Who was", "When did", "Where", "Which", "Can you", "Could you help me", "Is it"),
    *("Write a", "Write a short story about", "Write an email to", "Write a blog post about"),
    *("Explain", "Describe", "Compare", "List", "Suggest", "Give me", "Tell me about", "Imagine"),
    *("I", "I am", "I have", "I need", "My", "Pretend that you are", "Create a", "Rewrite this:"),
    *("Write a Python function that", "Solve", "Calculate", "If", "A", "There are", "A shop sells"),
    *("Anna has", "A farmer", "The", "In", "Translate into English:", "Summarize this news:"),
    *("Summarize this text:", "Read this and answer the question. Text:", "Extract"),
)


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
        self._most_at_once = max(4, min(60, _CACHE_BYTES // per_reply))
        # By their seeds: the requests that write a prompt, and those that write a reply.
        self._openings: dict[int, str] = {}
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
            if len(prompt) < len(rows)
            if len(rows) == len(tokens := self._handle.unfinished[seed][0].context.tokens) - 1
        ]

    def _stop(self) -> None:
        self._handle.cancel()
        self._service.worker.wait()

    def _invent(self) -> None:
        llm, opening = self._llm, self._random.choice(_OPENINGS)
        if not llm.has_tokenizer:
            self._reply_to(self._random.choices(range(self._service.encoder.vocab_size), k=4))
        elif not llm.has_chat_template:
            self._reply_to(llm.encode(opening))
        else:
            before = llm.decode(llm.encode("MARK")).rpartition("MARK")[0]
            ids = self._service.encoder.encode_text(before + opening, "the prompt")
            self._openings[seed := self._random.getrandbits(62)] = opening
            options = {"seed": seed, "temperature": 1.0, "max_tokens": _WRITTEN_PROMPT_TOKENS}
            self._handle.add(seed, self._service.request(ids, options))

    def _reply_to(self, ids: list[int]) -> None:
        # Cached tokens give no hidden states, so only those whose states are known may be reused.
        first = self._first
        rows = list(first.states[: common_length(first.tokens[:-1], ids)]) if first else []

        def watch(start: int, states: Mapping[int, Floats]) -> None:
            rows[start:] = np.hstack([states[layer] for layer in self._layers])

        self._recordings[seed := self._random.getrandbits(62)] = ids, rows
        options = {"seed": seed, "temperature": 0.7, "max_tokens": _REPLY_TOKENS}
        request = replace(self._service.request(ids, options), hidden_state_layers=self._layers)
        self._handle.add(seed, replace(request, watch=watch, max_cached_tokens=len(rows)))

    def _finish(self, seed: int, reply: Reply) -> Example | None:
        if seed in self._openings:
            self._reply_to(self._llm.encode(self._openings.pop(seed) + reply.text))
            return None
        prompt, rows = self._recordings.pop(seed)
        example = Example(prompt + reply.token_ids, len(prompt), np.vstack(rows))
        self._first = self._first or example
        return example
