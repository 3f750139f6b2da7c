"""A loaded model: the library's front door to the loop."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any

from forerun.backends.model import FINAL
from forerun.callables import Caller
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.engine.events import Event, Reply
from forerun.engine.job import Job, Listener, Request
from forerun.engine.loop import Engine
from forerun.engine.worker import Worker
from forerun.errors import ForerunError, log
from forerun.prompts import Prompt, PromptEncoder
from forerun.reasoning.branching import DEFAULT_TOKENS, MAX_OPENING, Branching, Method
from forerun.reasoning.scoring import Reasoning
from forerun.sampling.accept import CAVEATS
from forerun.sampling.options import model_defaults, resolve


class LLM:
    """Made by `forerun.load`. Safe to call from several threads or tasks, whose requests share
    passes."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        generation_config: Mapping[str, Any],
        description: str,
        caller: Caller | None = None,
    ) -> None:
        model = engine.target.model
        self.description = description
        self.context_length = model.context_length
        self.has_tokenizer = tokenizer is not None
        self.has_chat_template = bool(tokenizer and tokenizer.template)
        self._worker = Worker(engine)
        self._caller = caller or Caller()
        self._encoder = PromptEncoder(tokenizer, model.vocab_size, model.context_length)
        self._defaults = model_defaults(generation_config)
        ends = generation_config.get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer and tokenizer.eos_id]
        self._end_tokens = frozenset(token for token in ends if type(token) is int and token >= 0)
        self._caveats = dict(CAVEATS)

    def generate(
        self, prompt: Prompt, *, raw: bool = False, trace: bool = False, **options: Any
    ) -> Reply:
        """The whole reply. docs/reference.md lists the options."""
        *_, last = self.stream(prompt, raw=raw, trace=trace, drafts=False, **options)
        assert last.reply
        return last.reply

    def stream(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        trace: bool = False,
        drafts: bool = False,
        **options: Any,
    ) -> Generator[Event, None, None]:
        """An event per kept token; the last carries the reply. Closing it stops the work."""
        return self._events(self._request(prompt, raw, trace, drafts, options))

    async def agenerate(
        self, prompt: Prompt, *, raw: bool = False, trace: bool = False, **options: Any
    ) -> Reply:
        stream = self.astream(prompt, raw=raw, trace=trace, drafts=False, **options)
        async with aclosing(stream) as events:
            (reply,) = [event.reply async for event in events if event.reply]
        return reply

    def astream(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        trace: bool = False,
        drafts: bool = False,
        **options: Any,
    ) -> AsyncGenerator[Event, None]:
        """Cancelling the task that reads it stops the work."""
        return self._async_events(self._request(prompt, raw, trace, drafts, options))

    def reason(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        max_tokens: int = DEFAULT_TOKENS,
        stop: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: Callable[[int, Event], None] = lambda branch, event: None,
        **method: Any,
    ) -> Reasoning:
        """Chain-of-thought decoding. docs/reasoning.md lists the options."""
        if unknown := method.keys() - {option.name for option in fields(Method)}:
            raise ForerunError(f"reason has no option {min(unknown)!r:.60}")
        given = {
            "max_tokens": max_tokens,
            "stop": stop,
            "chat_template_kwargs": chat_template_kwargs,
        }
        greedy = {"temperature": 0, "repetition_penalty": 1, "seed": 0}
        request = self._request(prompt, raw, False, False, given | greedy)
        if method.get("select") == "entropy":
            self._worker.engine.target.model.check_taps((FINAL,), "select entropy")
        if len(request.prompt) + MAX_OPENING + 1 >= self.context_length:
            raise ForerunError(
                "the prompt leaves no room to reason in the model's context: shorten it"
            )
        return Branching(self._run, request, Method(**method), progress).reason()

    def encode(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that the model would read."""
        return self._encoder.encode(prompt, raw, chat_template_kwargs or {}).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens included."""
        return self._encoder.decode(token_ids)

    def _request(
        self, prompt: Prompt, raw: bool, trace: bool, drafts: bool, given: Mapping[str, Any]
    ) -> Request:
        encoder = self._encoder
        options = resolve(given, self._defaults, encoder.vocab_size)
        self._worker.engine.target.check(options)
        encoded = encoder.encode(prompt, raw, options.chat_template_kwargs)
        if options.stop and encoder.tokenizer is None:
            raise ForerunError("this model has no tokenizer, so use stop_token_ids for stop")
        if caveat := self._caveats.pop(options.accept, None):
            log.warning(f"accept rule {options.accept}: {caveat}")
        prediction = options.prediction and encoder.encode_text(
            options.prediction, "the prediction"
        )
        return Request(
            prompt=encoded.ids,
            options=replace(options, stop=options.stop + encoded.stops),
            end_tokens=self._end_tokens.union(options.stop_token_ids),
            tokenizer=encoder.tokenizer,
            continues_prompt=encoded.continues,
            prediction=prediction or [],
            show_drafts=drafts,
            trace=trace,
        )

    def _submit(self, request: Request, listener: Listener) -> Job:
        job = Job(request, listener, self.context_length)
        self._worker.submit(job)
        return job

    def _events(self, request: Request) -> Generator[Event, None, None]:
        with closing(self._run([request])) as events:
            yield from (event for _, event in events)

    def _run(self, requests: list[Request]) -> Generator[tuple[int, Event], None, None]:
        """Each event comes with its request's index."""
        self._caller.check_blocking()
        events: queue.SimpleQueue[tuple[int, Event | Exception]] = queue.SimpleQueue()

        def listen(index: int, event: Event | Exception) -> None:
            events.put((index, event))

        jobs = [Job(r, partial(listen, i), self.context_length) for i, r in enumerate(requests)]
        running = len(jobs)
        try:
            self._worker.submit(*jobs)
            while running:
                index, event = events.get()
                if isinstance(event, Exception):
                    raise event
                running -= event.reply is not None
                yield index, event
        finally:
            for job in jobs:
                self._worker.cancel(job)

    async def _async_events(self, request: Request) -> AsyncGenerator[Event, None]:
        events: asyncio.Queue[Event | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen(event: Event | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        with self._caller.on_this_loop():
            job = self._submit(request, listen)
            try:
                while not isinstance(event := await events.get(), Exception):
                    yield event
                    if event.reply:
                        return
                raise event
            finally:
                self._worker.cancel(job)
