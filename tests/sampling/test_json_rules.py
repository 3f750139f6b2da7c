"""The grammar of a schema takes the JSON that fits it, however its keys are ordered, and no
other."""

import json
import random

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from forerun import ForerunError
from forerun.sampling.grammar import Grammars, Syntax
from forerun.sampling.json_rules import json_rules
from forerun.tokenizer.thoughts import Thoughts
from forerun.tokenizer.tokenizer import Tokenizer

GRAMMARS = Grammars(Tokenizer.of("bytes"), 257, frozenset({256}))
KEYS = ["a", "b", "é", "type"]


def grammar_of(schema, ordered=False):
    rules = json_rules("answer", schema, "it", ordered)
    return GRAMMARS.compile(Syntax(rules, "it"), Thoughts.NONE)


def takes(grammar, text):
    grammar = grammar.copy()
    for byte in text.encode():
        if grammar.complete or not grammar.allowed()[byte]:
            return False
        grammar.advance(byte)
    return bool(grammar.complete or grammar.allowed()[256])


LEAVES = [True, False, {}, {"$ref": "#/$defs/tree"}, {"enum": [1, "x"]}, {"type": "boolean"}]
LEAVES += [{"type": "integer", "minimum": 2}, {"type": ["string", "null"], "maxLength": 1}]
LEAVES += [{"type": "string", "pattern": "^x"}, {"minLength": 2}, {"minimum": 3, "maximum": 1}]
TREE = {"type": "object", "properties": {"a": {"$ref": "#/$defs/tree"}, "b": {"type": "integer"}}}


def composed(inner):
    objects = st.fixed_dictionaries(
        {"properties": st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)},
        optional={
            "type": st.just("object"),
            "required": st.lists(st.sampled_from(KEYS), unique=True, max_size=2),
            "additionalProperties": inner,
            "minProperties": st.integers(0, 1),
        },
    )
    sizes = {"minItems": st.integers(0, 2), "maxItems": st.integers(0, 3)}
    sizes["prefixItems"] = st.lists(inner, min_size=1, max_size=2)
    arrays = st.fixed_dictionaries({"type": st.just("array"), "items": inner}, optional=sizes)
    several = st.lists(inner | objects, min_size=1, max_size=2)
    combined = st.dictionaries(st.sampled_from(["anyOf", "allOf"]), several, min_size=1, max_size=1)
    return objects | arrays | combined


def random_value(chance, depth=0):
    if depth > 1 or chance.random() < 0.2 + 0.5 * depth:
        return chance.choice([None, True, 1, 2, 1.5, "x", "xy", "é", ""])
    if chance.random() < 0.3:
        return [random_value(chance, depth + 1) for _ in range(chance.randrange(4))]
    return {
        key: random_value(chance, depth + 1) for key in chance.sample(KEYS, chance.randrange(4))
    }


@settings(max_examples=200)
@given(composed(st.recursive(st.sampled_from(LEAVES), composed, max_leaves=4)), st.booleans())
def test_it_takes_nothing_that_the_schema_forbids(schema, ordered):
    schema = schema | {"$defs": {"tree": TREE}}
    try:
        json_rules("answer", schema, "it", strict=True)
    except ForerunError:
        assume(False)  # nothing fits it
    grammar, validator = grammar_of(schema, ordered), jsonschema.Draft202012Validator(schema)
    chance = random.Random(0)
    for value in (random_value(chance) for _ in range(60)):
        taken = takes(grammar, json.dumps(value, ensure_ascii=False))
        assert validator.is_valid(value) or not taken, value
        if "{" not in json.dumps(value):
            assert taken == validator.is_valid(value), value


