"""Translates a JSON schema into the rules of a grammar.

llguidance's own compiler fixes the order of an object's keys, so a model that skips ahead loses the
keys in between, and it lacks the escape `\\/`. So objects, arrays and plain strings are written out
here, and llguidance compiles the rest: numbers, patterns, constants and unusual keywords.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from forerun.common.errors import ForerunError
from forerun.sampling.response_format import KEYWORDS, Format, Schema

# White space is fixed, since a small model that is free to write it may never stop.
_SETTINGS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
_MOST_COMPILED = 2_000_000  # characters of subschemas that llguidance may compile for one schema
_BITS = 64  # the width of a rule's parameter, which has a bit for each key already written

_HEX = "[0-9a-fA-F]"
_PLAIN = r'[^"\\\x00-\x1F]|\\["\\\/bfnrt]'
_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_NOT_ASCII = (
    rf"00[89a-fA-F]{_HEX}|(0[1-9a-fA-F]|[1-9a-cA-CeEfF]{_HEX}|[dD][0-7]){_HEX}{{2}}|{_PAIR}"
)
_CHARACTER = rf"({_PLAIN}|\\u(00[0-7]{_HEX}|{_NOT_ASCII}))"
_KEY_CHARACTER = rf"({_PLAIN}|\\u({_NOT_ASCII}))"  # or a listed key could be spelled another way

_OF_TYPE = {
    "object": {"properties", "required", "additionalProperties", "minProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_OF_TYPE["integer"] = _OF_TYPE["number"]
_WRITTEN_OUT = {"type"}.union(*_OF_TYPE.values())
_STRUCTURE = {"type", "properties", "required", "items", "$ref", "$defs", "definitions", "anyOf"}

# Keywords that hold schemas: one, several, or several by name.
_ONE = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_SEVERAL = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}


def json_rules(name: str, schema: Schema, option: str, ordered: bool, lenient: bool) -> str:
    """Returns Lark rules that define `name` as the JSON that fits the schema.

    A keyword that cannot be enforced is skipped if `lenient`. Otherwise the error names `option`.
    """
    if fault := _fault_in(schema, lenient=False):
        if not lenient:
            raise ForerunError(f"{option} cannot be enforced: {fault}", option)
        schema = _enforceable(schema)
    with suppress(_TooIntricateError, RecursionError):
        writer = _Writer(name, schema, ordered, lenient)
        rules = "\n".join([f"{name}: {writer.rule(schema)}", *writer.lines])
        if not _fault_in_rules(name, rules):
            return rules
    return f"{name}: {_compiled(schema, lenient)}"


def answer_rules(name: str, answer: Format) -> str:
    return json_rules(name, answer.schema, "response_format", answer.strict, lenient=False)


def reason_in(error: str) -> str:
    """Returns llguidance's error without its position in the grammar, which the user never saw."""
    words = re.split(r"\n +\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", error))[0].split()
    return " ".join(words)[:300]


def _compiled(schema: Schema, lenient: bool) -> str:
    settings = _SETTINGS | {"lenient": lenient, "coerce_one_of": lenient}
    if schema.keys() & {"pattern", "format"}:  # there \u could only spell a control character
        settings["json_allowed_escapes"] = 'nrbtf\\"'
    return f"%json {json.dumps({**schema, 'x-guidance': settings})}"


def _fault_in(schema: Schema, lenient: bool = True) -> str | None:
    return _fault_in_rules("it", f"it: {_compiled(schema, lenient)}")


def _fault_in_rules(name: str, rules: str) -> str | None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {name}\n{rules}")
    return reason_in(messages[0]) if failed else None


def _keywords_of(schema: Schema) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key in KEYWORDS}


