"""From a body to the requests that answer it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from forerun.api.records import OPTIONS
from forerun.api.service import Service
from forerun.engine.request import Request
from forerun.sampling.response_format import format_of
from forerun.server.choices import ChatChoice, Choice, TextChoice
from forerun.server.errors import ApiError
from forerun.server.messages import for_template
from forerun.server.protocol import (
    MAX_CHOICES,
    Body,
    ChatBody,
    CompletionBody,
    Json,
    Prediction,
    text_of,
)
from forerun.server.splitting import OutputParser
from forerun.server.tools import Toolbox, form_for
from forerun.tokenizer.thoughts import Thoughts

COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class ParsedRequest:
    choices: list[Choice]
    id_prefix: str
    whole_object: str
    chunk_object: str


def parse_chat(service: Service, body: ChatBody, scope: str) -> ParsedRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    options = _options(body, scope) | {
        "max_tokens": body.max_completion_tokens or body.max_tokens,
        "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
    }
    toolbox, syntax = Toolbox.of(body, form_for(service.tokenizer)), None
    if toolbox.callable and service.tokenizer:
        answer = format_of(body.response_format) if body.response_format else None
        syntax = toolbox.syntax(service.tokenizer, answer)
        if toolbox.form.in_template:
            variables = body.chat_template_kwargs or {}
            options["chat_template_kwargs"] = variables | {"tools": toolbox.described()}
    messages = for_template(body.messages, toolbox)
    first = service.request(messages, options, False, syntax, toolbox.instructions())
    thoughts = service.encoder.thoughts_after(first.prompt)
    make_parser = partial(OutputParser, thoughts, toolbox)
    if first.tokenizer and (toolbox.callable or thoughts is not Thoughts.NONE):
        # Stop strings are for the content alone. A special token is in none, so it stops anywhere.
        special = first.tokenizer.hidden.values()
        anywhere = tuple(s for s in first.options.stop if any(token in s for token in special))
        if in_content := [stop for stop in first.options.stop if stop not in anywhere]:
            make_parser = partial(make_parser, in_content)
            first = replace(
                first,
                options=replace(first.options, stop=anywhere),
                make_stop_rule=lambda: make_parser().stops_at,
            )
    choices: list[Choice] = [
        ChatChoice(index, request, make_parser())
        for index, request in enumerate(_variants(first, body))
    ]
    return ParsedRequest(choices, "chatcmpl", "chat.completion", "chat.completion.chunk")


def parse_completion(service: Service, body: CompletionBody, scope: str) -> ParsedRequest:
    if body.best_of not in (None, 1, body.n):
        raise ApiError(400, "best_of is not supported", "best_of", "unsupported_parameter")
    if body.echo and body.logprobs is not None:
        raise ApiError(400, "echo is not supported together with logprobs", "echo")
    if body.logprobs is not None and service.tokenizer is None:
        raise ApiError(400, "this model has no tokenizer to spell logprobs with", "logprobs")
    options = _options(body, scope)
    options.setdefault("max_tokens", COMPLETION_TOKENS)
    choices: list[Choice] = []
    for prompt in _prompts(body):
        first = service.request(prompt, options, raw=True)
        spelt = not isinstance(prompt, str) and service.tokenizer
        text = (
            service.encoder.decode(prompt) if spelt else prompt if isinstance(prompt, str) else ""
        )
        for request in _variants(first, body):
            choices.append(TextChoice(len(choices), request, text if body.echo else "", len(text)))
    return ParsedRequest(choices, "cmpl", "text_completion", "text_completion")


def choices_in(body: Body) -> int:
    return (body.n or 1) * (len(_prompts(body)) if isinstance(body, CompletionBody) else 1)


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


def _options(body: Body, scope: str) -> Json:
    options = {name: value for name in OPTIONS if (value := getattr(body, name, None)) is not None}
    options["cache_salt"] = scope
    if isinstance(body.prediction, Prediction):
        options["prediction"] = text_of(body.prediction.content, separator="")
    if body.top_p == 0:  # OpenAI takes it to mean the likeliest token
        options |= {"top_p": 1, "temperature": 0}
    if body.stop == "":
        del options["stop"]
    return options


def _variants(first: Request, body: Body) -> list[Request]:
    """Choice i has the seed plus i. Guesses that are shown must not come from other clients."""
    if (shown := bool(body.show_drafts)) and not body.stream:
        raise ApiError(400, "show_drafts needs stream to be true", "show_drafts")
    first, seed = replace(first, show_drafts=shown, isolated=shown), first.options.seed
    seeds = [seed + i if seed + i < 2**64 else seed + i - 2**64 for i in range(body.n or 1)]
    return [replace(first, options=replace(first.options, seed=own)) for own in seeds]
