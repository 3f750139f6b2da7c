"""Tool calls and thoughts, from a real model and from scripts in other models' forms."""

import json
from contextlib import contextmanager
from functools import cache

import jsonschema
import openai
import pytest
from serving import said, serving
from support import SMOL, eager
from transformers import AutoTokenizer

import forerun
from forerun.drafters.lookup import LookupDrafter

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Of a city", "parameters": CITY},
    },
    {"type": "function", "function": {"name": "clock"}},
]
CALL = """{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}"""
TURNS = (
    "{% if tools %}Tools: {{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}{% endfor %}[reply]"
    "{{ start or '' }}"
)
TEMPLATES = {
    "qwen": TURNS.replace("CALL", f"<tool_call>{CALL}</tool_call>").replace("KEY", "arguments"),
    "llama": TURNS.replace("CALL", CALL).replace("KEY", "parameters"),
}
PARIS = '{"name": "weather", "arguments": {"city": "Pa}r\\"is"}}'
CLOCK = '{"name": "clock", "arguments": {}}'
TWO_CALLS = f"<tool_call>\n{PARIS}\n</tool_call>\n<tool_call>\n{CLOCK}\n</tool_call>"


@cache
def tokenizer_for(form):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    if form == "qwen":
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    else:
        tokenizer.add_tokens(["<|python_tag|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES[form]
    return tokenizer


@contextmanager
def scripted(form, script, prompts=None, start=""):
    """It writes the script, and can write nothing else."""
    tokenizer = tokenizer_for(form)
    ids, starts = [*tokenizer.encode(script), tokenizer.eos_token_id], {}

    def model(tokens):
        if tokens.text.endswith(f"[reply]{start}"):
            starts["last"] = len(tokens)
            (prompts if prompts is not None else []).append(tokens.text)
        return {ids[len(tokens) - starts["last"]]: 1.0}

    with serving(forerun.load(model, tokenizer, draft="none")) as served:
        yield served


def both_ways(served, prompt, **fields):
    """The choice, which must be the same whole and streamed."""
    whole = served.chat(prompt, **fields).choices[0]
    with served.client.chat.completions.stream(model="", messages=said(prompt), **fields) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert summary(whole) == summary(streamed)
    return whole


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    thoughts = getattr(message, "reasoning_content", None)
    return thoughts, message.content or None, calls, choice.finish_reason


def test_a_two_round_loop_on_a_real_model(smol):
    messages = said("What is the weather in Paris?")
    with serving(eager(smol, LookupDrafter(), rows=8)) as served:
        named = {"type": "function", "function": {"name": "weather"}}
        first = both_ways(served, messages, tools=TOOLS, tool_choice=named, temperature=0)
        assert summary(first) == (None, None, [("weather", {"city": "Paris"})], "tool_calls")
        result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id}
        messages += [first.message, result | {"content": "It is 17 degrees and cloudy."}]
        degrees = {"type": "integer", "minimum": 0, "maximum": 99}
        fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": degrees}}}
        second = served.chat(messages, tools=TOOLS, tool_choice="none", temperature=0, **fields)
        assert second.choices[0].message.content == "17"
        allowed = {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": TOOLS[1:]},
        }
        only = served.chat("Hello", tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False)
        assert summary(only.choices[0])[2] == [("clock", {})]
        options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 1.5}
        for choice in served.chat("Hello", tools=TOOLS, n=4, seed=0, **options).choices:
            ((name, arguments),) = summary(choice)[2]
            jsonschema.validate(arguments, CITY if name == "weather" else {"const": {}})


@pytest.mark.slow
def test_the_default_model_chooses_a_tool_and_uses_its_result():
    messages, fields = said("What is the weather in Paris?"), {"tools": TOOLS, "temperature": 0}
    with serving(forerun.load(weights="int8")) as served:
        call = served.chat(messages, **fields).choices[0]
        assert summary(call)[2] == [("weather", {"city": "Paris"})]
        result = {"role": "tool", "tool_call_id": "x", "content": '{"celsius": 17}'}
        answer = served.chat([*messages, call.message, result], **fields).choices[0]
    assert ("17" in answer.message.content, answer.finish_reason) == (True, "stop")


def test_qwens_form_after_thoughts():
    prompts, calls = [], [("weather", {"city": 'Pa}r"is'}), ("clock", {})]
    with scripted("qwen", f"<think>\nHm.\n</think>\n\nLet me see.\n{TWO_CALLS}", prompts) as served:
        choice = both_ways(served, "Hi", tools=TOOLS)
        assert summary(choice) == ("Hm.", "Let me see.", calls, "tool_calls")
        result = {"role": "tool", "tool_call_id": "x", "content": "17"}
        usage = served.chat([*said("Hi"), choice.message, result], tools=TOOLS).usage
    assert usage.completion_tokens_details.reasoning_tokens >= 3
    assert prompts[-1].startswith(f"Tools: {json.dumps(TOOLS)}")
    assert f"<tool_call>{PARIS}</tool_call>" in prompts[-1]
    assert prompts[-1].endswith("[tool]17[reply]")


