"""Translates OpenAI's calls into requests, and the requests' events into OpenAI's responses."""

import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from forerun.api.prompt_files import OPTIONS
from forerun.api.reasoning import OWN_OPTIONS, merged_options, method_of, procedure_for
from forerun.api.service import Service
from forerun.chat.inputs import with_parser
from forerun.chat.tools import Tool, Toolbox, form_for
from forerun.engine.events import Event
from forerun.engine.procedure import Progress, Work
from forerun.engine.request import Request
from forerun.protocols.errors import ApiError
from forerun.protocols.openai_bodies import (
    MAX_CHOICES,
    Body,
    ChatBody,
    CompletionBody,
    Json,
    Prediction,
    text_of,
)
from forerun.protocols.openai_choices import BranchedChoice, ChatChoice, Choice, TextChoice

COMPLETION_TOKENS = 16  # OpenAI's default
_DONE = "data: [DONE]\n\n"
_KEEP_ALIVE_TOKENS = 32  # a stream gets a comment this often, while no branch has won yet

B = TypeVar("B", bound=Body)


class OpenAiCall(Generic[B]):
    """The part of a `Call` that chats and completions share."""

    _names: tuple[str, str, str]  # the id's prefix, and the objects of a response and of a chunk
    schema: type[B]

    def __init__(
        self, service: Service, model: str, value: Any, shared: Mapping[str, Any] | None = None
    ) -> None:
        """`shared` has options for the body to override."""
        self._service, self._shared = service, shared or {}
        self._body = body = self.schema.model_validate(value)
        prompts = len(_prompts(body)) if isinstance(body, CompletionBody) else 1
        self.stream, self.size = bool(body.stream), (body.n or 1) * prompts
        reasons, options = merged_options(self._shared, _options(body, None))
        if reasons and isinstance(body, ChatBody):
            self.size = method_of(options).count
        self._choices: list[Choice] = []
        self._branch_tokens = 0
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._heading = {
            "id": f"{self._names[0]}-{secrets.token_hex(12)}",
            "object": self._names[2 if self.stream else 1],
            "created": int(time.time()),
            "model": model,
        } | ({"usage": None} if self._with_usage and self.stream else {})

    def opening(self) -> str:
        return "".join(self._chunk(choices=[c.opening]) for c in self._choices if c.opening)

    def take(self, index: int, event: Event) -> str:
        if isinstance(event, Progress):
            self._branch_tokens += 1
            return "" if self._branch_tokens % _KEEP_ALIVE_TOKENS else ": branching\n\n"
        chunks = [] if event.draft else self._choices[index].take(event, self.stream)
        return "".join(self._chunk(choices=[chunk]) for chunk in chunks)

    def closing(self) -> str:
        usage = self._chunk(choices=[], usage=self._usage())
        return usage + _DONE if self._with_usage else _DONE

    def failure(self, error: ApiError) -> str:
        return f"data: {json.dumps(error.body)}\n\n{_DONE}"

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self._choices]
        return self._heading | {"choices": choices, "usage": self._usage()}

    def _chunk(self, **fields: Any) -> str:
        return f"data: {json.dumps(self._heading | fields)}\n\n"

    def _usage(self) -> Json:
        firsts = self._choices[:: self._body.n or 1]  # a prompt counts once
        read = sum(choice.stats.prompt_tokens for choice in firsts)
        written = sum(choice.stats.tokens for choice in self._choices)
        offered = sum(len(choice.request.prediction) for choice in self._choices)
        accepted = min(offered, sum(choice.predicted for choice in self._choices))
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(c.stats.cached_tokens for c in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.thought_tokens for choice in self._choices),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": offered - accepted,
            },
        }