def _mapped(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Returns a copy with `change` applied to every subschema, the innermost first."""
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _SEVERAL and isinstance(value, list):
            copy[key] = [_mapped(inner, change) for inner in value]
        elif key in _NAMED and isinstance(value, Mapping):
            copy[key] = {name: _mapped(inner, change) for name, inner in value.items()}
        elif key in _ONE:
            copy[key] = _mapped(value, change)
    return change(copy)


def _enforceable(root: Schema) -> Schema:
    """Drops the keywords that llguidance refuses, or failing that all but the keys and types."""

    def is_enforceable(key: str, schema: Schema) -> bool:
        value = schema[key]
        if key == "$ref":
            return _resolved(root, value) is not None
        if key == "patternProperties" and isinstance(value, Mapping):
            return not _fault_in({key: dict.fromkeys(value, True)})
        if key in _SEVERAL | _NAMED and isinstance(value, Mapping | list):
            return True
        if key in _ONE and isinstance(value, Mapping):  # what it holds is judged by itself
            value = {"type": "string"}
        return key not in KEYWORDS or not _fault_in({key: value}, lenient=False)

    def pruned(schema: Schema) -> Schema:
        dropped = {key for key in schema if not is_enforceable(key, schema)}
        if "patternProperties" in dropped:  # the keys that it allowed must stay allowed
            dropped.add("additionalProperties")
        rest = {key: value for key, value in schema.items() if key not in dropped}
        return structure(rest) if '"$ref"' not in json.dumps(rest) and _fault_in(rest) else rest

    def structure(schema: Schema) -> Schema:
        return {key: value for key, value in schema.items() if key in _STRUCTURE}

    each_keyword: Schema = _mapped(root, pruned)
    candidates: list[Schema] = [each_keyword, _mapped(each_keyword, structure)]
    required = {"type": "object", "required": each_keyword.get("required", [])}
    return next((schema for schema in candidates if not _fault_in(schema)), required)


def _resolved(root: Schema, reference: Any) -> Any:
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


def _spellings(key: str) -> str:
    quoted = dict.fromkeys([json.dumps(key, ensure_ascii=False), json.dumps(key)])
    return " | ".join(map(json.dumps, quoted))


class _TooIntricateError(Exception):
    """Raised for a schema that `_Writer` cannot translate. llguidance then compiles all of it."""


def _require_plain_references(schema: Schema) -> Schema:
    """Raises for keywords that change how references resolve, which only llguidance follows."""
    if schema.get("$id") or schema.get("$anchor") or schema.get("$dynamicRef"):
        raise _TooIntricateError
    return schema


class _Writer:
    """Writes the rules for a schema that llguidance has already accepted as a whole."""

    def __init__(self, prefix: str, root: Schema, ordered: bool, lenient: bool) -> None:
        self.lines: list[str] = []
        self._prefix, self._root, self._ordered, self._lenient = prefix, root, ordered, lenient
        self._names: dict[str, str] = {}
        self._count = 0
        self._fits: dict[str, bool] = {}
        self._budget = _MOST_COMPILED
        _mapped({**root, "$id": None}, _require_plain_references)

    def rule(self, schema: Any) -> str:
        """Returns the name of the rule for this schema, and writes the rule if it is new."""
        schema = {} if schema is True else _keywords_of(schema)
        key = json.dumps(schema)
        if key not in self._names:
            name = self._names[key] = self._new_name()
            self.lines.append(f"{name}: {self._body(schema)}")
        return self._names[key]

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def _body(self, schema: dict[str, Any]) -> str:
        options = self._options(schema)
        if options is not None and not all(option.keys() & {"const", "enum"} for option in options):
            return " | ".join(map(self.rule, options))
        kinds = schema.get("type", [*_OF_TYPE.keys() - {"integer"}])
        if not schema.keys() <= _WRITTEN_OUT or not self._all_satisfiable(schema):
            return self._delegated(schema)
        if isinstance(kinds, list):
            return " | ".join(
                self.rule({"type": kind} | {k: v for k, v in schema.items() if k in _OF_TYPE[kind]})
                for kind in sorted(kinds)
            )
        if kinds == "object":
            return self._object(schema)
        if kinds == "array":
            return self._array(schema)
        if kinds == "string":
            low, high = int(schema.get("minLength", 0)), schema.get("maxLength")
            return f'/"{_CHARACTER}{{{low},{"" if high is None else int(high)}}}"/'
        return self._delegated(schema)

    def _options(self, schema: dict[str, Any]) -> list[Any] | None:
        """Returns the alternatives of a reference or a simple combination, or else None."""
        for key in ("$ref", "allOf", "anyOf", "oneOf"):  # llguidance has allowed oneOf as anyOf
            if key not in schema:
                continue
            rest = {other: value for other, value in schema.items() if other != key}
            parts = [self._target(schema[key])] if key == "$ref" else schema[key]
            groups = [[rest, *parts]] if key == "allOf" else [[rest, part] for part in parts]
            merged = [self._merged(group) for group in groups]
            return None if None in merged or not all(map(self._satisfiable, merged)) else merged
        return None

    def _merged(self, parts: list[Any]) -> dict[str, Any] | None:
        """Returns one schema equal to all the parts, or None if joining keys is not enough."""
        merged: dict[str, Any] = {}
        if sum(bool(part) for part in parts) > 1:  # a bare reference may be recursive
            parts = [self._followed(part) for part in parts]
        if not all(isinstance(part, Mapping) for part in parts):
            return None
        closed = [part for part in parts if part.get("additionalProperties", True) is not True]
        for key, value in (item for part in parts for item in _keywords_of(part).items()):
            if key == "required":
                merged[key] = [*merged.get(key, ()), *value]
            elif key == "properties":
                known = merged.get(key, {})
                both = {k: {"allOf": [known[k], value[k]]} for k in value if k in known}
                merged[key] = {**known, **value, **both}
            elif merged.setdefault(key, value) != value:
                return None
        # These two keywords apply to what their own part has not listed.
        listing = ("properties", "patternProperties")
        same_keys = all(
            {*part.get(k, ())} == {*merged.get(k, ())} for part in closed for k in listing
        )
        same_places = all(
            p.get("prefixItems") == merged.get("prefixItems") for p in parts if "items" in p
        )
        return merged if same_keys and same_places else None

    def _followed(self, part: Any) -> Any:
        is_reference = isinstance(part, Mapping) and part.keys() & KEYWORDS == {"$ref"}
        return self._target(part["$ref"]) if is_reference else part

    def _target(self, reference: Any) -> Any:
        if not isinstance(target := _resolved(self._root, reference), Mapping | bool):
            raise _TooIntricateError
        return target

    def _all_satisfiable(self, schema: dict[str, Any]) -> bool:
        """Returns whether every part allows some value, without which its rule is an error."""
        kinds, extra = schema.get("type"), schema.get("additionalProperties", True)
        parts = [*schema.get("prefixItems", ())]
        parts += [part for part in (extra, schema.get("items", True)) if part is not False]
        if not isinstance(kinds, str):
            parts += [{**schema, "type": kind} for kind in kinds or (_OF_TYPE if schema else ())]
        return all(map(self._satisfiable, parts))

    def _satisfiable(self, schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return schema is True
        schema = _keywords_of(schema)
        if schema.keys() <= {"type"} and isinstance(schema.get("type", ""), str):
            return True
        if (key := json.dumps(schema)) not in self._fits:
            self._fits[key] = not _fault_in(self._standalone(schema), self._lenient)
        return self._fits[key]

    def _delegated(self, schema: Schema) -> str:
        return _compiled(self._standalone(schema), self._lenient)

    def _standalone(self, schema: Schema) -> Schema:
        """Returns the schema with a copy of each schema that it refers to under `$defs`."""
        numbers: dict[str, int] = {}
        targets = [schema]

        def moved(inner: Schema) -> Schema:
            own = {k: v for k, v in inner.items() if k not in ("$id", "$defs", "definitions")}
            if (reference := inner.get("$ref")) is not None:
                target = self._target(reference)
                if numbers.setdefault(reference, len(targets)) == len(targets):
                    targets.append(target)
                own["$ref"] = f"#/$defs/{numbers[reference]}"
            return own

        copies = []
        for target in targets:  # which grows meanwhile
            own = _keywords_of(target) if isinstance(target, Mapping) else target
            copies.append(_mapped(own, moved))
        whole = {**copies[0], "$defs": {str(n): copy for n, copy in enumerate(copies) if n}}
        self._budget -= len(json.dumps(whole))
        if self._budget < 0:
            raise _TooIntricateError
        return whole

    def _array(self, schema: dict[str, Any]) -> str:
        first, item = schema.get("prefixItems", []), schema.get("items", True)
        low, high = int(schema.get("minItems", 0)), schema.get("maxItems", math.inf)
        high = min(high, len(first)) if item is False else high
        places = [self.rule(part) for part in first or [item][: item is not False]]
        places = places[: int(min(high, len(places)))]
        rest = ""
        if high > len(places):
            most = "" if high == math.inf else int(high) - len(places)
            rest = f'(", " {self.rule(item)}){{{max(low - len(places), 0)},{most}}}'
        for index, place in reversed([*enumerate(places)]):
            name = self._new_name()
            self.lines.append(f"{name}: " + '", " ' * bool(index) + f"{place} {rest}")
            rest = name if index < low else f"{name}?"
        return f'"[" {rest} "]"'

    def _object(self, schema: dict[str, Any]) -> str:
        extra, required = schema.get("additionalProperties", True), {*schema.get("required", ())}
        properties = dict(schema.get("properties", {}))
        properties |= {key: extra for key in schema.get("required", ()) if key not in properties}
        spellings = {key: _spellings(key) for key in properties}
        fitting = {key: value for key, value in properties.items() if self._satisfiable(value)}
        members = {k: f'({spellings[k]}) ": " {self.rule(v)}' for k, v in fitting.items()}
        other = None
        if extra is not False:
            name = self._new_name().upper()
            listed = f" & ~({' | '.join(spellings.values())})" if spellings else ""
            self.lines.append(f'{name}: /"{_KEY_CHARACTER if listed else _CHARACTER}*"/{listed}')
            other = f'{name} ": " {self.rule(extra)}'
        fewest = schema.get("minProperties", 0)
        counts = not self._ordered and fewest <= len(members) <= _BITS
        if fewest > len(required) and not counts:
            return self._delegated(schema)
        if self._ordered or not members or len(required) > _BITS:
            return self._in_order(members, required, other)
        return self._in_any_order(members, required, other, int(fewest))

    def _in_order(self, members: dict[str, str], required: set[str], other: str | None) -> str:
        """Writes an object with ordered keys. Each key has a rule with a comma and one without."""
        first, rest = (f'({other} (", " {other})*)?', f'(", " {other})*') if other else ('""', '""')
        for key, member in reversed(members.items()):
            after, name = self._new_name(), self._new_name()
            self.lines.append(f"{after}: {rest}")
            skipped = "" if key in required else f" | {first}"
            self.lines.append(f"{name}: {member} {after}{skipped}")
            first, rest = name, f'(", " {member}){"" if key in required else "?"} {after}'
        return f'"{{" {first} "}}"'

    def _in_any_order(
        self, members: dict[str, str], required: set[str], other: str | None, fewest: int
    ) -> str:
        """Writes an object whose keys come in any order."""
        first, rest = self._new_name(), self._new_name()
        needs = f"is_ones([0:{len(required)}])" if required else "true"
        complete = f" %if and({needs}, bit_count_ge(_, {fewest}))"
        # Unlisted keys wait for the required ones, or a small model might never get to those.
        ways = [(other, "_", complete)] if other else []
        for bit, key in enumerate(sorted(members, key=lambda key: key not in required)):
            noted = f"set_bit({bit})", f" %if bit_clear({bit})"
            ways.append((members[key], *(noted if bit < _BITS else ("_", ""))))
        for name, lead in ((first, ""), (rest, '", " ')):
            steps = [f"{lead}{member} {rest}::{state}{when}" for member, state, when in ways]
            steps.append(f'"}}"{complete}')
            self.lines.append(f"{name}::_ : " + "\n | ".join(steps))
        return f'"{{" {first}::0'
