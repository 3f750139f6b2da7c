"""Defines the bodies of Anthropic's Messages API, and translates their messages and tools."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.chat.tools import Tool, Toolbox
from forerun.protocols.blocks import left_out
from forerun.protocols.bodies import (
    FAIL_FAST,
    MAX_MESSAGES,
    MAX_TOOLS,
    Json,
    Loose,
    Name,
    OptionsBody,
    TextOrList,
    notice_skipped,
)
from forerun.protocols.errors import ApiError

# Claude Code starts its system prompt with a line that changes, which would defeat the cache.
_BILLING = "x-anthropic-billing-header:"
_SENT_UNASKED = ("tool_search", "advisor")


class Part(Loose):
    type: str
    text: str = ""
    tool_name: str = ""  # which a client's own search for tools has found


Texts = TextOrList[Part]


class ContentBlock(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    content: Texts | None = None
    is_error: bool | None = None


class Turn(Loose):
    role: Literal["user", "assistant", "system"]
    content: TextOrList[ContentBlock]


class AnthropicTool(Loose):
    type: str | None = None
    name: Name = "-"
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class AnthropicToolChoice(Loose):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Loose):
    type: str


class OutputConfig(Loose):
    effort: str | None = None
    format: Json | None = None


class Metadata(Loose):
    user_id: str | None = None


class MessagesBody(OptionsBody):
    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Texts | None = None
    stop_sequences: Annotated[list[str], FAIL_FAST] | None = None
    tools: Annotated[list[AnthropicTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None
    metadata: Metadata | None = None

    # These change nothing here.
    cache_control: Any = None
    context_management: Any = None
    service_tier: Any = None

    # These ask for work that only Anthropic's servers do.
    container: None = None
    mcp_servers: Annotated[list[Any], Field(max_length=0)] | None = None

    def chat(self) -> list[Json]:
        if isinstance(text := self.system or "", list):
            text = _text_of([part for part in text if not part.text.startswith(_BILLING)], "system")
        messages = [{"role": "system", "content": text}] if text else []
        return messages + [message for turn in self.messages for message in _messages_of(turn)]

    def toolbox(self) -> Toolbox:
        choice, tools = self.tool_choice or AnthropicToolChoice(), []
        for tool in self.tools or ():
            if tool.type in (None, "custom"):
                tools.append(Tool(tool.name, tool.description, tool.input_schema, tool.strict))
            elif str(tool.type).startswith(_SENT_UNASKED):
                notice_skipped("hosted tool", str(tool.type))
            else:
                reason = "is one of Anthropic's own: give tools that have an input_schema"
                raise ApiError(400, f"the tool of type {tool.type!r:.60} {reason}", "tools")
        names = {"none": [], "tool": [choice.name]}.get(choice.type, [tool.name for tool in tools])
        parallel = not (choice.disable_parallel_tool_use or choice.type == "tool")
        return Toolbox(tools, names, choice.type in ("any", "tool"), parallel)


def _messages_of(turn: Turn) -> list[Json]:
    """Returns a message for each tool's result, and one for the rest of the turn."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results: list[Json] = []
    own: Json = {"role": turn.role}
    parts: list[Part] = []
    for block in turn.content:
        if block.type == "tool_result":
            results.append(
                {"role": "tool", "tool_call_id": block.tool_use_id, "content": _result(block)}
            )
        elif block.type == "tool_use":
            function = {"name": block.name, "arguments": block.input or {}}
            own.setdefault("tool_calls", []).append({"id": block.id, "function": function})
        elif block.type == "thinking":
            own["reasoning_content"] = own.get("reasoning_content", "") + block.thinking
        elif block.type != "redacted_thinking":
            parts.append(block)
    own["content"] = _text_of(parts, "messages")
    return results if results and not parts else [*results, own]


def _result(block: ContentBlock) -> str:
    if isinstance(text := block.content or "", list):
        text = "\n".join(map(_in_words, text))
    return f"Error: {text}" if block.is_error else text


def _in_words(part: Part) -> str:
    if part.type == "tool_reference":
        return f"You can now call {part.tool_name}."
    return part.text if part.type == "text" else left_out(part.type)


def _text_of(parts: list[Part], field: str) -> str:
    for kind in (part.type for part in parts if part.type != "text"):
        raise ApiError(400, f"a block of type {kind!r:.40} is not supported, only text", field)
    return "\n".join(part.text for part in parts)
