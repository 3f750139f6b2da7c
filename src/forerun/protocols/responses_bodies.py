"""Defines the body of OpenAI's Responses API, and translates its items and tools."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, Discriminator, Field, Tag

from forerun.chat.tools import Tool, Toolbox
from forerun.protocols.blocks import left_out
from forerun.protocols.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Json,
    Loose,
    Name,
    OpenAiBody,
    TextOrList,
    form_of,
    notice_skipped,
    toolbox_of,
)
from forerun.protocols.errors import ApiError
from forerun.sampling.response_format import checked_schema

# A custom tool takes free text, so the model sees it as a function with this one argument.
CUSTOM_INPUT = "input"
_CUSTOM = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}
_TEXTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_SENT_UNASKED = ("web_search", "image_generation", "tool_search")  # by Codex


class ItemPart(Loose):
    type: str
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))


Parts = TextOrList[ItemPart]


class Item(Loose):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: Any = ""
    input: str = ""
    output: Parts | None = None


class InnerTool(Loose):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None


class ResponsesTool(InnerTool):
    tools: Annotated[list[InnerTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None


class TextConfig(Loose):
    format: Json | None = None


class ReasoningConfig(Loose):
    effort: str | None = None


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class ResponsesBody(OpenAiBody):
    input: Annotated[
        Annotated[str, Tag("")]
        | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), Tag(" ")],
        Discriminator(form_of),
    ] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    tools: Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None

    # These change nothing here.
    client_metadata: Any = None
    include: Any = None
    stream_options: Any = None
    truncation: Any = None

    # These ask for work that only OpenAI's servers do.
    background: Literal[False] | None = None
    conversation: None = None
    prompt: None = None

    def echoed(self) -> Json:
        """Returns the objects that a response repeats, each time that a stream sends it."""
        own = {
            "metadata": self.metadata or {},
            "text": {"format": (self.text and self.text.format) or {"type": "text"}},
            "tool_choice": self.tool_choice or "auto",
        }
        tools = [t.model_dump(exclude_unset=True) for t in self.tools or () if t.name]
        inner = [each for tool in tools for each in (tool, *(tool.get("tools") or ()))]
        nested = [[each.get("format"), each.get("parameters")] for each in inner]
        for name, value in (*own.items(), ("tools", nested)):
            checked_schema({"": value}, name, f"the JSON in {name}")
        return own | {"tools": tools}

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)] if self.input else []
        return self.input

    def toolbox(self) -> tuple[Toolbox, dict[str, Callee]]:
        """Also returns the client's tool for each name that the model knows."""
        tools, callees = [], {}
        for namespace, tool in self._callable():
            name = _qualified(namespace, tool.name)
            callees[name] = Callee(str(tool.name), namespace, tool.type == "custom")
            if tool.type == "custom":
                grammar = (tool.format or {}).get("definition")
                told = f"\nIts input must follow this grammar:\n{grammar}" if grammar else ""
                tools.append(Tool(name, (tool.description or "") + told, _CUSTOM))
            else:
                tools.append(Tool(name, tool.description, tool.parameters, tool.strict))
        if len(tools) > MAX_TOOLS:
            raise ApiError(400, f"there are more tools than the limit of {MAX_TOOLS}", "tools")
        choice = self.tool_choice
        allowed = isinstance(choice, dict) and choice.get("type") == "allowed_tools" and choice
        return toolbox_of(tools, choice, allowed, self.parallel_tool_calls, _name_in), callees

    def _callable(self) -> Iterator[tuple[str | None, InnerTool]]:
        for outer in self.tools or ():
            is_group = outer.type == "namespace"
            for tool in (outer.tools or []) if is_group else [outer]:
                if tool.type.startswith(_SENT_UNASKED):
                    notice_skipped("hosted tool", tool.type)
                elif tool.type not in ("function", "custom"):
                    reason = "is one of OpenAI's own: give tools of type function"
                    raise ApiError(400, f"the tool of type {tool.type!r:.60} {reason}", "tools")
                elif tool.name is None:
                    raise ApiError(400, "each tool needs a name, beside its type", "tools")
                else:
                    yield outer.name if is_group else None, tool


def continued(messages: list[Json], items: Sequence[Item]) -> list[Json]:
    """Appends items to a chat. Those that one reply has given make one message."""

    def reply(without: Sequence[str]) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if item.type == "message" and item.role == "assistant":
            reply(without=["content", "tool_calls"])["content"] = _text_of(item.content)
        elif item.type == "message" and item.role:
            role = "system" if item.role == "developer" else item.role
            messages.append({"role": role, "content": _text_of(item.content)})
        elif item.type == "reasoning":
            if thought := _text_of(item.content or item.summary):
                reply(without=["reasoning_content", "tool_calls"])["reasoning_content"] = thought
        elif item.type in ("function_call", "custom_tool_call"):
            is_custom = item.type == "custom_tool_call"
            arguments = json.dumps({CUSTOM_INPUT: item.input}) if is_custom else item.arguments
            function = {"name": _qualified(item.namespace, item.name), "arguments": arguments}
            call = {"id": item.call_id, "function": function}
            reply(without=[]).setdefault("tool_calls", []).append(call)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            if isinstance(text := item.output or "", list):
                text = "\n".join(p.text if p.type in _TEXTS else left_out(p.type) for p in text)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        elif item.type in ("message", "item_reference"):
            raise ApiError(400, "an item needs a role: send it whole, and not by its id", "input")
        else:
            raise ApiError(400, f"an item of type {item.type!r:.60} is not supported", "input")
    return messages


def _qualified(namespace: str | None, name: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name or ""


def _name_in(reference: object) -> str | None:
    match reference:
        case {"type": "function" | "custom", "name": str(name)}:
            return name
    return None


def _text_of(content: str | list[ItemPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for kind in (part.type for part in content if part.type not in _TEXTS):
        raise ApiError(400, f"a part of type {kind!r:.40} is not supported, only text", "input")
    return "\n".join(part.text for part in content)
