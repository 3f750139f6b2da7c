"""Walks JSON schemas, and asks llguidance which parts of one it can enforce."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from forerun.sampling.response_format import KEYWORDS, Schema

# White space is fixed, since a small model that is free to write it may never stop.
_SETTINGS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
KEYWORDS_OF: dict[str, set[str]] = {
    "object": {"properties", "required", "additionalProperties", "minProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
KEYWORDS_OF["integer"] = KEYWORDS_OF["number"]
_MOST_STEPS = 2048
_STRUCTURE = {"type", "properties", "required", "items", "$ref", "$defs", "definitions", "anyOf"}

# Keywords that hold schemas: one, several, or several by name.
_ONE = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_SEVERAL = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}


def reason_in(error: str) -> str:
    """Returns llguidance's error without its position in the grammar, which the user never saw."""
    if re.search("Current row has|[Tt]oo many|too (big|complex)|fuel", error):
        return "it offers too many choices at one place: give fewer properties or simpler patterns"
    if "NoExtensionBias" in error:
        return "no value fits it, as when a reference leads only to itself"
    words = re.split(r"\n +\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", error))[0].split()
    return " ".join(words)[:300]


def compiled(schema: Schema, lenient: bool) -> str:
    settings = _SETTINGS | {"lenient": lenient, "coerce_one_of": lenient}
    if schema.keys() & {"pattern", "format"}:  # there \u could only spell a control character
        settings["json_allowed_escapes"] = 'nrbtf\\"'
    return f"%json {json.dumps({**schema, 'x-guidance': settings})}"


def fault_in(schema: Schema, lenient: bool = True) -> str | None:
    return fault_in_rules("it", f"it: {compiled(schema, lenient)}")


def fault_in_rules(name: str, rules: str) -> str | None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {name}\n{rules}")
    return reason_in(messages[0]) if failed else None


def keywords_of(schema: Schema) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key in KEYWORDS}


def mapped(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Returns a copy with `change` applied to every subschema, the innermost first."""
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _SEVERAL and isinstance(value, list):
            copy[key] = [mapped(inner, change) for inner in value]
        elif key in _NAMED and isinstance(value, Mapping):
            copy[key] = {name: mapped(inner, change) for name, inner in value.items()}
        elif key in _ONE:
            copy[key] = mapped(value, change)
    return change(copy)


def enforceable(root: Schema) -> Schema:
    """Drops the keywords that llguidance refuses, or failing that all but the keys and types."""

    def is_enforceable(key: str, schema: Schema) -> bool:
        value = schema[key]
        if key == "$ref":
            return resolved(root, value) is not None
        if key == "patternProperties" and isinstance(value, Mapping):
            return not fault_in({key: dict.fromkeys(value, True)})
        if key in _SEVERAL | _NAMED and isinstance(value, Mapping | list):
            return True
        if key in _ONE and isinstance(value, Mapping):  # what it holds is judged by itself
            value = {"type": "string"}
        return key not in KEYWORDS or not fault_in({key: value}, lenient=False)

    def pruned(schema: Schema) -> Schema:
        dropped = {key for key in schema if not is_enforceable(key, schema)}
        if "patternProperties" in dropped:  # the keys that it allowed must stay allowed
            dropped.add("additionalProperties")
        rest = {key: value for key, value in schema.items() if key not in dropped}
        return structure(rest) if '"$ref"' not in json.dumps(rest) and fault_in(rest) else rest

    def structure(schema: Schema) -> Schema:
        return {key: value for key, value in schema.items() if key in _STRUCTURE}

    each_keyword: Schema = mapped(root, pruned)
    candidates: list[Schema] = [each_keyword, mapped(each_keyword, structure)]
    required = {"type": "object", "required": each_keyword.get("required", [])}
    return next((schema for schema in candidates if not fault_in(schema)), required)


def resolved(root: Schema, reference: Any) -> Any:
    """Returns the part of `root` that a `$ref` points to, or None if it points elsewhere."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        places = dict(enumerate(found)) if isinstance(found, list) else found
        if not isinstance(places, Mapping):
            return None
        step = step.replace("~1", "/").replace("~0", "~")
        found = next((value for key, value in places.items() if str(key) == step), None)
    return found


def alternatives(root: Schema, schema: Any) -> list[Schema]:
    """Returns the schemas of which a value must fit one, with references followed and `allOf`
    merged. Where parts disagree on more than types, values, lengths and keys, the last holds."""
    found: list[Schema] = []
    unread: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # what is merged, and what is not yet
    for _ in range(_MOST_STEPS):  # references may form a circle
        if not unread:
            break
        merged, parts = unread.pop()
        if not parts:
            found.append(merged)
            continue
        *parts, own = parts
        if not isinstance(own, Mapping):
            unread += [] if own is False else [(merged, parts)]
            continue
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in own), "")
        rest = {other: value for other, value in own.items() if other != key}
        inner = [resolved(root, own[key])] if key == "$ref" else own.get(key)
        if not key:
            unread.append((_joined(merged, own), parts))
        elif key == "allOf" or not isinstance(inner, list):
            unread.append((merged, [*parts, rest, *(inner if isinstance(inner, list) else ())]))
        else:
            unread += [(merged, [*parts, rest, part]) for part in reversed(inner)]
    return found


def _joined(one: Schema, other: Schema) -> Schema:
    both = {**one, **other}
    if "type" in one and "type" in other:
        both["type"] = sorted(kinds_of(one) & kinds_of(other))
    if (ours := values_of(one)) is not None and (theirs := values_of(other)) is not None:
        both = {k: v for k, v in both.items() if k != "const"}
        both["enum"] = [value for value in ours if value in theirs]
    for key, tighter in (("minLength", max), ("maxLength", min)):
        if type(one.get(key)) is type(other.get(key)) is int:
            both[key] = tighter(one[key], other[key])
    first, second = one.get("properties"), other.get("properties")
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
        both["properties"] = {**first, **second, **shared}
    return both


def values_of(schema: Schema) -> list[Any] | None:
    """Returns the only values that a schema allows, if it lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def kinds_of(schema: Schema) -> set[str]:
    """Returns the types that a schema without alternatives allows. A number may be an integer."""
    given = schema.get("type", [*KEYWORDS_OF])
    kinds = {
        kind for kind in KEYWORDS_OF if kind in (given if isinstance(given, list) else [given])
    }
    if not (kinds or given == []):  # a type that JSON lacks
        kinds = {*KEYWORDS_OF}
    kinds |= {"integer"} if "number" in kinds else set()
    values = values_of(schema)
    return kinds if values is None else kinds & set().union(*map(kind_of, values))


def kind_of(value: Any) -> set[str]:
    """Returns the types that a JSON value has."""
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", float: "number"}
    return {"integer", "number"} if type(value) is int else {kinds.get(type(value), "null")}
