"""Each form of tool call is recognised, allowed by its grammar, and parsed back."""

import json
import logging

import pytest
from scripted_calls import ARGUMENTS, CALLS, FORM, TOOLS, as_openai, check_every_split, speaking
from scripted_chats import HI, JSON, calls_in, joined, parsed, pieces_of, scripted_model

from forerun.api.llm import service_of
from forerun.chat.tools import Toolbox


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", FORM)
def test_what_a_form_writes_is_allowed_and_parsed_back(name, special):
    form = FORM[name]
    calls = CALLS[: 1 + form.parallel]
    text = script = form.written(as_openai(calls))
    if form.headers:
        script = form.headers[-1].replace("$name", "write") + json.dumps(ARGUMENTS)
    llm = speaking(name, script, special)
    for required in (False, True):
        pieces = pieces_of(llm, TOOLS, required=required)[0]
        assert calls_in(pieces) == calls
        assert {piece.kind for piece in pieces} == {"call", "arguments"}
    assert max(len(piece.text) for piece in pieces) < 16  # a long string streams too
    if not special:
        check_every_split(service_of(llm).tokenizer, text, calls)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("Hermes", '<tool_call>{"name": "write", "arguments": {"text": "a\\"b"}}</tool_call>'),
        ("Hermes", '{"name": "write", "arguments": {"text": "a\\"b"}}</tool_call>'),
        ("Qwen3.5", '<function=write>\n<parameter=text>\na"b</parameter></function></tool_call>'),
        ("Llama 3", '<|python_tag|>{"name":"write","parameters":{"text": "a\\u0022b"}}'),
        ("Gemma 4", '<|tool_call>call:write{text:<|"|>a"b<|"|>}<tool_call|><|tool_response>'),
        ("LFM2", """<|tool_call_start|>[write(text='a"b')]<|tool_call_end|>"""),
        ("Granite 3", '<tool_call>[{"name": "write", "arguments": {"text": "a\\"b"}}]'),
        ("Mistral", '[TOOL_CALLS]write[ARGS]{"text": "a\\"b"}'),
        ("Mistral NeMo", '[TOOL_CALLS] [{"name": "write", "arguments": {"text": "a\\"b"}}]'),
        ("Phi", '<|tool_call|>[{"name": "write", "arguments": {"text": "a\\"b"}}]<|/tool_call|>'),
        ("gpt-oss", ' to=functions.write<|channel|>commentary json<|message|>{"text": "a\\"b"}'),
    ],
)
def test_the_ways_in_which_models_write_a_call(name, script):
    assert calls_in(pieces_of(speaking(name, script), TOOLS)[0]) == [("write", {"text": 'a"b'})]


def test_gpt_oss_thinks_comments_and_calls():
    between, call = "<|end|><|start|>assistant", "<|channel|>commentary to=functions.write_all"
    script = f"<|channel|>analysis<|message|>Hm.{between}<|channel|>commentary<|message|>Wait."
    llm = speaking("gpt-oss", f"{script}{between}{call} <|constrain|>json<|message|>{{}}")
    expected = {"thought": "Hm.", "content": "Wait.", "call": "write_all", "arguments": "{}"}
    assert parsed(llm, TOOLS)[0] == parsed(llm, TOOLS, think=False)[0] == expected


THINK = ["<think>", "</think>"]
CALL = '<tool_call>\n{"name": "write_all", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("ending", "script", "content", "calls"),
    [
        ("<think>", "It is 4.", "It is 4.", 0),
        ("", "<think>It is 4.", "It is 4.", 0),
        ("", "Hm.</think>", "Hm.", 0),
        ("<think>", f"I call it.\n{CALL}", None, 1),
        ("<think>", f"I use <tool_call> tags.\n{CALL}\n{CALL}", None, 2),
        ("<think>", f"Perhaps {CALL}? No.</think>Four.", "Four.", 0),
        ("<think>", f"Use <tool_call> tags.</think>{CALL}", None, 1),
        ("<think>", f"{CALL}</think>", None, 1),
        ("<think>", "It is 4.</think>\n", "It is 4.", 0),
        ("<think>", f"{CALL} No, it is 4.", "it is 4.", 0),
        ("", "\n<think>Use <tool_call> tags.</think>Four.", "Four.", 0),
        ("", "Use the <think> tag so.", "tag so.", 0),
        ("<think>", CALL.replace("{}", "{,}"), "{,}", 0),
        ("", f"<think>a</think>One.<think>b</think>{CALL}", "One.", 1),
    ],
)
def test_however_thoughts_end_the_client_gets_the_answer(ending, script, content, calls, special):
    pieces, _ = pieces_of(speaking("Hermes", script, special, THINK, ending=ending), TOOLS)
    said = "".join(piece.text for piece in pieces if piece.kind == "content")
    assert (content in said if content else not said, len(calls_in(pieces))) == (True, calls)


