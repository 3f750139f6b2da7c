"""Defines the tools of a chat, and tells the model of them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forerun.common.errors import ForerunError
from forerun.sampling.response_format import ANY_OBJECT, Schema, checked_schema
from forerun.tokenizer.call_forms import CallForm

_NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}
_EXAMPLE = {"function": {"name": "function_name", "arguments": {"argument_name": "value"}}}
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments in this form:
{example}
When you have been given a function's result, or need none, answer in plain words."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    @property
    def schema(self) -> Schema:
        return {**self.parameters, **ANY_OBJECT} if self.parameters else _NO_ARGUMENTS


@dataclass(frozen=True)
class Toolbox:
    """The tools that the model is told of, and the rules for calling them."""

    tools: Sequence[Tool] = ()
    names: Sequence[str] = ()  # of those that may be called
    required: bool = False  # the reply must be a call
    parallel: bool = True  # it may have several

    def __post_init__(self) -> None:
        schemas = {tool.name: tool.parameters for tool in self.tools}
        if len(schemas) < len(self.tools):
            raise ForerunError("two tools have the same name", "tools")
        checked_schema(schemas, "tools")
        if (self.required and not self.names) or not schemas.keys() >= set(self.names):
            raise ForerunError("tool_choice asks for a tool that tools lacks", "tool_choice")

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if tool.name in self.names]

    def described(self) -> list[dict[str, Any]]:
        """Returns the tools in the shape that chat templates expect."""
        shown = (vars(replace(tool, strict=None)).items() for tool in self.tools)
        functions = ({key: value for key, value in items if value is not None} for items in shown)
        return [{"type": "function", "function": function} for function in functions]

    def instructions(self, form: CallForm, control: Callable[[str], str]) -> str:
        """Returns text for the system message, for a template that does not list tools."""
        tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.described())
        return _INSTRUCTIONS.format(tools=tools, example=form.written([_EXAMPLE], control))
