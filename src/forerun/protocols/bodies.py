"""Defines what the request bodies of all protocols share.

Every collection stops at its first bad item, since a report on a million would take seconds.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from forerun.api.prompt_files import OPTIONS
from forerun.chat.tools import Tool, Toolbox
from forerun.common.errors import log
from forerun.engine.request import Request
from forerun.protocols.errors import ApiError

MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
_MOST_NOTICES = 256  # since clients can make up any number of fields

FAIL_FAST = Field(fail_fast=True)

Json = dict[str, Any]
Bias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]

_noticed: set[str] = set()


def form_of(value: Any) -> str:
    """Tells a text from a list of parts, so that an error speaks only of the form that was sent."""
    return " " if isinstance(value, list) else ""


T = TypeVar("T")
TextOrList = Annotated[
    Annotated[str, Tag("")] | Annotated[list[T], FAIL_FAST, Tag(" ")], Discriminator(form_of)
]


def notice_skipped(kind: str, name: str) -> None:
    """Logs, once, that requests have a field or a hosted tool that is skipped."""
    text = f"requests have the {kind} {name[:60]!a}, which Forerun skips"
    if text not in _noticed and len(_noticed) < _MOST_NOTICES:
        _noticed.add(text)
        log.warning(text)


class Loose(BaseModel):
    """An object whose unknown keys are skipped, since clients send whole replies back."""

    model_config = ConfigDict(strict=True)

    def model_post_init(self, context: Any, /) -> None:
        """Lets other threads have the GIL, which validation would keep for a whole body."""


class Body(Loose):
    """A request's body. An unknown field is skipped too, but with a notice."""

    model: str | None = None  # any name means the one that is served

    @model_validator(mode="before")
    @classmethod
    def _notice_unknown_fields(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = cls.model_fields
            for key in islice((key for key in given if key not in known), 16):
                notice_skipped("field", str(key))
        return given


class OptionsBody(Body):
    """A body that may have request options, under their own names."""

    stream: bool | None = None

    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], FAIL_FAST] | None = None
    stop_token_ids: Annotated[list[int], FAIL_FAST] | None = None
    logit_bias: Annotated[dict[str, Bias], FAIL_FAST] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for that
    response_format: Json | None = None
    accept: str | None = None
    accept_threshold: float | None = None
    max_draft_tokens: int | None = None
    chat_template_kwargs: Json | None = None
    think: bool | None = None
    cache_salt: str | None = None

    # Other engines' constraints. To skip one would let through text that the client cannot read.
    grammar: Literal[""] | None = None
    json_schema: None = None
    guided_json: None = None
    guided_choice: None = None
    guided_grammar: None = None
    guided_regex: None = None
    structured_outputs: None = None

    def options(self) -> Json:
        """Returns the options that were given, with other engines' ways to say "off" translated."""
        given = {name: getattr(self, name) for name in OPTIONS.keys() & OptionsBody.model_fields}
        if self.repetition_penalty is None:
            given["repetition_penalty"] = self.repeat_penalty
        given |= {"top_k": 0} if (self.top_k or 0) < 0 else {}
        given |= {"max_tokens": OPTIONS["max_tokens"]} if self.max_tokens == -1 else {}
        given |= {"top_p": 1, "temperature": 0} if self.top_p == 0 else {}  # the likeliest token
        given |= {"stop": None} if self.stop == "" else {}
        return {name: value for name, value in given.items() if value is not None}


class OpenAiBody(OptionsBody):
    """The fields that all of OpenAI's routes have, and that llama.cpp adds to them."""

    # Each of these isolates the request from those that give another value.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    cache_prompt: bool | None = None
    store: bool | None = None

    # These change nothing here.
    keep_alive: Any = None
    metadata: Json | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None

    def scope(self, key_number: int | None) -> str | None:
        parts = (self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt)
        return scope_of(key_number, *parts)

    def caching(self, request: Request) -> Request:
        return replace(request, max_cached_tokens=0) if self.cache_prompt is False else request


def scope_of(key_number: int | None, *parts: str | None) -> str | None:
    """Returns the `cache_salt` that isolates a request from other keys and users."""
    if key_number is None and not any(parts):
        return None
    identity = json.dumps([key_number, *(part or "" for part in parts)])
    return hashlib.sha256(identity.encode()).hexdigest()


def toolbox_of(
    tools: Sequence[Tool],
    choice: str | Json | None,
    allowed: object,
    parallel: bool | None,
    name_in: Callable[[object], str | None],
) -> Toolbox:
    """Reads OpenAI's `tool_choice`. Routes differ in where it has its `allowed` tools and their
    mode, and in their references to a tool, which `name_in` reads."""

    def named(reference: object) -> str:
        if (name := name_in(reference)) is None:
            reason = "must be none, auto, required or a function"
            raise ApiError(400, f"tool_choice {reason}", "tool_choice")
        return name

    match choice, allowed:
        case (None | str()) as mode, _:
            names = [] if mode == "none" else [tool.name for tool in tools]
        case _, {"mode": "auto" | "required" as mode, "tools": [*some]}:
            names = list(dict.fromkeys(map(named, some)))
        case _:
            return Toolbox(tools, [named(choice)], required=True, parallel=False)
    return Toolbox(tools, names, mode == "required", parallel is not False)


def overriding(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> Json:
    """Returns the server's default options, overridden by those of a body that are not None."""
    options = {**defaults, **{name: value for name, value in own.items() if value is not None}}
    if own.get(name := "chat_template_kwargs"):
        options[name] = {**defaults.get(name, {}), **own[name]}
    return options


def with_effort(options: Json, effort: str | None) -> Json:
    """Adds a reasoning effort to a body's options, for the chat templates that know of it."""
    if effort is None:
        return options
    think = effort not in ("none", "minimal")
    own = {"reasoning_effort": effort if effort in ("low", "medium") else "high"} if think else {}
    variables = own | (options.get("chat_template_kwargs") or {})
    think = think if options.get("think") is None else options["think"]
    return options | {"think": think, "chat_template_kwargs": variables}
