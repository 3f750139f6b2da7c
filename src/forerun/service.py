"""A running engine: how the library, the server and batches make requests and run them."""

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from forerun.callables import Caller
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.engine.conveyor import Conveyor, Result
from forerun.engine.events import Event
from forerun.engine.job import Job, Listener, Request
from forerun.engine.loop import Engine
from forerun.engine.worker import Worker
from forerun.errors import ForerunError, log
from forerun.prompts import Prompt, PromptEncoder
from forerun.sampling.accept import CAVEATS
from forerun.sampling.formats import schema_of
from forerun.sampling.grammar import Grammars, Syntax, json_rule
from forerun.sampling.options import model_defaults, resolve


@dataclass(frozen=True)
class AsyncRun:
    jobs: list[Job]
    queue: asyncio.Queue[tuple[int, Event | Exception]]

    async def bursts(self) -> AsyncIterator[list[tuple[int, Event]]]:
        """All the events that have arrived, each with its request's index."""
        running = len(self.jobs)
        while running:
            arrived = [await self.queue.get()]
            arrived += [self.queue.get_nowait() for _ in range(self.queue.qsize())]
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
        generation_config: Mapping[str, Any],
        caller: Caller | None = None,
    ) -> None:
        model = engine.target.model
        self.engine, self.worker, self.tokenizer = engine, Worker(engine), tokenizer
        self.encoder = PromptEncoder(tokenizer, model.vocab_size, model.context_length)
        self._caller = caller or Caller()
        self._defaults = model_defaults(generation_config)
        ends = generation_config.get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer and tokenizer.eos_id]
        self._end_tokens = frozenset(token for token in ends if type(token) is int and token >= 0)
        self._grammars = tokenizer and Grammars(tokenizer, model.vocab_size, self._end_tokens)
        self._caveats = dict(CAVEATS)

    def request(
        self,
        prompt: Prompt,
        given: Mapping[str, Any],
        raw: bool = False,
        syntax: Syntax | None = None,
    ) -> Request:
        """Checks everything that can be checked before the loop. `syntax` takes the place of the
        option `response_format`."""
        encoder = self.encoder
        options = resolve(given, self._defaults, encoder.vocab_size)
        self.engine.target.check(options)
        encoded = encoder.encode(prompt, raw, options.chat_template_kwargs)
        if options.stop and self.tokenizer is None:
            raise ForerunError("this model has no tokenizer, so use stop_token_ids for stop")
        if syntax is None and (schema := schema_of(options.response_format)) is not None:
            syntax = Syntax(f"answer: {json_rule(schema)}", "response_format")
        if caveat := self._caveats.pop(options.accept, None):
            log.warning(f"accept rule {options.accept}: {caveat}")
        expected, grammar = options.prediction, None
        if syntax:
            if not self._grammars:
                raise ForerunError(f"this model has no tokenizer to follow {syntax.option} with")
            grammar = self._grammars.compile(syntax, encoder.thoughts_after(encoded.ids))
        return Request(
            prompt=encoded.ids,
            options=replace(options, stop=options.stop + encoded.stops),
            end_tokens=self._end_tokens.union(options.stop_token_ids),
            tokenizer=self.tokenizer,
            continues_prompt=encoded.continues,
            prediction=encoder.encode_text(expected, "the prediction") if expected else [],
            grammar=grammar,
        )

    def job(self, request: Request, listener: Listener) -> Job:
        return Job(request, listener, self.encoder.context_length)

    def run(self, requests: list[Request]) -> Generator[tuple[int, Event], None, None]:
        """Each event comes with its request's index. Closing it stops the work."""
        self._caller.check_blocking()
        events: queue.SimpleQueue[tuple[int, Event | Exception]] = queue.SimpleQueue()

        def listen(index: int, event: Event | Exception) -> None:
            events.put((index, event))

        with self._running(requests, listen) as jobs:
            running = len(jobs)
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

        with self._caller.on_this_loop(), self._running(requests, listen) as jobs:
            yield AsyncRun(jobs, events)

    def run_in_order(
        self, requests: Iterable[Request | ForerunError], concurrency: int
    ) -> Generator[Result, None, None]:
        """Reads the requests as they are needed. A request's own failure is its result."""
        self._caller.check_blocking()
        return Conveyor(self.worker, self.job, concurrency).run(requests)

    @contextmanager
    def _running(
        self, requests: list[Request], listen: Callable[[int, Event | Exception], None]
    ) -> Iterator[list[Job]]:
        jobs = [self.job(request, partial(listen, i)) for i, request in enumerate(requests)]
        try:
            self.worker.submit(*jobs)
            yield jobs
        finally:
            for job in jobs:
                self.worker.cancel(job)
