"""The `response_format` option, which has OpenAI's shape, and the limits on JSON schemas."""

import json
from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.textfiles import deeper_than

MAX_SCHEMA_BYTES = 100_000
MAX_SCHEMA_DEPTH = 64

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
_LABELS = {"name", "description", "strict"}


def schema_of(response_format: Mapping[str, Any]) -> Schema | None:
    """None for free text."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return checked_schema(schema, "response_format")
        case {"type": "json_schema", "json_schema": {**named}} if named.keys() <= _LABELS:
            return ANY_OBJECT
    raise ForerunError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}',
        option="response_format",
    )


def checked_schema(schema: Schema, option: str) -> Schema:
    if deeper_than(schema, MAX_SCHEMA_DEPTH):
        problem = f"is nested deeper than the limit of {MAX_SCHEMA_DEPTH}"
    else:
        try:
            if len(json.dumps(schema, allow_nan=False)) <= MAX_SCHEMA_BYTES:
                return schema
            problem = f"is larger than the limit of {MAX_SCHEMA_BYTES} bytes"
        except (TypeError, ValueError):
            problem = "holds a value that JSON lacks"
    raise ForerunError(f"the schema in {option} {problem}", option=option)
