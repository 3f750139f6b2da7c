"""Thoughts, content and tool calls, from text and from special tokens."""

import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted_chats import HI, JSON, joined, parsed, scripted_model

from forerun.api.records import unfinished_json
from forerun.chat.output_parser import OutputParser
from forerun.chat.tools import Tool, Toolbox
from forerun.cli.replies import ReplyPrinter
from forerun.tokenizer.thoughts import Thoughts

TOOLS = [Tool("weather", parameters={"properties": {"city": {"type": "string"}}}), Tool("clock")]
PARIS = '{"name": "weather", "arguments": {"city": "Pa}r\\"is"}}'
CLOCK = '{"name": "clock", "arguments": {}}'
TWO_CALLS = f"<tool_call>\n{PARIS}\n</tool_call>\n<tool_call>\n{CLOCK}\n</tool_call>"
PARSED_CALLS = {"call": "weatherclock", "arguments": '{"city": "Pa}r\\"is"}{}'}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@given(st.data())
@pytest.mark.parametrize(
    "text", [f" <think>a < b\n</think>\n<b>So</b> \n{TWO_CALLS}", "<thin ice <tool_ca", PARIS]
)
def test_parsing_does_not_depend_on_where_tokens_end(text, data):
    def split(cuts):
        parser = OutputParser(Thoughts.POSSIBLE, toolbox=Toolbox(TOOLS, ["weather", "clock"]))
        spans = zip([0, *cuts], [*cuts, None], strict=True)
        return joined(
            p for a, b in spans for p in parser.push([], text[a:b], "stop" if b is None else None)
        )

    assert split(sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=80)))) == split([])
    assert split(range(len(text))) == split([]) != {}


def scripted(script, special=True, opened=False, template="{{ tools or '' }}"):
    return scripted_model(script, MARKERS, special, template, "<think>" * opened)


@pytest.mark.parametrize("opened", [False, True])
def test_markers_that_are_special_tokens_are_seen(opened):
    script = "<think>" * (not opened) + f"\nHm.\n</think>\n\nLet me see.\n{TWO_CALLS}"
    texts, reply = parsed(scripted(script, opened=opened), TOOLS)
    assert texts == {"thought": "Hm.", "content": "Let me see.", **PARSED_CALLS}
    assert re.findall("<.*?>", reply.text) == MARKERS[opened:2]


def test_a_stop_string_spares_thoughts_between_special_tokens():
    texts, reply = parsed(scripted("<think>a. b</think>One. Two three"), stop=". ")
    assert (texts, reply.text) == (
        {"thought": "a. b", "content": "One"},
        "<think>a. b</think>One. ",
    )


def test_a_special_marker_out_of_place_is_dropped_and_its_spelling_is_text():
    texts, _ = parsed(scripted("<think>a <</think> b</think>c</think>d<tool_call>e"))
    assert texts == {"thought": "a </think> b", "content": "cde"}


def test_a_form_that_we_teach_has_the_tokens_that_the_model_was_shown():
    assert parsed(scripted(TWO_CALLS, template=""), TOOLS)[0] == PARSED_CALLS


def test_json_follows_thoughts_between_special_tokens():
    llm = scripted('Hm.</think>{"a": 1}', opened=True)
    assert llm.generate(HI, response_format=JSON).text == 'Hm.</think>{"a": 1}'
    assert parsed(llm, response_format=JSON)[0] == {"thought": "Hm.", "content": '{"a": 1}'}


def test_json_is_whole_or_cut_after_thoughts():
    llm = scripted('<think>{</think>{"a": 1}', special=False)
    assert unfinished_json(llm.generate(HI, response_format=JSON), JSON) is None
    assert "stop" in unfinished_json(llm.generate(HI, response_format=JSON, stop="1"), JSON)


def test_the_terminal_dims_thoughts_between_special_tokens(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    llm = scripted("<think>Hm.</think>Yes.")
    ReplyPrinter(False).generate(llm, HI, False, {})
    out = capsys.readouterr().out
    assert "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[0m", out)) == "<think>Hm.</think>"
    assert out.endswith("Yes.\n")
