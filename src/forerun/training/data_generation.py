"""Has the target write replies, many at once, and records its hidden states as it goes."""

import queue
import random
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from forerun.api.llm import service_of
from forerun.api.loading import Loaded
from forerun.backends.model import FINAL, Floats
from forerun.backends.prefix_cache import common_length
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter
from forerun.engine.events import Event
from forerun.engine.request import RequestState

MAX_PROMPT_TOKENS = 512
_WRITTEN_PROMPT_TOKENS = 80
_REPLY_TOKENS = 160
_CACHE_BYTES = 2 << 30

# The target writes its own prompts by going on from these, inside a user's turn.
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
    states: Floats  # a row per token but the last: the taps side by side, FINAL last


def recorded_layers(hidden_state_layers: tuple[int, ...]) -> tuple[int, ...]:
    return (
        hidden_state_layers if hidden_state_layers[-1] == FINAL else (*hidden_state_layers, FINAL)
    )


class _Recorder(Drafter):
    max_depth = 0

    def __init__(self, hidden_state_layers: tuple[int, ...]) -> None:
        self.reads = recorded_layers(hidden_state_layers)
        self.states: dict[Context, list[Floats]] = {}
        self.first: Example | None = None  # its start is the chat template's, which all share

    def propose(self, drafts: list[Draft]) -> None:
        pass

    def reusable(self, context: Context) -> int:
        self.states.pop(context, None)  # after an eviction they come again
        return common_length(self.first.tokens[:-1], context.tokens) if self.first else 0

    def read(self, context: Context, start: int, states: Mapping[int, Floats]) -> None:
        reused = [self.first.states[:start]] if self.first else []
        self.states.setdefault(context, reused).append(np.hstack([states[t] for t in self.reads]))


class Replies:
    def __init__(self, target: Loaded, hidden_state_layers: tuple[int, ...], seed: int) -> None:
        self._recorder = _Recorder(hidden_state_layers)
        self._llm = target.with_draft(self._recorder)
        self._service = service_of(self._llm)
        self._random = random.Random(seed)
        self._vocab_size = target.model.vocab_size
        per_reply = target.model.bytes_per_token * (MAX_PROMPT_TOKENS // 2 + _REPLY_TOKENS)
        self._most_at_once = max(4, min(60, _CACHE_BYTES // per_reply))
        self._finished: queue.SimpleQueue[tuple[int, Event | Exception]] = queue.SimpleQueue()
        # Each with its opening, if it writes a prompt.
        self._running: dict[int, tuple[RequestState, str | None]] = {}

    def write(self, prompts: Iterator[list[int]] | None) -> Generator[Example | None, None, None]:
        """Endless. It also yields None now and then, so that the caller can watch the clock."""
        at_once = min(8, self._most_at_once)  # it grows, so that a slow target finishes some early
        try:
            while True:
                while len(self._running) < at_once:
                    self._reply_to(next(prompts)) if prompts else self._invent()
                try:
                    key, event = self._finished.get(timeout=0.2)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(event, Exception):
                    raise event
                at_once = min(at_once + 4, self._most_at_once)
                yield self._follow_up(*self._running.pop(key))
        finally:
            self._stop()

    def cut_short(self) -> list[Example]:
        """Ends the writing with what the running replies have. In a short run that is most."""
        self._stop()
        examples = [
            Example(req.context.tokens, req.context.prompt_length, np.vstack(states))
            for req, opening in self._running.values()
            if opening is None and (states := self._recorder.states.pop(req.context, None))
        ]
        return [e for e in examples if e.prompt_length < len(e.states) == len(e.tokens) - 1]

    def _stop(self) -> None:
        for req, _ in self._running.values():
            self._service.worker.cancel(req)
        self._service.worker.wait()

    def _invent(self) -> None:
        llm, opening = self._llm, self._random.choice(_OPENINGS)
        if not llm.has_tokenizer:
            self._reply_to(self._random.choices(range(self._vocab_size), k=4))
        elif not llm.has_chat_template:
            self._reply_to(llm.encode(opening))
        else:
            before = llm.decode(llm.encode("MARK")).rpartition("MARK")[0]
            ids = self._service.encoder.encode_text(before + opening, "the prompt")
            self._start(ids, opening, temperature=1.0, max_tokens=_WRITTEN_PROMPT_TOKENS)

    def _reply_to(self, ids: list[int]) -> None:
        self._start(ids, None, temperature=0.7, max_tokens=_REPLY_TOKENS)

    def _start(self, ids: list[int], opening: str | None, **options: float) -> None:
        key = self._random.getrandbits(62)
        options |= {"seed": key, "max_draft_tokens": int(opening is None)}  # 0 records nothing
        req = self._service.request_state(
            self._service.request(ids, options), partial(self._listen, key)
        )
        self._running[key] = req, opening
        self._service.worker.submit(req)

    def _listen(self, key: int, event: Event | Exception) -> None:
        if isinstance(event, Exception) or event.reply:
            self._finished.put((key, event))

    def _follow_up(self, req: RequestState, opening: str | None) -> Example | None:
        context, recorder = req.context, self._recorder
        if opening is not None:
            self._reply_to(self._llm.encode(opening + req.reply(self._service.engine.target).text))
            return None
        example = Example(
            context.tokens, context.prompt_length, np.vstack(recorder.states.pop(context))
        )
        recorder.first = recorder.first or example
        return example
