"""Writes the grammar of a tool's arguments, in the notation of the model's form of call."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from forerun.chat.form_rules import rule_of
from forerun.chat.tools import Tool
from forerun.common.errors import ForerunError
from forerun.sampling.grammar import marker_rule, text_without, up_to
from forerun.sampling.json_rules import Layout, Writer, json_rules
from forerun.sampling.response_format import Schema
from forerun.sampling.schemas import alternatives, kinds_of, mapped
from forerun.tokenizer.call_forms import BARE_KEY, JSON, CallForm
from forerun.tokenizer.tokenizer import Tokenizer

_PYTHONS = {"true": "True", "false": "False", "null": "None"}
_OF_JSON_STRINGS = {"pattern", "format"}  # llguidance enforces these between JSON's quotes only


def argument_rules(name: str, tool: Tool, tokenizer: Tokenizer) -> str:
    """Defines `name` as the arguments. Only a strict tool fails for what cannot be enforced."""
    form, strict, schema = tokenizer.tool_use.form, bool(tool.strict), tool.schema
    if (form.raw or form.notation.quote) and not strict:
        schema = mapped(schema, lambda own: {k: own[k] for k in own if k not in _OF_JSON_STRINGS})
    writer = Writer if form.notation == JSON else partial(_FormWriter, form, tokenizer, tool)
    try:
        return json_rules(
            name, schema, f"the schema of {tool.name}", strict, writer, not form.argument
        )
    except ForerunError as error:
        raise ForerunError(str(error), "tools") from None


@dataclass(frozen=True)
class RawValue:
    """What an argument may be, in a form that writes strings without quotes."""

    is_text: bool  # False if it is always a literal, which puts a string in quotes
    other_kinds: frozenset[str] = frozenset()  # a text that spells one of these is one

    @classmethod
    def of(cls, tool: Tool, key: str | None) -> "RawValue":
        options = _options_for(tool, key)
        kinds = {kind for option in options for kind in kinds_of(option)}
        # A text is not checked against any of these, so a strict tool cannot take one for them.
        checked = _OF_JSON_STRINGS | {"minimum", "maximum", "items", "properties", "multipleOf"}
        checked |= {"exclusiveMinimum", "exclusiveMaximum", "additionalProperties", "allOf"}
        is_text = "string" in kinds and not (
            tool.strict and any(o.keys() & checked for o in options)
        )
        return cls(is_text, frozenset(kinds - {"string"}))


def _options_for(tool: Tool, key: str | None) -> list[Schema]:
    root = tool.schema
    objects = alternatives(root, root)
    listed = [o["properties"][key] for o in objects if key in _mapping(o.get("properties"))]
    schemas = listed or [o.get("additionalProperties", True) for o in objects]
    return [option for schema in schemas for option in alternatives(root, schema)]


def _mapping(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}


class _FormWriter(Writer):
    """Spells values in a notation other than JSON, and the arguments one by one if need be."""

    def __init__(
        self,
        form: CallForm,
        tokenizer: Tokenizer,
        tool: Tool,
        prefix: str,
        root: Schema,
        strict: bool,
    ) -> None:
        super().__init__(prefix, root, strict)
        self._form, self._tokenizer, self._tool = form, tokenizer, tool
        self._comma, self._colon = map(json.dumps, (form.notation.comma, form.notation.colon))
        self._quote = form.notation.quote and marker_rule(form.notation.quote, tokenizer)

    def start(self) -> str:
        if not self._form.argument:
            return super().start()
        layout = Layout('""', json.dumps(self._form.separator), '""', self._argument)
        return self._objects(self._root, layout)

    def _argument(self, key: str | None, listed: Collection[str], schema: Any) -> str:
        before, after = self._form.argument.split("$value")
        lead, end = before.removesuffix("\n"), after.removeprefix("\n")
        # One lexeme for the key, or the lexer could not tell a listed key from another.
        own = self._bare_key(listed) if key is None else json.dumps(self._argument_key(key))
        start = rule_of(lead, self._tokenizer, key=own) + ' "\\n"' * (lead != before)
        ending = rule_of(after, self._tokenizer)
        if not (self._form.raw and (value := RawValue.of(self._tool, key)).is_text):
            return f"{start} {self.rule(schema)} {ending}"
        options = [o for o in _options_for(self._tool, key) if kinds_of(o)]
        if all(o.keys() & {"const", "enum"} or kinds_of(o) == {"null"} for o in options):
            values = [v for o in options for v in _mapping(o).get("enum", [o.get("const")])]
            texts = [json.dumps(v) if isinstance(v, str) else self._constant(v) for v in values]
            return (
                f"{start} ({' | '.join(texts)}) "
                + '"\\n"? ' * (end != after)
                + rule_of(end, self._tokenizer)
            )
        limits = options[0] if len(options) == 1 and not value.other_kinds else {}
        return f"{start} {self._text_up_to(end, limits, newline=end != after)}"

    def _argument_key(self, key: str) -> str:
        return key if self._form.raw or re.fullmatch(BARE_KEY, key) else json.dumps(key)

    def _text_up_to(self, marker: str, schema: Schema, newline: bool = False) -> str:
        low, high = int(schema.get("minLength", 0)), schema.get("maxLength")
        name, text = self._new_name(), text_without(marker)
        if low or high is not None:
            most = "" if high is None else int(high)
            text += f" & /(?s:.{{{low},{most}}})" + r"\n" * newline + "/"
        rule = marker_rule(marker, self._tokenizer)
        self.lines += [f"{name.upper()}: {text}", up_to(name, name.upper(), rule)]
        return name

    def _bare_key(self, listed: Collection[str]) -> str:
        name = self._new_name().upper()
        others = f" & ~({' | '.join(map(json.dumps, listed))})" if listed else ""
        self.lines.append(f"{name}: /[A-Za-z0-9_$@.-]+/{others}")
        return name

    def _key(self, key: str) -> str:
        is_bare = self._quote and re.fullmatch(BARE_KEY, key)
        return json.dumps(key) if is_bare else self._constant(key)

    def _other_key(self, listed: Collection[str]) -> str:
        if self._quote:
            return self._bare_key(listed)
        name = self._new_name().upper()
        others = "".join(f" & ~{json.dumps(repr(key))}" for key in listed)
        self.lines.append(f"{name}: /'[^'\\\\\\n]*'/{others}")
        return f"{name} | {super()._other_key(listed)}"

    def _string(self, schema: Schema) -> str:
        if self._quote:
            return f"{self._quote} {self._text_up_to(self._form.notation.quote, schema)}"
        low, high = int(schema.get("minLength", 0)), schema.get("maxLength")
        count = f"{{{low},{'' if high is None else int(high)}}}"
        escape = r"""\\(["'\\nrtbf]|u([0-9a-cA-CeEfF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})"""
        pythons = [rf"/{quote}([^{quote}\\]|{escape}){count}{quote}/" for quote in "'\""]
        return " | ".join([super()._string(schema), *pythons])

    def _delegated(self, schema: Schema) -> str:
        if schema.keys() & {"const", "enum"}:
            values = schema.get("enum", [schema.get("const")])
            fitting = [v for v in values if self._satisfiable({"allOf": [schema, {"const": v}]})]
        else:
            literals: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
            fitting = literals.get(str(schema.get("type")), []) if len(schema) == 1 else []
        if fitting and not any(isinstance(value, dict | list) for value in fitting):
            return " | ".join(map(self._constant, fitting))
        options = self._options(dict(schema))
        return " | ".join(map(self.rule, options)) if options else super()._delegated(schema)

    def _constant(self, value: Any) -> str:
        if self._quote and isinstance(value, str):
            return f"{self._quote} {json.dumps(value)} {self._quote}"
        spelt = json.dumps(value, ensure_ascii=False)
        is_plain = isinstance(value, str) and value.isprintable()
        others = [repr(value)] if is_plain else [_PYTHONS.get(spelt, spelt)]
        return " | ".join(map(json.dumps, dict.fromkeys([spelt, *others])))
