"""Translates a JSON schema into the rules of a grammar.

llguidance's own compiler fixes the order of an object's keys, so a model that skips ahead loses the
keys in between, and it lacks the escape `\\/`. So objects, arrays and plain strings are written out
here, and llguidance compiles the rest: numbers, patterns, constants and unusual keywords.
"""

import json
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.common.errors import ForerunError
from forerun.sampling.response_format import KEYWORDS, Format, Schema
from forerun.sampling.schemas import (
    KEYWORDS_OF,
    compiled,
    enforceable,
    fault_in,
    fault_in_rules,
    keywords_of,
    mapped,
    resolved,
)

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

_WRITTEN_OUT = {"type"}.union(*KEYWORDS_OF.values())


class Layout(NamedTuple):
    """The rules around an object's members, and between them."""

    opening: str
    comma: str
    closing: str
    # Returns a member's rule, given its key (None for any other), the listed keys and its schema.
    member: Callable[[str | None, Collection[str], Any], str]


def json_rules(
    name: str,
    schema: Schema,
    option: str,
    strict: bool,
    make_writer: "Callable[[str, Schema, bool], Writer] | None" = None,
    may_be_json: bool = True,
) -> str:
    """Returns Lark rules that define `name` as a value that fits the schema.

    If `strict`, keys come in the schema's order, and a keyword that cannot be enforced is an error
    that names `option`. Otherwise that keyword is skipped.
    """
    if fault := fault_in(schema, lenient=False):
        if strict:
            raise ForerunError(f"{option} cannot be enforced: {fault}", option)
        schema = enforceable(schema)
    simplest = [] if may_be_json or strict else [{"type": "object"}]
    for each in (schema, *simplest):
        with suppress(_TooIntricateError, RecursionError):
            writer = (make_writer or Writer)(name, each, strict)
            rules = "\n".join([f"{name}: {writer.start()}", *writer.lines])
            if not fault_in_rules(name, rules):
                return rules
    if may_be_json:
        return f"{name}: {compiled(schema, not strict)}"
    reason = "this model writes arguments one by one, and the schema is no plain list of them"
    raise ForerunError(f"{option} cannot be enforced: {reason}", option)


def answer_rules(name: str, answer: Format) -> str:
    return json_rules(name, answer.schema, "response_format", answer.strict)


def _spellings(key: str) -> str:
    quoted = dict.fromkeys([json.dumps(key, ensure_ascii=False), json.dumps(key)])
    return " | ".join(map(json.dumps, quoted))


class _TooIntricateError(Exception):
    """Raised for a schema that `Writer` cannot translate. llguidance then compiles all of it."""


def _require_plain_references(schema: Schema) -> Schema:
    """Raises for keywords that change how references resolve, which only llguidance follows."""
    if schema.get("$id") or schema.get("$anchor") or schema.get("$dynamicRef"):
        raise _TooIntricateError
    return schema


