"""Defines the request bodies: OpenAI's fields, and Forerun's options under their own names.

Every collection stops at its first bad item, since a report on a million would take seconds.
"""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

MAX_CHOICES = 64  # `n` times the number of prompts
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20

_FAIL_FAST = Field(fail_fast=True)

Json = dict[str, Any]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Loose(BaseModel):
    """An object whose unknown keys are skipped, since clients send whole replies back."""

    model_config = ConfigDict(strict=True)


class TextPart(_Loose):
    type: str
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="after")
    def _is_text(self) -> "TextPart":
        if self.type not in ("text", "refusal"):
            raise ValueError(f"{self.type!r:.40} is not supported, only text")
        if "text" not in self.model_fields_set:
            raise ValueError("a text part needs text")
        return self


# With a discriminator, an error speaks only of the form that the client chose.
Content = Annotated[
    Annotated[str, Tag("")] | Annotated[list[TextPart], _FAIL_FAST, Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, list) else ""),
]


def text_of(content: str | list[TextPart] | None, separator: str = "\n") -> str:
    return separator.join(p.text for p in content) if isinstance(content, list) else content or ""


class CalledFunction(_Loose):
    name: Name
    arguments: str


class ToolCall(_Loose):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Loose):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None
    images: list[Any] | None = None  # Ollama's field, which the library refuses

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        fields = self.model_dump(exclude_none=True, exclude={"content"})
        return fields | {"role": role, "content": text_of(self.content)}


class Function(_Loose):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(_Loose):
    type: Literal["function"]
    function: Function


class Prediction(_Loose):
    type: Literal["content"]
    content: Content


class StreamOptions(_Loose):
    include_usage: bool | None = None


class Body(BaseModel):
    """The fields of both routes. Others are refused, since they may mean to change the answer."""

    model_config = ConfigDict(strict=True, extra="forbid")

    model: str | None = None  # any name means the one that is served
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    prediction: Prediction | str | None = None
    show_drafts: bool | None = None

    # These change nothing in an answer.
    metadata: Json | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    store: bool | None = None

    # Each of these isolates the request from those that give another value.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    # These go to the library as they are.
    max_tokens: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], _FAIL_FAST] | None = None
    logit_bias: Annotated[dict[str, Bias], _FAIL_FAST] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    response_format: Json | None = None
    top_k: int | None = None
    min_p: float | None = None
    stop_token_ids: Annotated[list[int], _FAIL_FAST] | None = None
    repetition_penalty: float | None = None
    accept: str | None = None
    accept_threshold: float | None = None
    max_draft_tokens: int | None = None
    chat_template_kwargs: Json | None = None
    think: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_one_unknown_field_at_most(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        unknown = next(([key] for key in given if key not in cls.model_fields), [])
        return {key: given[key] for key in (*cls.model_fields, *unknown) if key in given}

    def scope(self, key_number: int | None) -> str:
        """Returns the `cache_salt` that isolates this request from other keys and users."""
        parts = (self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt)
        if key_number is None and not any(parts):
            return ""
        identity = json.dumps([key_number, *(part or "" for part in parts)])
        return hashlib.sha256(identity.encode()).hexdigest()


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None

    # Any of these asks for reasoning by branching.
    reason: bool | None = None
    select: str | None = None
    branches: int | None = None
    pool: bool | None = None
    answer: str | None = None
    answer_pattern: str | None = None
    entropy_weight: float | None = None
    varentropy_weight: float | None = None

    # These would change the answer, so only their defaults pass.
    audio: None = None
    function_call: None = None
    functions: None = None
    modalities: Annotated[list[Literal["text"]], _FAIL_FAST] | None = None
    moderation: None = None
    reasoning_effort: None = None
    verbosity: Literal["medium"] | None = None
    web_search_options: None = None


class CompletionBody(Body):
    prompt: str | list[Any]
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: Literal[""] | None = None
