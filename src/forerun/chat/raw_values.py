"""Decides what an argument is, in a form that writes strings without quotes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forerun.chat.tools import Tool
from forerun.sampling.response_format import KEYWORDS, Schema
from forerun.sampling.schemas import KEYWORDS_OF, alternatives, kinds_of, values_of

_UNCHECKED_IN_TEXT = {"pattern", "format", "not", "if"}


@dataclass(frozen=True)
class RawValue:
    """A text that spells a value of one of the `others` is that value, and else it is a string."""

    strings: list[Schema]  # none if the value is always a literal, which puts a string in quotes
    others: list[Schema]  # each has one type

    @property
    def other_kinds(self) -> set[str]:
        return {option["type"] for option in self.others}


class RawValues:
    """Gives the value of each of a tool's keys. It works out each once, since a union may have
    thousands of keys, and the same key in each of its objects."""

    def __init__(self, tool: Tool) -> None:
        self._root, self._strict = tool.schema, tool.strict
        self._known: dict[str | None, RawValue] = {}

    def of(self, key: str | None) -> RawValue:
        """None stands for any key that the schema does not list."""
        key = key if key in self._schemas else None
        if key not in self._known:
            self._known[key] = self._value(self._schemas[key])
        return self._known[key]

    @cached_property
    def _schemas(self) -> dict[str | None, list[Any]]:
        objects = alternatives(self._root, self._root)
        by_key: dict[str | None, list[Any]] = {}
        for each in objects:
            for key, schema in _properties(each).items():
                by_key.setdefault(key, []).append(schema)
        return by_key | {None: [each.get("additionalProperties", True) for each in objects]}

    def _value(self, schemas: list[Any]) -> RawValue:
        options = alternatives(self._root, {"anyOf": schemas})
        strings = [option for option in options if "string" in kinds_of(option)]
        if self._strict and any(option.keys() & _UNCHECKED_IN_TEXT for option in strings):
            return RawValue([], [])
        others = [_only(kind, o) for o in options for kind in sorted(kinds_of(o) - {"string"})]
        return RawValue(strings, others)


def _properties(schema: Schema) -> Mapping[Any, Any]:
    return own if isinstance(own := schema.get("properties"), Mapping) else {}


def _only(kind: str, schema: Schema) -> Schema:
    irrelevant = set().union(*KEYWORDS_OF.values()) - KEYWORDS_OF[kind]
    own = {key: schema[key] for key in schema if key in KEYWORDS and key not in irrelevant}
    own |= {} if (values := values_of(schema)) is None else {"enum": values}
    return own | {"type": kind}
