"""A call's arguments have the types of their schema, and fit it, in every notation."""

import jsonschema
import pytest
from scripted_calls import FORM, NUMBER, TEXT, as_openai, speaking
from scripted_chats import calls_in, parsed, pieces_of

import forerun
from forerun.api.llm import service_of
from forerun.chat.argument_rules import argument_rules
from forerun.chat.tools import Tool
from forerun.sampling import schemas


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "\n two \n", "\n two \n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"$ref": "#/$defs/n"}, "1.5e3", 1500),
        ({"enum": [1, "a"]}, "1", 1),
        ({"type": "boolean"}, "True", True),
        ({}, "[1, 'a']", [1, "a"]),
        ({}, "[1] and more", "[1] and more"),
        ({}, "-NaN", "-NaN"),
        ({"allOf": [{"type": ["string", "number"]}, {"type": "string"}]}, "12", "12"),
        ({"type": "string", "enum": None, "minLength": None, "maxLength": "x"}, "12", "12"),
        ({"anyOf": [{"const": "auto"}, {"type": "integer"}]}, "12", 12),
        ({"type": "string", "format": "date"}, "2020-01-02", "2020-01-02"),
    ],
)
def test_a_value_without_quotes_has_the_type_of_its_schema(schema, text, value):
    tool = Tool("f", parameters={"properties": {"a": schema}, "$defs": {"n": {"type": "number"}}})
    script = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert calls_in(pieces_of(speaking("Qwen3.5", script), [tool])[0]) == [("f", {"a": value})]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"properties": {"a": TEXT}}, {"properties": {"b": NUMBER}}]},
        {"properties": {"a": TEXT}, "anyOf": [{"properties": {"b": NUMBER}}]},
        {"properties": {"a": {"anyOf": [TEXT, {"type": "array", "items": TEXT}]}}},
    ],
)
def test_a_value_has_its_type_wherever_the_schema_says_it(schema, strict):
    script = "<tool_call><function=f><parameter=a>\n12\n</parameter></function></tool_call>"
    pieces, _ = pieces_of(speaking("Qwen3.5", script), [Tool("f", None, schema, strict)])
    assert calls_in(pieces) == [("f", {"a": "12"})]


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"allOf": [NUMBER, {"minimum": 0}]}, "many"),
        ({"anyOf": [{"enum": ["auto"]}, NUMBER]}, "hello"),
        ({"type": ["string", "null"], "maxLength": 2}, "hello"),
        ({"type": "string", "enum": [1, "a"]}, "1"),
        ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, "[1]"),
    ],
)
def test_a_value_without_quotes_cannot_break_a_strict_schema(schema, text):
    script = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    with pytest.raises(forerun.ForerunError, match="forbidden"):
        pieces_of(
            speaking("Qwen3.5", script), [Tool("f", None, {"properties": {"a": schema}}, True)]
        )


@pytest.mark.parametrize("name", ["Seed-OSS", "MiniMax M2", "GLM", "Gemma 4", "LFM2"])
def test_any_key_can_be_written(name):
    free = {"type": "object", "minProperties": 1}
    schema = {"properties": {"a>b": NUMBER, "a\nb": NUMBER, "map": free}}
    calls = [("f", {"a>b": 1, "a\nb": 2, "map": {"src/é b": "x", "c:d": 1}, "my key": 3})]
    llm = speaking(name, FORM[name].written(as_openai(calls)))
    assert calls_in(pieces_of(llm, [Tool("f", parameters=schema)])[0]) == calls


def test_references_cannot_multiply_the_rules():
    twice = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(12)}
    schema = {"$ref": "#/$defs/d0", "$defs": twice | {"d12": {"type": "object"}}}
    tokenizer = service_of(speaking("Qwen3.5", "")).tokenizer
    assert len(argument_rules("a", Tool("f", parameters=schema), tokenizer)) < 20_000


def test_the_work_on_a_union_grows_in_proportion_to_its_size(monkeypatch):
    def merges(count):
        steps.clear()
        union = [{"properties": {"kind": TEXT, f"key{n}": TEXT}} for n in range(count)]
        argument_rules("a", Tool("f", parameters={"anyOf": union}), tokenizer)
        return len(steps)

    tokenizer, steps, merge = service_of(speaking("Qwen3.5", "")).tokenizer, [], schemas._joined
    monkeypatch.setattr(schemas, "_joined", lambda *both: steps.append(1) or merge(*both))
    assert 0 < merges(40) < 3 * merges(20)


SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
STRICT = {
    "type": "object",
    "properties": {
        "a b": SHORT,
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "kind": {"anyOf": [{"enum": ["x'", 'y"']}, {"type": "null"}]},
        "size": {"type": "integer", "minimum": 1, "maximum": 9},
        "list": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/item"}},
    },
    "required": ["a b", "code", "kind", "size", "list"],
    "additionalProperties": False,
    "$defs": {
        "item": {
            "type": "object",
            "properties": {"k:": SHORT, "on": {"type": "boolean"}},
            "required": ["k:"],
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize("name", ["Hermes", "Qwen3.5", "GLM", "Gemma 4", "LFM2", "gpt-oss"])
def test_whatever_a_model_writes_under_a_strict_tool_fits_its_schema(name):
    llm = speaking(name, None)
    for seed in range(12):
        fields = {"seed": seed, "temperature": 1, "top_k": 0, "top_p": 1, "think": False}
        tools = [Tool("f", parameters=STRICT, strict=True)]
        ((_, arguments), *_) = calls_in(pieces_of(llm, tools, required=True, **fields)[0])
        jsonschema.validate(arguments, STRICT)


def test_a_strict_schema_that_a_form_cannot_hold_is_refused():
    schema = {"type": "object", "patternProperties": {"^a": NUMBER}}
    llm = speaking("Qwen3.5", "Hi")
    with pytest.raises(forerun.ForerunError, match="one by one"):
        parsed(llm, [Tool("f", parameters=schema, strict=True)])
    assert parsed(llm, [Tool("f", parameters=schema)])[0] == {"content": "Hi"}