class ChatCall(OpenAiCall[ChatBody]):
    schema, _names = ChatBody, ("chatcmpl", "chat.completion", "chat.completion.chunk")

    def requests(self, key_number: int | None) -> list[Work]:
        service, body = self._service, self._body
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        reasons, options = merged_options(self._shared, _options(body, key_number))
        tools = [Tool(**dict(tool.function)) for tool in body.tools or ()]
        mode, names = _tool_choice(body.tool_choice, [tool.name for tool in tools])
        required = mode in ("required", "named")
        parallel = body.parallel_tool_calls is not False and mode != "named"
        toolbox = Toolbox(form_for(service.tokenizer), tools, names, required, parallel)
        messages = [message.for_template() for message in body.messages]
        if reasons:
            return [self._branched(messages, options, toolbox)]
        first = service.request(messages, options, toolbox=toolbox)
        first, make_parser = with_parser(first, toolbox)
        requests = _variants(first, body)
        self._choices += [ChatChoice(i, each, make_parser()) for i, each in enumerate(requests)]
        return list(requests)

    def _branched(self, messages: list[Json], options: Json, toolbox: Toolbox) -> Work:
        body = self._body
        asked = {"n": (body.n or 1) > 1, "tools": body.tools, "show_drafts": body.show_drafts}
        for name in (name for name, value in asked.items() if value):
            raise ApiError(400, f"{name} does not apply to reasoning: leave it out", name)
        procedure = procedure_for(self._service, messages, options)
        # The branches have met the stop strings already.
        request = replace(procedure.request, options=replace(procedure.request.options, stop=()))
        _, make_parser = with_parser(request, toolbox)
        self._choices.append(BranchedChoice(0, request, make_parser()))
        return procedure


class CompletionCall(OpenAiCall[CompletionBody]):
    schema, _names = CompletionBody, ("cmpl", "text_completion", "text_completion")

    def requests(self, key_number: int | None) -> list[Work]:
        service, body, choices = self._service, self._body, self._choices
        if body.best_of not in (None, 1, body.n):
            raise ApiError(400, "best_of is not supported", "best_of", "unsupported_parameter")
        if body.echo and body.logprobs is not None:
            raise ApiError(400, "echo is not supported together with logprobs", "echo")
        if body.logprobs is not None and service.tokenizer is None:
            raise ApiError(400, "this model has no tokenizer to spell logprobs with", "logprobs")
        reasons, given = merged_options(self._shared, _options(body, key_number))
        if reasons:
            raise ApiError(400, "reasoning needs the url /v1/chat/completions", "url")
        options = {"max_tokens": COMPLETION_TOKENS} | given
        for text in _prompts(body):
            first = service.request(text, options, raw=True)
            if not isinstance(text, str):
                text = service.encoder.decode(text) if service.tokenizer else ""
            for each in _variants(first, body):
                choices.append(TextChoice(len(choices), each, text if body.echo else "", len(text)))
        return [choice.request for choice in choices]


def _tool_choice(choice: str | Json | None, names: list[str]) -> tuple[str, list[str]]:
    """Returns the mode of `tool_choice`, and the names of the tools that may be called."""
    match choice:
        case None | str():
            return choice or "auto", [] if choice == "none" else names
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            return mode, list(dict.fromkeys(map(_name_in, tools)))
    return "named", [_name_in(choice)]


def _name_in(tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ApiError(400, "tool_choice must be none, auto, required or a function", "tool_choice")


def _prompts(body: CompletionBody) -> list[Any]:
    given = body.prompt
    if isinstance(given, str) or all(type(item) is int for item in given):
        return [given]
    if len(given) * (body.n or 1) > MAX_CHOICES:
        raise ApiError(400, f"prompts times n is above the limit of {MAX_CHOICES}", "prompt")
    for item in given:
        if not (isinstance(item, str) or (isinstance(item, list) and {*map(type, item)} <= {int})):
            raise ApiError(400, "prompt must be text, token ids, or a list of either", "prompt")
    return given


def _options(body: Body, key_number: int | None) -> Json:
    options = {name: getattr(body, name, None) for name in (*OPTIONS, *OWN_OPTIONS)}
    options["cache_salt"] = body.scope(key_number) or None
    if isinstance(body, ChatBody):
        options["max_tokens"] = body.max_completion_tokens or body.max_tokens
        options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(body.prediction, Prediction):
        options["prediction"] = text_of(body.prediction.content, separator="")
    if body.top_p == 0 and not merged_options({}, options)[0]:  # to OpenAI, the likeliest token
        options |= {"top_p": 1, "temperature": 0}
    if body.stop == "":
        del options["stop"]
    return options


def _variants(first: Request, body: Body) -> list[Request]:
    """Returns a request per choice, the i-th with the seed plus i."""
    if (shown := bool(body.show_drafts)) and not body.stream:
        raise ApiError(400, "show_drafts needs stream to be true", "show_drafts")
    # Draft tokens that are shown must not come from other clients' text.
    first, seed = replace(first, show_drafts=shown, isolated=shown), first.options.seed
    seeds = [seed + i if seed + i < 2**64 else seed + i - 2**64 for i in range(body.n or 1)]
    return [replace(first, options=replace(first.options, seed=own)) for own in seeds]
