"""A running engine: how the library, the server and batches make requests and run them."""

import asyncio
import queue
from collections.abc import (
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from forerun.api.ordered import OrderedRunner, Result
from forerun.backends.callables import Caller
from forerun.common.errors import ForerunError, log, require_extra
from forerun.engine.events import Event
from forerun.engine.loop import Engine
from forerun.engine.request import Listener, Request, RequestState
from forerun.engine.worker import Worker
from forerun.sampling.accept import CAVEATS
from forerun.sampling.generation_config import Bans, GenerationConfig
from forerun.sampling.grammar import Grammars, Syntax
from forerun.sampling.json_rules import answer_rules
from forerun.sampling.options import resolve
from forerun.sampling.response_format import format_of
from forerun.tokenizer.prompts import Prompt, PromptEncoder
from forerun.tokenizer.tokenizer import Tokenizer

_LONGEST_BURST = 64


@dataclass(frozen=True)
class AsyncRun:
    requests: list[RequestState]
    queue: asyncio.Queue[tuple[int, Event | Exception]]

    async def bursts(self) -> AsyncIterator[list[tuple[int, Event]]]:
        """The events that have arrived, each with its request's index."""
        running = len(self.requests)
        while running:
            await asyncio.sleep(0)  # a reader who has fallen behind must not hold up the loop
            arrived = [await self.queue.get()]
            arrived += [
                self.queue.get_nowait() for _ in range(min(self.queue.qsize(), _LONGEST_BURST))
            ]
            events = [(index, event) for index, event in arrived if isinstance(event, Event)]
            running -= sum(event.reply is not None for _, event in events)
            yield events
            for _, event in arrived:
                if isinstance(event, Exception):
                    raise event


class Service:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        generation_config: GenerationConfig,
        caller: Caller | None = None,
    ) -> None:
        model = engine.target.model
        self.engine, self.worker, self.tokenizer = engine, Worker(engine), tokenizer
        self.encoder = PromptEncoder(tokenizer, model.vocab_size, model.context_length)
        self.generation_config = generation_config
        self._caller = caller or Caller()
        own = [] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id]
        self._end_tokens = generation_config.end_tokens.union(own)
        self._grammars = tokenizer and Grammars(tokenizer, model.vocab_size, self._end_tokens)
        self._caveats = dict(CAVEATS)

    def request(
        self,
        prompt: Prompt,
        given: Mapping[str, Any],
        raw: bool = False,
        syntax: Syntax | None = None,
        instructions: Sequence[str] = (),
    ) -> Request:
        """Checks everything that can be checked before the loop. `syntax` takes the place of the
        grammar of `response_format`, and `instructions` are for a chat's system message."""
        encoder, config = self.encoder, self.generation_config
        options = resolve(given, config.defaults, encoder.vocab_size)
        self.engine.target.check(options)
        answer = format_of(options.response_format)
        instructions = [*instructions, *(answer.instructions if answer else ())]
        encoded = encoder.encode(prompt, raw, options.chat_template_kwargs, instructions)
        if options.stop and self.tokenizer is None:
            raise ForerunError("this model has no tokenizer, so use stop_token_ids for stop")
        if syntax is None and answer:
            require_extra("response_format", "server", "llguidance")
            syntax = Syntax(answer_rules("answer", answer), "response_format")
        if caveat := self._caveats.pop(options.accept, None):
            log.warning(f"accept rule {options.accept}: {caveat}")
        expected, grammar = options.prediction, None
        if syntax:
            if not self._grammars:
                raise ForerunError(f"this model has no tokenizer to follow {syntax.option} with")
            grammar = self._grammars.compile(syntax, encoder.thoughts_after(encoded.ids))
        length = len(encoded.ids)
        limit = options.max_tokens if given.get("max_tokens") else config.limit_after(length)
        ban = partial(config.bans.apply, sorted(self._end_tokens), length, limit)
        return Request(
            prompt=encoded.ids,
            options=replace(options, stop=options.stop + encoded.stops, max_tokens=limit),
            end_tokens=self._end_tokens.union(options.stop_token_ids),
            tokenizer=self.tokenizer,
            continues_prompt=encoded.continues,
            prediction=encoder.encode_text(expected, "the prediction") if expected else [],
            grammar=grammar,
            processors=() if config.bans == Bans() else (ban,),
        )

    def request_state(self, request: Request, listener: Listener) -> RequestState:
        return RequestState(request, listener, self.encoder.context_length)

    def run(self, requests: list[Request]) -> Generator[tuple[int, Event], None, None]:
        """Each event comes with its request's index. Closing it stops the work."""
        self._caller.check_blocking()
        events: queue.SimpleQueue[tuple[int, Event | Exception]] = queue.SimpleQueue()

        def listen(index: int, event: Event | Exception) -> None:
            events.put((index, event))

        with self._running(requests, listen) as reqs:
            running = len(reqs)
            while running:
                index, event = events.get()
                if isinstance(event, Exception):
                    raise event
                running -= event.reply is not None
                yield index, event

    @contextmanager
    def run_async(self, requests: list[Request]) -> Iterator[AsyncRun]:
        events: asyncio.Queue[tuple[int, Event | Exception]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen(index: int, event: Event | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, (index, event))

        with self._caller.on_this_loop(), self._running(requests, listen) as reqs:
            yield AsyncRun(reqs, events)

    def run_in_order(
        self, requests: Iterable[Request | ForerunError], concurrency: int
    ) -> Generator[Result, None, None]:
        """Reads the requests as they are needed. A request's own failure is its result."""
        self._caller.check_blocking()
        return OrderedRunner(self.worker, self.request_state, concurrency).run(requests)

    @contextmanager
    def _running(
        self, requests: list[Request], listen: Callable[[int, Event | Exception], None]
    ) -> Iterator[list[RequestState]]:
        reqs = [
            self.request_state(request, partial(listen, i)) for i, request in enumerate(requests)
        ]
        try:
            self.worker.submit(*reqs)
            yield reqs
        finally:
            for req in reqs:
                self.worker.cancel(req)