@pytest.mark.parametrize(
    ("script", "content", "calls"),
    [
        (
            '{"name": "weather", "parameters": {"city": "Rome"}}',
            None,
            [("weather", {"city": "Rome"})],
        ),
        ('<|python_tag|>{"name": "clock", "parameters": {}}', None, [("clock", {})]),
        ('{"type": "function", "name": "clock", "parameters": {}}', None, [("clock", {})]),
        ('{"name":"clock","parameters":{}}', None, [("clock", {})]),
        ('{"name": "Ada"}', '{"name": "Ada"}', []),
        ("It is noon.", "It is noon.", []),
    ],
)
def test_llamas_form(script, content, calls):
    with scripted("llama", script) as served:
        assert summary(both_ways(served, "Hi", tools=TOOLS))[1:3] == (content, calls)


@pytest.mark.parametrize("opened", [False, True])
def test_a_grammar_starts_after_the_thoughts(opened):
    script = ("" if opened else "<think>\n") + 'Not JSON.\n</think>\n\n{"a": 1}'
    fields = {"extra_body": {"chat_template_kwargs": {"start": "<think>\n" * opened}}}
    with scripted("qwen", script, start="<think>\n" * opened) as served:
        choice = both_ways(served, "Hi", response_format={"type": "json_object"}, **fields)
    assert summary(choice) == ("Not JSON.", '{"a": 1}', [], "stop")


def test_a_call_that_breaks_its_schema_cannot_be_written():
    with scripted("qwen", TWO_CALLS.replace("city", "town")) as served:
        body = {"messages": said("Hi"), "tools": TOOLS, "tool_choice": "required"}
        assert "forbidden" in served.http.post("/v1/chat/completions", json=body).text


def test_a_schema_that_cannot_be_enforced_is_refused_only_for_a_strict_tool():
    schema = {"properties": {"city": {"type": "string", "pattern": "(?!x).*"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}, TOOLS[1]]
    with scripted("qwen", TWO_CALLS) as served:
        assert len(summary(served.chat("Hi", tools=tools).choices[0])[2]) == 2
        assert summary(served.chat("Hi", tools=tools, tool_choice="required").choices[0])[2]
        tools[0]["function"]["strict"] = True
        with pytest.raises(openai.BadRequestError, match=r"schema of weather.*look-a"):
            served.chat("Hi", tools=tools)


@pytest.mark.parametrize("stop", ["\n", "Pa", "}"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_stop_string_cuts_no_call_and_no_thought(stop, choice):
    with scripted("qwen", f"<think>\nIn Paris}}\nhm\n</think>\n\n{TWO_CALLS}") as served:
        found = summary(both_ways(served, "Hi", tools=TOOLS, tool_choice=choice, stop=stop))
    assert found == (
        "In Paris}\nhm",
        None,
        [("weather", {"city": 'Pa}r"is'}), ("clock", {})],
        "tool_calls",
    )


@pytest.mark.parametrize("tools", [{"tools": TOOLS}, {}])
def test_a_stop_string_still_ends_the_content(tools):
    with scripted("qwen", f"<think>a. b</think>One two. Three four.{TWO_CALLS}") as served:
        assert summary(both_ways(served, "Hi", stop=". T", **tools)) == (
            "a. b",
            "One two",
            [],
            "stop",
        )
        assert served.chat("Hi", stop=". T", **tools).usage.completion_tokens < 12


def tool(parameters, **more):
    return [{"type": "function", "function": {"name": "read", "parameters": parameters, **more}}]


def call_of(arguments):
    return f'<tool_call>\n{{"name": "read", "arguments": {arguments}}}\n</tool_call>'


def test_a_call_takes_its_keys_in_any_order_unless_it_is_strict():
    numbers = {"properties": {"offset": {"type": "integer"}, "limit": {"type": "integer"}}}
    with scripted("qwen", call_of('{"limit": 5, "offset": 2}')) as served:
        for choice in ("auto", "required"):
            reply = served.chat("Hi", tools=tool(numbers), tool_choice=choice).choices[0]
            assert summary(reply)[2] == [("read", {"limit": 5, "offset": 2})]
        with pytest.raises(openai.BadRequestError, match="forbidden"):
            served.chat("Hi", tools=tool(numbers, strict=True), tool_choice="required")


def test_a_keyword_that_cannot_be_enforced_costs_no_other():
    path = {"type": "string", "pattern": "^(?!/).*"}
    schema = {
        "properties": {"path": path, "line": {"type": "integer"}},
        "required": ["path", "line"],
    }
    with scripted("qwen", call_of('{"path": "a", "line": 1}')) as served:
        assert summary(served.chat("Hi", tools=tool(schema)).choices[0])[2]
    unfinished = scripted("qwen", call_of('{"path": "a"}'))
    with unfinished as served, pytest.raises(openai.BadRequestError, match="forbidden"):
        served.chat("Hi", tools=tool(schema))
