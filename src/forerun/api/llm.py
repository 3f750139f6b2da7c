"""Defines `LLM`, the library's interface to a loaded model."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from numbers import Integral
from typing import Any

from forerun.api.prompt_files import Record
from forerun.api.records import concurrency_for, request_of
from forerun.api.service import Service
from forerun.backends.model import FINAL
from forerun.chat import inputs
from forerun.common.errors import ForerunError
from forerun.engine.events import Event, Reply
from forerun.engine.request import Request
from forerun.reasoning.branching import DEFAULT_TOKENS, MAX_OPENING, Branching, Method
from forerun.reasoning.scoring import Reasoning
from forerun.sampling.options import checked
from forerun.sampling.response_format import format_of
from forerun.tokenizer.messages import checked_messages
from forerun.tokenizer.prompts import Prompt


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
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ForerunError("generate_many takes a list of prompts")
        concurrency = concurrency_for(self._service, concurrency)
        requests, replies = [], []
        for number, item in enumerate(prompts, 1):  # all first, so that a mistake wastes no work
            try:
                record = item if isinstance(item, Mapping) else {"prompt": item}
                requests.append(request_of(self._service, record, number, options, raw))
            except ForerunError as error:
                raise ForerunError(f"prompt {number}: {error}") from None
        with closing(self._service.run_in_order(requests, concurrency)) as results:
            for number, result in enumerate(results, 1):
                if isinstance(result, ForerunError):
                    raise ForerunError(f"prompt {number}: {result}") from result
                replies.append(result)
        return replies

    def reason(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        max_tokens: int = DEFAULT_TOKENS,
        stop: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        progress: Callable[[int, Event], None] = lambda branch, event: None,
        **method: Any,
    ) -> Reasoning:
        """Runs chain-of-thought decoding. docs/reasoning.md lists the options."""
        if unknown := method.keys() - {option.name for option in fields(Method)}:
            raise ForerunError(f"reason has no option {min(unknown)!r:.60}")
        service, greedy = self._service, {"temperature": 0, "repetition_penalty": 1, "seed": 0}
        given = {"stop": stop, "chat_template_kwargs": chat_template_kwargs, **greedy}
        given |= {"max_tokens": max_tokens, "cache_salt": cache_salt}
        request = service.request(prompt, given, raw)
        if method.get("select") == "entropy":
            service.engine.target.model.check_hidden_state_layers((FINAL,), "select entropy")
        if len(request.prompt) + MAX_OPENING + 1 >= self.context_length:
            raise ForerunError(
                "the prompt leaves no room to reason in the model's context: shorten it"
            )
        question = self._question(prompt) if self.has_tokenizer else ""
        return Branching(service.submit, request, question, Method(**method), progress).reason()

    def encode(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Returns the token ids of the prompt, as the model would get them."""
        answer = format_of(checked("response_format", response_format or {"type": "text"}, 0))
        encoder, variables = self._service.encoder, chat_template_kwargs or {}
        return inputs.encode(encoder, prompt, raw, variables, answer).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the tokens' text, special tokens included."""
        return self._service.encoder.decode(token_ids)

    def _question(self, prompt: Any) -> str:
        """Returns the user's last message, without the chat template's text."""
        if isinstance(prompt, str):
            return prompt
        if isinstance(prompt[0], Integral):
            return self.decode(prompt)
        said = [m["content"] for m in checked_messages(prompt) if m["role"] == "user"]
        return str(said[-1]) if said else ""

    def _request(
        self, prompt: Prompt, options: Mapping[str, Any], raw: bool, trace: bool, drafts: bool
    ) -> Request:
        return replace(self._service.request(prompt, options, raw), trace=trace, show_drafts=drafts)

    def _events(self, request: Request) -> Generator[Event, None, None]:
        with self._service.submit([request]) as handle:
            yield from (event for _, event in handle)

    async def _async_events(self, request: Request) -> AsyncGenerator[Event, None]:
        with self._service.submit([request]) as handle:
            async for _, event in handle:
                yield event


def service_of(llm: LLM) -> Service:
    """Returns the model's service, for Forerun's other packages. It is not public."""
    return llm._service