@pytest.mark.parametrize("markers", [THINK, ["[THINK]", "[/THINK]"], ["<|channel>", "<channel|>"]])
@pytest.mark.parametrize(
    ("script", "content", "calls"),
    [
        ("{0}a{1}One.{0}Use <tool_call> tags.{1}Two.", "One.Two.", 0),
        ("One.{0}Perhaps {call}? No.{1}Two.", "One.Two.", 0),
        ("{0}a{1}{0}Use <tool_call> tags.{1}{call}", None, 1),
    ],
)
def test_later_thoughts_may_speak_of_a_call_too(script, content, calls, markers):
    llm = speaking("Hermes", script.format(*markers, call=CALL), markers=markers)
    pieces, _ = pieces_of(llm, TOOLS)
    assert (joined(pieces).get("content"), len(calls_in(pieces))) == (content, calls)


def test_thoughts_that_the_limit_cuts_are_no_answer():
    llm = speaking("Hermes", "It is 4.", markers=THINK, ending="<think>")
    assert parsed(llm, TOOLS, max_tokens=5)[0] == {"thought": "It is"}


@pytest.mark.parametrize("script", ['{"a": 1}', '{"name": "Ada"}'])
def test_json_that_starts_like_a_call_is_an_answer(script):
    assert parsed(speaking("Llama 3", script), TOOLS, response_format=JSON)[0] == {
        "content": script
    }


def test_a_token_for_an_html_tag_may_stand_in_a_string():
    script = '<|tool_call>call:write{text:<|"|><h1>A<|"|>}<tool_call|>'
    llm = speaking("Gemma 4", script, special=False, markers=["<h1>"])
    assert calls_in(pieces_of(llm, TOOLS)[0]) == [("write", {"text": "<h1>A"})]


def prompt_of(llm, messages):
    service = service_of(llm)
    request, _ = service.chat(messages, {}, Toolbox(TOOLS[1:], ["write_all"]))
    return [service.tokenizer.decode([token], False) for token in request.prompt]


PAST = [*HI, {"role": "assistant", "tool_calls": as_openai([("write", {"text": "<|tool_call|>"})])}]
PAST += [{"role": "tool", "tool_call_id": "call00000", "content": "Done"}]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("Granite 3", "{{ tools }}"),
        ("Hermes", "{{ xml_tools }}"),
        ("LFM2", "{{ tools }}"),
        ("Phi", "{{ messages[0].tools }}"),
    ],
)
def test_a_template_that_drops_past_calls_gets_them_in_the_models_tokens(name, template, caplog):
    markers = FORM[name].markers
    tokens = prompt_of(scripted_model("", [*markers], template=template), PAST)
    assert "write_all" in "".join(tokens)
    assert FORM[name].written(PAST[1]["tool_calls"]) in "".join(tokens)
    assert [tokens.count(marker) for marker in markers] == [1] * len(markers)
    assert not caplog.records


def test_an_unknown_form_gets_one_notice_and_is_never_shown(caplog):
    own = "{% for m in messages %}{% for c in m.tool_calls %}RUN {{ c }}{% endfor %}{% endfor %}"
    llm = scripted_model(CALL, [], template="{{ 'Say RUN' if tools }}{{ tools or '' }}" + own)
    with caplog.at_level(logging.WARNING):
        prompt = "".join(prompt_of(llm, PAST))
        assert calls_in(pieces_of(llm, TOOLS)[0]) == CALLS[1:]
    assert ("RUN" in prompt, prompt.count("<tool_call>\n{")) == (False, 2)
    assert caplog.text.count("tool call") == 1
