"""OpenAI's messages, as a chat template wants them."""

import json
from typing import Any

from forerun.errors import ForerunError
from forerun.server.bodies import Json, Message, text_of
from forerun.server.tools import Form, Toolbox
from forerun.textfiles import parse_json

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments in this form:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>
When you have been given a function's result, or need none, answer in plain words."""


def for_template(messages: list[Message], toolbox: Toolbox) -> list[Json]:
    converted = [_converted(message) for message in messages]
    if toolbox.form.in_template:
        return converted
    plain: list[Json] = []
    for previous, message in zip([{}, *converted], converted, strict=False):
        role, content = _in_words(message, toolbox.form)
        if previous.get("role") == message["role"] == "tool":  # some templates insist on turns
            plain[-1]["content"] += f"\n{content}"
        else:
            plain.append({**message, "role": role, "content": content})
            plain[-1].pop("tool_calls", None)
    if toolbox.offered:
        tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in toolbox.described())
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        system = "\n\n".join([*own, _INSTRUCTIONS.format(tools=tools)])
        plain.insert(0, {"role": "system", "content": system})
    return plain


def _converted(message: Message) -> Json:
    role = "system" if message.role == "developer" else message.role
    fields = message.model_dump(exclude_none=True, exclude={"content", "tool_calls"})
    if message.tool_calls:
        fields["tool_calls"] = [call.model_dump() for call in message.tool_calls]
        for function in (call["function"] for call in fields["tool_calls"]):
            function["arguments"] = _parsed(function["arguments"])
    return fields | {"role": role, "content": text_of(message.content)}


def _parsed(arguments: str) -> Any:
    """Templates write the arguments as JSON themselves. A call that was cut short stays text."""
    try:
        return parse_json(arguments or "{}", "arguments")
    except ForerunError:
        return arguments


def _in_words(message: Json, form: Form) -> tuple[str, str]:
    if message["role"] == "tool":
        return "user", f"The function's result: {message['content']}"
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        try:
            written = json.dumps(call["function"], ensure_ascii=False)
        except RecursionError:
            raise ForerunError(
                "a tool call's arguments are nested too deeply", "messages"
            ) from None
        parts.append(f"{form.opening}\n{written}\n{form.closing}")
    return message["role"], "\n".join(parts)
