"""Defines `LLM`, the library's interface to a loaded model."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any, cast

from forerun.api.prompt_files import Record
from forerun.api.reasoning import OWN_OPTIONS, method_of, procedure_for
from forerun.api.records import concurrency_for, work_of
from forerun.api.service import Service
from forerun.chat import inputs
from forerun.common.errors import ForerunError
from forerun.engine.events import Event, Reply
from forerun.engine.procedure import Progress, Work
from forerun.engine.request import Request
from forerun.reasoning.branching import DEFAULT_TOKENS
from forerun.reasoning.scoring import Conclusion, Reasoning
from forerun.sampling.options import resolve
from forerun.tokenizer.prompts import Prompt

_Watcher = Callable[[int, Event], None]  # gets a branch's index, and each of its events


class LLM:
    """A loaded model, from `forerun.load`. Threads and tasks may share it, and its passes."""

    def __init__(self, service: Service, description: str) -> None:
        self.description = description
        self.context_length = service.encoder.context_length
        self.has_tokenizer = service.tokenizer is not None
        self.has_chat_template = bool(service.tokenizer and service.tokenizer.template)
        self._service = service

    def generate(
        self, prompt: Prompt, *, raw: bool = False, trace: bool = False, **options: Any
    ) -> Reply:
        """Returns the whole reply. docs/reference.md lists the options."""
        *_, last = self._events(self._request(prompt, options, raw, trace, drafts=False))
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
        """Yields an event per token; the last carries the reply. Closing it stops the work."""
        return self._events(self._request(prompt, options, raw, trace, drafts))

    async def agenerate(
        self, prompt: Prompt, *, raw: bool = False, trace: bool = False, **options: Any
    ) -> Reply:
        """Returns the whole reply, like `generate`, without blocking the event loop."""
        request = self._request(prompt, options, raw, trace, drafts=False)
        (reply,) = [event.reply async for event in self._async_events(request) if event.reply]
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
        """Yields events like `stream`. Cancelling the task that reads it stops the work."""
        return self._async_events(self._request(prompt, options, raw, trace, drafts))

    def generate_many(
        self,
        prompts: Iterable[Prompt | Record],
        *,
        concurrency: int | None = None,
        raw: bool = False,
        **options: Any,
    ) -> list[Reply]:
        """Returns the replies, in order. An item can be a mapping, like a line of a batch file."""
        if names := options.keys() & OWN_OPTIONS:
            raise ForerunError(f"{min(names)} is an option of reasoning: call reason_many")
        events = self._many("generate_many", prompts, {}, options, concurrency, raw)
        return [event.reply for event in events if event.reply]

    def reason(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        max_tokens: int = DEFAULT_TOKENS,
        stop: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        progress: _Watcher = lambda branch, event: None,
        **method: Any,
    ) -> Reasoning:
        """Runs chain-of-thought decoding. docs/reasoning.md lists the options."""
        options = {"max_tokens": max_tokens, "stop": stop, "cache_salt": cache_salt, **method}
        options["chat_template_kwargs"] = chat_template_kwargs
        with closing(self._events(procedure_for(self._service, prompt, options, raw))) as events:
            for event in events:
                _report(event, progress)
        return cast(Conclusion, event).reasoning

    async def areason(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        progress: _Watcher = lambda branch, event: None,
        **options: Any,
    ) -> Reasoning:
        """Runs `reason` without blocking the event loop. Cancelling its task stops the work."""
        events = self._async_events(procedure_for(self._service, prompt, options, raw))
        async with aclosing(events):
            async for event in events:
                _report(event, progress)
        return cast(Conclusion, event).reasoning

    def reason_many(
        self,
        prompts: Iterable[Prompt | Record],
        *,
        concurrency: int | None = None,
        raw: bool = False,
        **options: Any,
    ) -> list[Reasoning]:
        """Runs `reason` on items like those of `generate_many`, whose branches share passes."""
        method_of(options)
        forced = {"reason": True}
        events = self._many("reason_many", prompts, forced, options | forced, concurrency, raw)
        return [cast(Conclusion, event).reasoning for event in events]

    def encode(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        think: bool | None = None,
        suffix: str | None = None,
    ) -> list[int]:
        """Returns the token ids of the prompt, as the model would get them."""
        given = {"chat_template_kwargs": chat_template_kwargs, "think": think, "suffix": suffix}
        options = resolve(given | {"response_format": response_format or None}, {}, 0)
        return inputs.encode(self._service.encoder, prompt, raw, options).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the tokens' text, special tokens included."""
        return self._service.encoder.decode(token_ids)

    def _many(
        self,
        name: str,
        prompts: Iterable[Prompt | Record],
        forced: Mapping[str, Any],
        options: Mapping[str, Any],
        concurrency: int | None,
        raw: bool,
    ) -> list[Event]:
        """Returns each item's last event. `forced` overrides the items' own keys."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ForerunError(f"{name} takes a list of prompts")
        concurrency = concurrency_for(self._service, concurrency)
        work, events = [], []
        for number, item in enumerate(prompts, 1):  # all first, so that a mistake wastes no work
            try:
                record = item if isinstance(item, Mapping) else {"prompt": item}
                work.append(work_of(self._service, {**record, **forced}, number, options, raw))
            except ForerunError as error:
                raise ForerunError(f"prompt {number}: {error}") from None
        with closing(self._service.run_in_order(work, concurrency)) as results:
            for number, result in enumerate(results, 1):
                if isinstance(result, ForerunError):
                    raise ForerunError(f"prompt {number}: {result}") from result.__cause__
                events.append(result[-1])
        return events

    def _request(
        self, prompt: Prompt, options: Mapping[str, Any], raw: bool, trace: bool, drafts: bool
    ) -> Request:
        return replace(self._service.request(prompt, options, raw), trace=trace, show_drafts=drafts)

    def _events(self, request: Work) -> Generator[Event, None, None]:
        with self._service.submit([request]) as handle:
            yield from (event for _, event in handle)

    async def _async_events(self, request: Work) -> AsyncGenerator[Event, None]:
        with self._service.submit([request]) as handle:
            async for _, event in handle:
                yield event


def _report(event: Event, progress: _Watcher) -> None:
    if isinstance(event, Progress):
        progress(event.place, event.event)


def service_of(llm: LLM) -> Service:
    """Returns the model's service, for Forerun's other packages. It is not public."""
    return llm._service
