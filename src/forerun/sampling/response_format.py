"""Parses the `response_format` option, and enforces the limits on JSON schemas."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.common.errors import ForerunError
from forerun.common.textfiles import deeper_than

MAX_SCHEMA_BYTES = 100_000
MAX_SCHEMA_DEPTH = 64

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}

# The keywords that constrain a value. Any other key is a comment, or unknown.
KEYWORDS = frozenset(
    """type enum const $ref $dynamicRef allOf anyOf oneOf not if then else properties required
    additionalProperties patternProperties propertyNames minProperties maxProperties dependencies
    dependentRequired dependentSchemas unevaluatedProperties items prefixItems additionalItems
    contains minContains maxContains minItems maxItems uniqueItems unevaluatedItems minLength
    maxLength pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf""".split()  # noqa: SIM905
)

# The keys under which OpenAI's, Anthropic's and llama.cpp's APIs put a schema or another wrapper.
_WRAPPERS = ("response_format", "json_schema", "schema", "function", "parameters", "input_schema")
_LABELS = {"type", "name", "description", "strict"}


@dataclass(frozen=True)
class Format:
    schema: Schema
    strict: bool = False  # its keys come in the schema's order

    @property
    def instructions(self) -> list[str]:
        """Returns the text that shows a chat model the schema, which a mask cannot explain."""
        if self.schema == ANY_OBJECT:
            return []
        return [
            "Your reply must be JSON data that fits the schema below. Write only the values that "
            "it asks for, and not the schema.\n"
            + json.dumps(_without_idle_titles(self.schema), ensure_ascii=False)
        ]


def _without_idle_titles(value: Any, key: str | None = None) -> Any:
    """Drops the titles that Pydantic derives from names, since small models copy them."""
    if not isinstance(value, Mapping):
        return value
    idle = ("title", value.get("title") if key is None else key.replace("_", " ").title())
    return {k: _without_idle_titles(v, str(k)) for k, v in value.items() if (k, v) != idle}


def format_of(response_format: Mapping[str, Any] | None) -> Format | None:
    """Returns the format of a bare or wrapped schema, or None for free text."""
    if response_format is None:
        return None
    if deeper_than(response_format, MAX_SCHEMA_DEPTH + len(_WRAPPERS)):
        checked_schema(response_format, "response_format")
    given, strict, key = response_format, False, None
    while not _is_schema(given):
        strict = strict or given.get("strict") is True
        inner = [name for name in _WRAPPERS if isinstance(given.get(name), Mapping)]
        # A schema under an unknown key must be refused, or it would silently go unenforced.
        unknown = given.get("schema") is not None or (
            given.get("type") != "text" and any(isinstance(v, Mapping) for v in given.values())
        )
        if len(inner) == 1 and given.get("type") != "text":
            given = given[key := inner[0]]
        elif not given and key == "schema":
            break  # it allows any value
        elif not unknown and given.get("type") == "text":
            return None
        elif not unknown and (
            given.get("type") == "json_object" or (key == "json_schema" and given.keys() <= _LABELS)
        ):
            return Format(ANY_OBJECT)
        else:
            raise ForerunError(
                'response_format has no JSON schema: give one, with keywords such as "type" and '
                '"properties", or {"type": "json_schema", "json_schema": {"schema": {...}}}, '
                '{"type": "json_object"} or {"type": "text"}',
                option="response_format",
            )
    return Format(checked_schema(given, "response_format"), strict)


def _is_schema(given: Mapping[str, Any]) -> bool:
    kinds = ("object", "array", "string", "number", "integer", "boolean", "null")
    if isinstance(kind := given.get("type"), str | Mapping):
        return kind in kinds
    return bool(given.keys() & KEYWORDS) and not isinstance(given.get("format"), Mapping)


def checked_schema(schema: Schema, option: str, subject: str = "") -> Schema:
    if deeper_than(schema, MAX_SCHEMA_DEPTH):
        problem = f"is nested deeper than the limit of {MAX_SCHEMA_DEPTH}"
    else:
        try:
            if len(json.dumps(schema, allow_nan=False)) <= MAX_SCHEMA_BYTES:
                return schema
            problem = f"is larger than the limit of {MAX_SCHEMA_BYTES} bytes"
        except (TypeError, ValueError):
            problem = "holds a value that JSON lacks"
    raise ForerunError(f"{subject or f'the schema in {option}'} {problem}", option=option)
