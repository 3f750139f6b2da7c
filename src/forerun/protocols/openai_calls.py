"""Translates OpenAI's calls into requests, and the requests' events into OpenAI's responses."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from forerun.api.reasoning import OWN_OPTIONS, merged_options, method_of, procedure_for
from forerun.api.service import Service
from forerun.chat.inputs import parser_for
from forerun.engine.events import Event
from forerun.engine.procedure import Progress, Work
from forerun.engine.request import Request
from forerun.protocols.bodies import Json, overriding, with_effort
from forerun.protocols.call import Call, data_event
from forerun.protocols.errors import ApiError
from forerun.protocols.openai_bodies import (
    MAX_CHOICES,
    ChatBody,
    ChoicesBody,
    CompletionBody,
    Prediction,
    chat_toolbox,
    text_of,
)
from forerun.protocols.openai_choices import BranchedChoice, ChatChoice, Choice, TextChoice

COMPLETION_TOKENS = 16  # OpenAI's default
_DONE = "data: [DONE]\n\n"

B = TypeVar("B", bound=ChoicesBody)


class OpenAiCall(Call[B]):
    """The part of a `Call` that chats and completions share."""

    _names: tuple[str, str, str]  # the id's prefix, and the objects of a response and of a chunk

    def __init__(
        self, service: Service, model: str, value: Any, defaults: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(service, model, value, defaults)
        body = self._body
        prompts = len(_prompts(body)) if isinstance(body, CompletionBody) else 1
        self.size = (body.n or 1) * prompts
        reasons, options = self._options(None)
        if reasons and isinstance(body, ChatBody):
            self.size = method_of(options).count
        self._choices: list[Choice] = []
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
            return ""
        chunks = [] if event.draft else self._choices[index].take(event, self.stream)
        return "".join(self._chunk(choices=[chunk]) for chunk in chunks)

    def closing(self) -> str:
        usage = self._chunk(choices=[], usage=self._usage())
        return usage + _DONE if self._with_usage else _DONE

    def failure(self, error: ApiError) -> str:
        return data_event(error.body) + _DONE

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self._choices]
        return self._heading | {"choices": choices, "usage": self._usage()}

    def _options(self, key_number: int | None) -> tuple[bool, Json]:
        """Returns whether the call reasons by branching, and its options."""
        body, defaults = self._body, self._defaults
        own = body.options() | {name: getattr(body, name, None) for name in OWN_OPTIONS}
        own |= {"cache_salt": body.scope(key_number), "prediction": body.prediction}
        if isinstance(body.prediction, Prediction):
            own["prediction"] = text_of(body.prediction.content, separator="")
        # Only the template's variables merge here, since reasoning may not take other defaults.
        variables = {name: defaults[name] for name in defaults.keys() & {"chat_template_kwargs"}}
        own = overriding(variables, own | self._own_options(own))
        reasons, options = merged_options(defaults, own)
        return reasons, options | ({"top_p": 0} if reasons and body.top_p == 0 else {})

    @abstractmethod
    def _own_options(self, options: Json) -> Json: ...

    def _chunk(self, **fields: Any) -> str:
        return data_event(self._heading | fields)

    def _usage(self) -> Json:
        firsts = self._choices[:: self._body.n or 1]  # a prompt counts once
        read = sum(choice.stats.prompt_tokens for choice in firsts)
        written = sum(choice.stats.tokens for choice in self._choices)
        offered = sum(len(choice.request.prediction) for choice in self._choices)
        accepted = sum(choice.predicted for choice in self._choices)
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
        reasons, options = self._options(key_number)
        toolbox = chat_toolbox(body.tools, body.tool_choice, body.parallel_tool_calls)
        messages = [message.for_template() for message in body.messages]
        if reasons:
            return [self._branched(messages, options)]
        first, make_parser = service.chat(messages, options, toolbox)
        requests = _variants(first, body)
        self._choices += [ChatChoice(i, each, make_parser()) for i, each in enumerate(requests)]
        return list(requests)

    def _own_options(self, options: Json) -> Json:
        body = self._body
        switches = {
            name: getattr(body, name)
            for name in ("continue_final_message", "add_generation_prompt")
        }
        variables = overriding(body.chat_template_kwargs or {}, switches)
        own = {
            "max_tokens": body.max_completion_tokens or options.get("max_tokens"),
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
            "chat_template_kwargs": variables or None,
            "think": body.think,
        }
        return with_effort(own, body.reasoning_effort)

    def _branched(self, messages: list[Json], options: Json) -> Work:
        body = self._body
        asked = {"n": (body.n or 1) > 1, "tools": body.tools, "show_drafts": body.show_drafts}
        for name in (name for name, value in asked.items() if value):
            raise ApiError(400, f"{name} does not apply to reasoning: leave it out", name)
        procedure = procedure_for(self._service, messages, options)
        # The branches have met the stop strings already.
        request = replace(procedure.request, options=replace(procedure.request.options, stop=()))
        self._choices.append(BranchedChoice(0, request, parser_for(request)))
        return procedure


class CompletionCall(OpenAiCall[CompletionBody]):
    schema, _names = CompletionBody, ("cmpl", "text_completion", "text_completion")

    def requests(self, key_number: int | None) -> list[Work]:
        service, body, choices = self._service, self._body, self._choices
        if body.best_of not in (None, 1, body.n):
            raise ApiError(400, "best_of is not supported", "best_of", "unsupported_parameter")
        if body.logprobs is not None and service.tokenizer is None:
            raise ApiError(400, "this model has no tokenizer to spell logprobs with", "logprobs")
        reasons, given = self._options(key_number)
        if reasons:
            raise ApiError(400, "reasoning needs the url /v1/chat/completions", "url")
        options = {"max_tokens": COMPLETION_TOKENS} | given
        # A prompt that is only echoed is scored too, since that is how a request writes nothing.
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            options["prompt_logprobs"] = body.logprobs or 0
        for text in _prompts(body):
            first = service.request(text, options, raw=True)
            if not isinstance(text, str):
                text = service.encoder.decode(text) if service.tokenizer else ""
            for each in _variants(first, body):
                choices.append(TextChoice(len(choices), each, text if body.echo else "", len(text)))
        return [choice.request for choice in choices]

    def _own_options(self, options: Json) -> Json:
        if self._body.echo and self._body.suffix:
            raise ApiError(400, "echo does not go with a suffix: leave one out", "echo")
        return {"logprobs": self._body.logprobs, "suffix": self._body.suffix}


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


def _variants(first: Request, body: ChoicesBody) -> list[Request]:
    """Returns a request per choice, the i-th with the seed plus i."""
    if (shown := bool(body.show_drafts)) and not body.stream:
        raise ApiError(400, "show_drafts needs stream to be true", "show_drafts")
    # Draft tokens that are shown must not come from other clients' text.
    first = replace(body.caching(first), show_drafts=shown, isolated=shown)
    seed = first.options.seed
    seeds = [seed + i if seed + i < 2**64 else seed + i - 2**64 for i in range(body.n or 1)]
    return [replace(first, options=replace(first.options, seed=own)) for own in seeds]
