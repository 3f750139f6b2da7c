"""Decides what an argument is, in a form that writes strings without quotes."""

from collections.abc import Mapping
from dataclasses import dataclass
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

    @classmethod
    def of(cls, tool: Tool, key: str | None) -> "RawValue":
        root = tool.schema
        objects = alternatives(root, root)
        listed = [o["properties"][key] for o in objects if key in _properties(o)]
        schemas = listed or [o.get("additionalProperties", True) for o in objects]
        options = alternatives(root, {"anyOf": schemas})
        strings = [option for option in options if "string" in kinds_of(option)]
        if tool.strict and any(option.keys() & _UNCHECKED_IN_TEXT for option in strings):
            return cls([], [])
        others = [_only(kind, o) for o in options for kind in sorted(kinds_of(o) - {"string"})]
        return cls(strings, others)

    @property
    def other_kinds(self) -> set[str]:
        return {option["type"] for option in self.others}


def _properties(schema: Schema) -> Mapping[Any, Any]:
    return own if isinstance(own := schema.get("properties"), Mapping) else {}


def _only(kind: str, schema: Schema) -> Schema:
    irrelevant = set().union(*KEYWORDS_OF.values()) - KEYWORDS_OF[kind]
    own = {key: schema[key] for key in schema if key in KEYWORDS and key not in irrelevant}
    own |= {} if (values := values_of(schema)) is None else {"enum": values}
    return own | {"type": kind}
