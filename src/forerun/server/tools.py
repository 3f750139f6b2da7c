"""Tool calls: how a model is told of its tools, and the grammar that its calls are held to."""

import json
import re
from dataclasses import dataclass

from forerun.common.errors import ForerunError
from forerun.sampling.grammar import (
    ANYTHING,
    SPACE,
    Syntax,
    marker_rule,
    text_without,
)
from forerun.sampling.json_rules import answer_rules, json_rules
from forerun.sampling.response_format import ANY_OBJECT, Format, Schema, checked_schema
from forerun.server.errors import ApiError
from forerun.server.protocol import ChatBody, Function, Json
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
    """A call is `opening`, then {"name": ..., `key`: {...}}, then `closing`."""

    opening: str
    key: str
    closing: str
    in_template: bool = True  # or else we describe the tools ourselves

    def heads(self, name: str) -> list[str]:
        """What comes before the arguments. With no opening, only that tells a call from an answer,
        so the ways in which models stray from it are listed too."""
        usual = f'{{"name": "{name}", "{self.key}": '
        typed = f'{{"type": "function", {usual[1:]}'
        return [usual] if self.opening else [usual, typed, usual.replace(" ", "")]


QWEN = ToolCallFormat(CALL_OPENING, "arguments", CALL_CLOSING)
LLAMA = ToolCallFormat("", "parameters", "")  # the call is the whole reply
PROMPTED = ToolCallFormat(QWEN.opening, QWEN.key, QWEN.closing, in_template=False)

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it first


def form_for(tokenizer: Tokenizer | None) -> ToolCallFormat:
    """A template with some other form is not given the tools, since its calls could not be read."""
    source = tokenizer.template.source if tokenizer and tokenizer.template else ""
    if re.search(r"\btools\b", source):
        if QWEN.opening in source and "<function=" not in source:
            return QWEN
        if '"parameters": ' in source:
            return LLAMA
    return PROMPTED


@dataclass(frozen=True)
class Toolbox:
    form: ToolCallFormat
    offered: list[Function]
    callable: list[Function]
    required: bool
    parallel: bool

    @classmethod
    def of(cls, body: ChatBody, form: ToolCallFormat) -> "Toolbox":
        offered = [tool.function for tool in body.tools or ()]
        by_name = {function.name: function for function in offered}
        if len(by_name) < len(offered):
            raise ApiError(400, "two tools have the same name", "tools")
        checked_schema({name: f.parameters for name, f in by_name.items()}, "tools")
        mode, names = _choice(
            "auto" if body.tool_choice is None else body.tool_choice, list(by_name)
        )
        if (mode == "required" and not names) or not by_name.keys() >= set(names):
            raise ApiError(400, "tool_choice asks for a tool that tools lacks", "tool_choice")
        parallel = body.parallel_tool_calls is not False and mode != "named"
        chosen = [by_name[name] for name in dict.fromkeys(names)]
        return cls(form, offered if chosen else [], chosen, mode in ("required", "named"), parallel)

    def described(self) -> list[Json]:
        functions = (f.model_dump(exclude_none=True, exclude={"strict"}) for f in self.offered)
        return [{"type": "function", "function": function} for function in functions]

    def instructions(self) -> list[str]:
        """For the system message, where the template does not describe the tools."""
        if self.form.in_template or not self.offered:
            return []
        tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.described())
        return [_INSTRUCTIONS.format(tools=tools)]

    def syntax(self, tokenizer: Tokenizer, answer: Format | None) -> Syntax:
        """`answer` is what a reply without calls must fit."""
        form, rules = self.form, []
        for index, function in enumerate(self.callable):
            heads = " | ".join(map(json.dumps, form.heads(function.name)))
            rules.append(f'call_{index}: ({heads}) arguments_{index} "}}"')
            rules.append(self._arguments(f"arguments_{index}", function))
        rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(self.callable))))
        rules += self._tagged(tokenizer) if form.opening else self._bare(tokenizer)
        if self.required:
            rules.append("answer: calls")
        elif answer is not None:
            rules += ["answer: calls | json", answer_rules("json", answer)]
        else:
            rules.append("answer: TEXT | text_and_calls")
        return Syntax("\n".join(rules), "tools")

    def _tagged(self, tokenizer: Tokenizer) -> list[str]:
        opening, closing = (
            marker_rule(m, tokenizer) for m in (self.form.opening, self.form.closing)
        )
        more = f"({SPACE} {opening} body)*" if self.parallel else ""
        # Where the opening is text, the lexer must be told to stop at the first one.
        lead = f"lead: TEXT {opening}" if opening[0] == "<" else f"lead[lazy]: {ANYTHING} {opening}"
        return [
            f"body: {SPACE} call {SPACE} {closing}",
            f"calls: {opening} body {more}",
            f"text_and_calls: lead body {more}",
            lead,
            f"TEXT: {text_without(self.form.opening)}",
        ]

    def _bare(self, tokenizer: Tokenizer) -> list[str]:
        tag = tokenizer.token_id(_PYTHON_TAG)
        heads = (head for function in self.callable for head in self.form.heads(function.name))
        return [
            "calls: call" if tag is None else f"calls: <[{tag}]>? call",
            "text_and_calls: calls",
            f"TEXT: {ANYTHING} & ~(({' | '.join(map(json.dumps, heads))}) {ANYTHING})",
        ]

    def _arguments(self, name: str, function: Function) -> str:
        schema = {**ANY_OBJECT, **function.parameters} if function.parameters else _NO_ARGUMENTS
        lenient = not (self.required or function.strict)
        try:
            return json_rules(
                name, schema, f"the schema of {function.name}", bool(function.strict), lenient
            )
        except ForerunError as error:
            raise ApiError(400, str(error), "tools") from None


def _choice(choice: str | Json, names: list[str]) -> tuple[str, list[str]]:
    match choice:
        case str():
            return choice, [] if choice == "none" else names
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            return mode, [_name_in(tool) for tool in tools]
    return "named", [_name_in(choice)]


def _name_in(tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ApiError(400, "tool_choice must be none, auto, required or a function", "tool_choice")
