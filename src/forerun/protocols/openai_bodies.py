"""Defines the bodies of chats and completions: OpenAI's fields, and Forerun's options."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from forerun.chat import tools as chat
from forerun.protocols.bodies import (
    FAIL_FAST,
    MAX_MESSAGES,
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    Json,
    Loose,
    Name,
    OpenAiBody,
    TextOrList,
    toolbox_of,
)

MAX_CHOICES = 64  # `n` times the number of prompts


class TextPart(Loose):
    type: str
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="after")
    def _is_text(self) -> "TextPart":
        if self.type not in ("text", "refusal"):
            raise ValueError(f"{self.type!r:.40} is not supported, only text")
        if "text" not in self.model_fields_set:
            raise ValueError("a text part needs text")
        return self


Content = TextOrList[TextPart]


def text_of(content: str | list[TextPart] | None, separator: str = "\n") -> str:
    return separator.join(p.text for p in content) if isinstance(content, list) else content or ""


class CalledFunction(Loose):
    name: Name
    arguments: str


class ToolCall(Loose):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Loose):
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


class Function(Loose):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Loose):
    type: Literal["function"]
    function: Function


class Prediction(Loose):
    type: Literal["content"]
    content: Content


class StreamOptions(Loose):
    include_usage: bool | None = None


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


def _name_in(reference: object) -> str | None:
    match reference:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None


def chat_toolbox(
    tools: list[Tool] | None, choice: str | Json | None, parallel: bool | None
) -> chat.Toolbox:
    own = [chat.Tool(**dict(tool.function)) for tool in tools or ()]
    allowed = isinstance(choice, dict) and choice.get("allowed_tools")
    return toolbox_of(own, choice, allowed, parallel, _name_in)


class ChoicesBody(OpenAiBody):
    """The fields that chats and completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream_options: StreamOptions | None = None
    prediction: Prediction | str | None = None
    show_drafts: bool | None = None


class ChatBody(ChoicesBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None  # no open model has such a setting
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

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
    modalities: Annotated[list[Literal["text"]], FAIL_FAST] | None = None
    moderation: None = None
    web_search_options: None = None


class CompletionBody(ChoicesBody):
    prompt: str | list[Any]
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: str | None = None