class Writer:
    """Writes the rules for a schema that llguidance has already accepted as a whole."""

    def __init__(self, prefix: str, root: Schema, strict: bool) -> None:
        self.lines: list[str] = []
        self._prefix, self._root, self._ordered, self._lenient = prefix, root, strict, not strict
        self._comma, self._colon = '", "', '": "'
        self._names: dict[str, str] = {}
        self._count = 0
        self._fits: dict[str, bool] = {}
        # References can multiply a small schema, so the work is limited in proportion to its size.
        size = len(json.dumps(root))
        self._budget, self._most_names = min(_MOST_COMPILED, 20_000 + 100 * size), 200 + size
        mapped({**root, "$id": None}, _require_plain_references)

    def start(self) -> str:
        return self.rule(self._root)

    def rule(self, schema: Any) -> str:
        """Returns the name of the rule for this schema, and writes the rule if it is new."""
        schema = {} if schema is True else keywords_of(schema)
        key = json.dumps(schema)
        if key not in self._names:
            name = self._names[key] = self._new_name()
            self.lines.append(f"{name}: {self._body(schema)}")
        return self._names[key]

    def _new_name(self) -> str:
        self._count += 1
        if self._count > self._most_names:
            raise _TooIntricateError
        return f"{self._prefix}_{self._count}"

    def _body(self, schema: dict[str, Any]) -> str:
        options = self._options(schema)
        if options is not None and not all(option.keys() & {"const", "enum"} for option in options):
            return " | ".join(map(self.rule, options))
        kinds = schema.get("type", [*KEYWORDS_OF.keys() - {"integer"}])
        if not schema.keys() <= _WRITTEN_OUT or not self._all_satisfiable(schema):
            return self._delegated(schema)
        if isinstance(kinds, list):
            return " | ".join(
                self.rule(
                    {"type": kind} | {k: v for k, v in schema.items() if k in KEYWORDS_OF[kind]}
                )
                for kind in sorted(kinds)
            )
        if kinds == "object":
            layout = Layout('"{"', self._comma, '"}"', self._member)
            return self._object(schema, layout) or self._delegated(schema)
        if kinds == "array":
            return self._array(schema)
        if kinds == "string":
            return self._string(schema)
        return self._delegated(schema)

    def _string(self, schema: Schema) -> str:
        low, high = int(schema.get("minLength", 0)), schema.get("maxLength")
        return f'/"{_CHARACTER}{{{low},{"" if high is None else int(high)}}}"/'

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
        for key, value in (item for part in parts for item in keywords_of(part).items()):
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
        if not isinstance(target := resolved(self._root, reference), Mapping | bool):
            raise _TooIntricateError
        return target

    def _all_satisfiable(self, schema: dict[str, Any]) -> bool:
        """Returns whether every part allows some value, without which its rule is an error."""
        kinds, extra = schema.get("type"), schema.get("additionalProperties", True)
        parts = [*schema.get("prefixItems", ())]
        parts += [part for part in (extra, schema.get("items", True)) if part is not False]
        if not isinstance(kinds, str):
            parts += [{**schema, "type": kind} for kind in kinds or (KEYWORDS_OF if schema else ())]
        return all(map(self._satisfiable, parts))

    def _satisfiable(self, schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return schema is True
        schema = keywords_of(schema)
        if schema.keys() <= {"type"} and isinstance(schema.get("type", ""), str):
            return True
        if (key := json.dumps(schema)) not in self._fits:
            self._fits[key] = not fault_in(self._standalone(schema), self._lenient)
        return self._fits[key]

    def _delegated(self, schema: Schema) -> str:
        return compiled(self._standalone(schema), self._lenient)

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
            own = keywords_of(target) if isinstance(target, Mapping) else target
            copies.append(mapped(own, moved))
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
            rest = f"({self._comma} {self.rule(item)}){{{max(low - len(places), 0)},{most}}}"
        for index, place in reversed([*enumerate(places)]):
            name = self._new_name()
            self.lines.append(f"{name}: " + f"{self._comma} " * bool(index) + f"{place} {rest}")
            rest = name if index < low else f"{name}?"
        return f'"[" {rest} "]"'

    def _member(self, key: str | None, listed: Collection[str], schema: Any) -> str:
        spelt = self._other_key(listed) if key is None else self._key(key)
        return f"({spelt}) {self._colon} {self.rule(schema)}"

    def _key(self, key: str) -> str:
        return _spellings(key)

    def _other_key(self, listed: Collection[str]) -> str:
        name = self._new_name().upper()
        others = f" & ~({' | '.join(map(_spellings, listed))})" if listed else ""
        self.lines.append(f'{name}: /"{_KEY_CHARACTER if listed else _CHARACTER}*"/{others}')
        return name

    def _objects(self, schema: Schema, layout: Layout) -> str:
        """Writes an object, or alternatives of objects, in a layout that llguidance lacks."""
        schema = keywords_of(schema)
        if (key := f"in a layout: {json.dumps(schema)}") not in self._names:
            name = self._names[key] = self._new_name()
            if options := self._options(schema):
                rule: str | None = " | ".join(self._objects(option, layout) for option in options)
            else:
                is_plain = schema.keys() <= _WRITTEN_OUT or self._lenient
                rule = self._object(schema, layout) if is_plain else None
            if not rule:
                raise _TooIntricateError
            self.lines.append(f"{name}: {rule}")
        return self._names[key]

    def _object(self, schema: dict[str, Any], layout: Layout) -> str | None:
        extra, required = schema.get("additionalProperties", True), {*schema.get("required", ())}
        extra = True if "patternProperties" in schema else extra
        listed = dict(schema.get("properties", {}))
        listed |= {key: extra for key in schema.get("required", ()) if key not in listed}
        members = {
            k: layout.member(k, listed, v) for k, v in listed.items() if self._satisfiable(v)
        }
        other = None if extra is False else layout.member(None, listed, extra)
        fewest = schema.get("minProperties", 0)
        counts = not self._ordered and fewest <= len(members) <= _BITS
        if fewest > len(required) and not counts:
            return None
        if self._ordered or not members or len(required) > _BITS:
            return self._in_order(members, required, other, layout)
        return self._in_any_order(members, required, other, int(fewest), layout)

    def _in_order(
        self, members: dict[str, str], required: set[str], other: str | None, layout: Layout
    ) -> str:
        """Writes an object with ordered keys. Each key has a rule with a comma and one without."""
        more = f"({layout.comma} {other})*"
        first, rest = (f"({other} {more})?", more) if other else ('""', '""')
        for key, member in reversed(members.items()):
            after, name = self._new_name(), self._new_name()
            self.lines.append(f"{after}: {rest}")
            skipped = "" if key in required else f" | {first}"
            self.lines.append(f"{name}: {member} {after}{skipped}")
            first, rest = name, f"({layout.comma} {member}){'' if key in required else '?'} {after}"
        return f"{layout.opening} {first} {layout.closing}"

    def _in_any_order(
        self,
        members: dict[str, str],
        required: set[str],
        other: str | None,
        fewest: int,
        layout: Layout,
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
        for name, lead in ((first, ""), (rest, f"{layout.comma} ")):
            steps = [f"{lead}{member} {rest}::{state}{when}" for member, state, when in ways]
            steps.append(f"{layout.closing}{complete}")
            self.lines.append(f"{name}::_ : " + "\n | ".join(steps))
        return f"{layout.opening} {first}::0"
