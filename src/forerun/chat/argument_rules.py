"""Writes the grammar of a tool's arguments, in the notation of the model's form of call."""

import json
import re
from collections.abc import Collection
from functools import partial
from typing import Any

from forerun.chat.form_rules import rule_of
from forerun.chat.raw_values import RawValue, RawValues
from forerun.chat.tools import Tool
from forerun.common.errors import ForerunError
from forerun.sampling.grammar import marker_rule, text_without, up_to
from forerun.sampling.json_rules import Layout, Writer, json_rules
from forerun.sampling.response_format import Schema
from forerun.sampling.schemas import mapped, values_of
from forerun.tokenizer.call_forms import BARE_KEY, JSON, CallForm, argument_key
from forerun.tokenizer.tokenizer import Tokenizer

_PYTHONS = {"true": "True", "false": "False", "null": "None"}
# llguidance enforces these only in JSON, which a model should not be made to write in their stead.
_OF_JSON_STRINGS = {"pattern", "format"}
_OF_JSON_OBJECTS = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_STARTS = {
    "object": r"\{",
    "array": r"\[",
    "number": r"[-0-9]",
    "integer": r"[-0-9]",
    "boolean": "[TtFf]",
}


def argument_rules(name: str, tool: Tool, tokenizer: Tokenizer) -> str:
    """Defines `name` as the arguments. Only a strict tool fails for what cannot be enforced."""
    form, strict, schema = tokenizer.tool_use.form, bool(tool.strict), tool.schema
    if (form.raw or form.notation.quote) and not strict:
        dropped = _OF_JSON_STRINGS | (_OF_JSON_OBJECTS if form.notation.quote else set())
        schema = mapped(schema, partial(_without, dropped))
    writer = Writer if form.notation == JSON else partial(_FormWriter, form, tokenizer, tool)
    try:
        return json_rules(
            name, schema, f"the schema of {tool.name}", strict, writer, not form.argument
        )
    except ForerunError as error:
        raise ForerunError(str(error), "tools") from None


def _without(keywords: set[str], schema: Schema) -> Schema:
    if "patternProperties" in keywords & schema.keys():  # the keys that it allowed stay allowed
        keywords = keywords | {"additionalProperties"}
    return {key: value for key, value in schema.items() if key not in keywords}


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
        self._form, self._tokenizer, self._raw_values = form, tokenizer, RawValues(tool)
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
        own = self._bare_key(listed) if key is None else json.dumps(argument_key(key))
        start = rule_of(lead, self._tokenizer, key=own) + ' "\\n"' * (lead != before)
        if self._form.raw and (value := self._raw_values.of(key)).strings:
            return f"{start} ({self._raw_value(value, end, newline=end != after)})"
        return f"{start} {self.rule(schema)} {rule_of(after, self._tokenizer)}"

    def _raw_value(self, value: RawValue, end: str, newline: bool) -> str:
        """Returns the rule for a value whose strings have no quotes, and for the `end` after it."""
        listed_texts = (values_of(option) for option in value.strings)
        ways = [json.dumps(v) for own in listed_texts for v in own or () if isinstance(v, str)]
        texts = [option for option in value.strings if values_of(option) is None]
        low, high = _lengths(texts)
        # Free text can spell any other value. But then nothing would hold that to its schema.
        is_free = bool(texts) and not low and high is None
        others = [o for o in value.others if not is_free or (self._ordered and len(o) > 1)]
        others = [option for option in others if self._satisfiable(option)]
        ways += map(self.rule, others)
        ending = '"\\n"? ' * newline + rule_of(end, self._tokenizer)  # a space would be text
        rules = [f"({' | '.join(ways)}) {ending}"] if ways else []
        if texts:
            starts = {_STARTS.get(o["type"]) for o in others if self._ordered and len(o) > 1}
            rules.append(self._text_up_to(end, texts, newline, sorted(filter(None, starts))))
        return " | ".join(rules)

    def _text_up_to(
        self,
        marker: str,
        options: list[Schema],
        newline: bool = False,
        not_first: Collection[str] = (),
    ) -> str:
        (low, high), name, text = _lengths(options), self._new_name(), text_without(marker)
        if low or high is not None:
            text += f" & /(?s:.{{{low},{'' if high is None else high}}})" + r"\n" * newline + "/"
        text += "".join(rf" & ~/\s*{first}(?s:.*)/" for first in not_first)
        rule = marker_rule(marker, self._tokenizer)
        self.lines += [f"{name.upper()}: {text}", up_to(name, name.upper(), rule)]
        return name

    def _bare_key(self, listed: Collection[str], pattern: str = BARE_KEY) -> str:
        name = self._new_name().upper()
        others = f" & ~({' | '.join(map(json.dumps, listed))})" if listed else ""
        self.lines.append(f"{name}: /{pattern}/{others}")
        return name

    def _key(self, key: str) -> str:
        is_bare = self._quote and re.fullmatch(BARE_KEY, key)
        return json.dumps(key) if is_bare else self._constant(key)

    def _other_key(self, listed: Collection[str]) -> str:
        if self._quote:
            quoted = self._bare_key(listed, r"[^<\n]+")
            return f"{self._bare_key(listed)} | {self._quote} {quoted} {self._quote}"
        name = self._new_name().upper()
        others = "".join(f" & ~{json.dumps(repr(key))}" for key in listed)
        self.lines.append(f"{name}: /'[^'\\\\\\n]*'/{others}")
        return f"{name} | {super()._other_key(listed)}"

    def _string(self, schema: Schema) -> str:
        if self._quote:
            return f"{self._quote} {self._text_up_to(self._form.notation.quote, [schema])}"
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


def _lengths(options: list[Schema]) -> tuple[int, int | None]:
    """Returns the least and the most characters that any of these strings may have."""
    lows, highs = (
        [int(n) if isinstance(n := o.get(key), int | float) and n >= 0 else None for o in options]
        for key in ("minLength", "maxLength")
    )
    least = min((n or 0 for n in lows), default=0)
    most = None if None in highs else max((n or 0 for n in highs), default=None)
    return least, most
