"""Describes tools to a model, and builds the grammar that its tool calls must follow."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from forerun.common.errors import ForerunError
from forerun.sampling.grammar import ANYTHING, SPACE, Syntax, marker_rule, text_without, up_to
from forerun.sampling.json_rules import answer_rules, json_rules
from forerun.sampling.response_format import ANY_OBJECT, Format, Schema, checked_schema
from forerun.tokenizer.messages import CALL_CLOSING, CALL_OPENING
from forerun.tokenizer.tokenizer import Tokenizer

_NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments in this form:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>
When you have been given a function's result, or need none, answer in plain words."""


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes a call: `opening`, then {"name": ..., `key`: {...}}, then `closing`."""

    in_template: str  # a regex that finds this form in a chat template; empty if we teach it
    key: str
    opening: str = ""  # without one, the call is the whole reply
    closing: str = ""
    prefix: str = ""  # a token that may come before such a call

    def heads(self, name: str) -> list[str]:
        """Returns the ways to write what precedes the arguments. With no opening, only that tells a
        call from an answer, so the ways in which models stray from it are listed too."""
        usual = f'{{"name": "{name}", "{self.key}": '
        typed = f'{{"type": "function", {usual[1:]}'
        return [usual] if self.opening else [usual, typed, usual.replace(" ", "")]


QWEN = ToolCallFormat(r"\A(?!.*<function=).*<tool_call>", "arguments", CALL_OPENING, CALL_CLOSING)
LLAMA = ToolCallFormat('"parameters": ', "parameters", prefix="<|python_tag|>")
PROMPTED = replace(QWEN, in_template="")


def form_for(tokenizer: Tokenizer | None) -> ToolCallFormat:
    """Returns the chat template's form, or our own if its calls could not be parsed."""
    source = tokenizer.template.source if tokenizer and tokenizer.template else ""
    forms = (QWEN, LLAMA) if re.search(r"\btools\b", source) else ()
    return next((form for form in forms if re.search(form.in_template, source, re.S)), PROMPTED)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


@dataclass(frozen=True)
class Toolbox:
    """The tools that the model is told of, and the rules for calling them."""

    form: ToolCallFormat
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

    def described(self) -> list[dict[str, Any]]:
        """Returns the tools in the shape that chat templates expect."""
        shown = (vars(replace(tool, strict=None)).items() for tool in self.tools if self.names)
        functions = ({key: value for key, value in items if value is not None} for items in shown)
        return [{"type": "function", "function": function} for function in functions]

    def instructions(self) -> list[str]:
        """Returns text for the system message, for a template that does not describe tools."""
        tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.described())
        return [_INSTRUCTIONS.format(tools=tools)] if tools else []

    def syntax(self, tokenizer: Tokenizer, answer: Format | None) -> Syntax:
        """Returns the reply's grammar. `answer` is what a reply without calls must fit."""
        form, rules = self.form, []
        callable_tools = [tool for tool in self.tools if tool.name in self.names]
        for index, tool in enumerate(callable_tools):
            heads = " | ".join(map(json.dumps, form.heads(tool.name)))
            rules.append(f'call_{index}: ({heads}) arguments_{index} "}}"')
            rules.append(self._arguments(f"arguments_{index}", tool))
        rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(callable_tools))))
        rules += self._tagged(tokenizer) if form.opening else self._bare(tokenizer)
        if self.required:
            rules.append("answer: calls")
        elif answer is not None:
            rules += ["answer: calls | json", answer_rules("json", answer)]
        else:
            rules.append("answer: TEXT | text_and_calls")
        return Syntax("\n".join(rules), "tools")

    def _tagged(self, tokenizer: Tokenizer) -> list[str]:
        # Our instructions cannot hold a special token, so the model is shown its spelling as text.
        spelt = () if self.form.in_template else tokenizer.hidden.values()
        opening, closing = (
            json.dumps(marker) if marker in spelt else marker_rule(marker, tokenizer)
            for marker in (self.form.opening, self.form.closing)
        )
        more = f"({SPACE} {opening} body)*" if self.parallel else ""
        return [
            f"body: {SPACE} call {SPACE} {closing}",
            f"calls: {opening} body {more}",
            f"text_and_calls: lead body {more}",
            up_to("lead", "TEXT", opening),
            f"TEXT: {text_without(self.form.opening)}",
        ]

    def _bare(self, tokenizer: Tokenizer) -> list[str]:
        tag = tokenizer.token_id(self.form.prefix)
        heads = (head for name in self.names for head in self.form.heads(name))
        return [
            "calls: call" if tag is None else f"calls: <[{tag}]>? call",
            "text_and_calls: calls",
            f"TEXT: {ANYTHING} & ~(({' | '.join(map(json.dumps, heads))}) {ANYTHING})",
        ]

    def _arguments(self, name: str, tool: Tool) -> str:
        schema = {**ANY_OBJECT, **tool.parameters} if tool.parameters else _NO_ARGUMENTS
        strict, lenient = bool(tool.strict), not (self.required or tool.strict)
        try:
            return json_rules(name, schema, f"the schema of {tool.name}", strict, lenient)
        except ForerunError as error:
            raise ForerunError(str(error), "tools") from None