NUMBERS = {"properties": {key: {"type": "integer"} for key in "abc"}, "required": ["b"]}
PAIR = {"type": "object", **NUMBERS, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "frame"),
    [
        (PAIR, "%s"),
        (NUMBERS, "%s"),
        ({"type": "array", "items": PAIR}, "[%s]"),
        (
            {"properties": {"x": {"$ref": "#/$defs/p", "title": "X"}}, "$defs": {"p": PAIR}},
            '{"x": %s}',
        ),
        (
            {"properties": {"x": {"$ref": "#"}, **NUMBERS["properties"]}, "required": ["b"]},
            '{"x": %s, "b": 1}',
        ),
        ({"anyOf": [PAIR, {"type": "null"}]}, "%s"),
        ({"oneOf": [PAIR, {"type": "null"}]}, "%s"),
        ({"allOf": [NUMBERS, {"type": "object"}]}, "%s"),
        ({**PAIR, "type": ["object", "null"]}, "%s"),
        ({"additionalProperties": PAIR}, '{"any": %s}'),
        ({**PAIR, "minProperties": 1}, "%s"),
        ({**PAIR, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "%s"),
        ({"type": "array", "prefixItems": [PAIR, {"type": "null"}], "items": False}, "[%s, null]"),
        ({"allOf": [NUMBERS, {"properties": {"a": {"minimum": 1}}}]}, "%s"),
        ({**PAIR, "properties": {**NUMBERS["properties"], "d": False}}, "%s"),
        ({**PAIR, "default": {"$ref": "other.json"}}, "%s"),
        ({"$ref": "#/x/y/a", "x": {"y": {"a": {"items": {"$ref": "#/x/y/b"}}, "b": PAIR}}}, "[%s]"),
    ],
    ids=range(17),
)
def test_keys_come_in_any_order_and_once(schema, frame):
    grammar = grammar_of(schema)
    for text in ('{"c": 1, "b": 2, "a": 3}', '{"b": 2, "a": 3}', '{"b": 2}'):
        assert takes(grammar, frame % text), text
    for text in ('{"c": 1, "a": 3}', '{"b": 1, "b": 2}', '{"c": "x", "b": 2}', '{"b": 2, }'):
        assert not takes(grammar, frame % text), text


INNER = {
    "$id": "inner",
    "properties": {"b": {"$ref": "#/$defs/x"}},
    "$defs": {"x": {"type": "string"}},
}
CHAIN = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(150)}


@pytest.mark.parametrize(
    ("schema", "fitting", "other"),
    [
        (
            {"properties": {"a": INNER}, "$defs": {"x": {"type": "integer"}}},
            {"a": {"b": ""}},
            {"a": {"b": 1}},
        ),
        ({"anyOf": [{"const": n, "title": "N"} for n in range(700)]}, 699, 700),
        ({"type": "object", "$ref": "#/$defs/d0", "$defs": CHAIN | {"d150": {}}}, {"a": {}}, 1),
        ({"allOf": [{"items": {"type": "integer"}}, {"prefixItems": [{}]}]}, [1], ["a"]),
        (
            {"allOf": [{"additionalProperties": False}, {"patternProperties": {"^x": {}}}]},
            {},
            {"x": 1},
        ),
        ({**NUMBERS, "minProperties": 2}, {"c": 1, "b": 1}, {"b": 1}),
    ],
    ids=range(6),
)
def test_intricate_schemas(schema, fitting, other):
    grammar = grammar_of(schema)
    assert (takes(grammar, json.dumps(fitting)), takes(grammar, json.dumps(other))) == (True, False)


def test_an_escape_in_a_pattern_is_not_bent_into_a_control_character():
    grammar = grammar_of({"type": "string", "pattern": "^.+$"})
    assert (takes(grammar, '"é"'), takes(grammar, r'"\u000e"')) == (True, False)


def test_a_strict_schema_keeps_its_order():
    grammar = grammar_of(PAIR, ordered=True)
    assert takes(grammar, '{"a": 1, "b": 2}')
    assert not takes(grammar, '{"b": 2, "a": 1}')


def test_more_keys_than_a_rule_can_count():
    schema = {"properties": {f"k{n}": {"type": "null"} for n in range(500)}, "required": ["k499"]}
    assert takes(grammar := grammar_of(schema), '{"k400": null, "k499": null, "k3": null}')
    assert not takes(grammar, '{"k400": null}')


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    "text", [r'"caf\u00e9"', r'"\ud83e\udd8a"', r'"a\/b"', r'"\u0041\n"', '"é"']
)
def test_every_escape_of_json(text, ordered):
    for schema in ({"type": "string", "maxLength": 4}, {}):
        assert takes(grammar_of({"properties": {"é": schema}}, ordered), rf'{{"\u00e9": {text}}}')
    assert takes(grammar_of({"type": "object"}, ordered), f"{{{text}: [{text}]}}")
    assert not takes(grammar_of({"type": "string"}, ordered), r'"\ud83e"')


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": "(?=a)a"},
        {"type": "string", "pattern": r"(a)\1"},
        {"type": "string", "format": "no such"},
        {"type": "string", "not": {"const": "b"}},
        {"type": "string", "$ref": "other.json"},
        {"type": "string", "minLength": "one"},
    ],
)
def test_a_lenient_schema_loses_only_the_keyword(odd):
    number = {"type": "integer", "minimum": 5}
    schema = {"type": "object", "properties": {"s": odd, "n": number}, "required": ["s", "n"]}
    schema["dependentRequired"] = {"s": ["n"]}
    grammar = grammar_of(schema)
    assert takes(grammar, '{"n": 5, "s": "aa"}')
    for text in ('{"s": "aa"}', '{"s": 1, "n": 5}', '{"s": "aa", "n": 4}'):
        assert not takes(grammar, text), text
