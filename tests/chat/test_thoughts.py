"""Each family's thoughts are kept apart from its answer, and `think` switches them off."""

import json

import pytest
from scripted_chats import HI, JSON, parsed, scripted_model
from serving import serving
from support import with_tokenizer

import forerun
from forerun.chat.tools import Tool

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
BETWEEN = "<|end|><|start|>assistant"
MISTRAL, THINK = ["[THINK]", "[/THINK]"], ["<think>", "</think>"]
GRANITE = "Here is my thought process:", "Here is my response:"
# A family's markers, what its template says, and what comes before and after its thoughts.
FORMATS = {
    "gpt-oss": (HARMONY, "", ANALYSIS, BETWEEN + FINAL),
    "ministral": (MISTRAL, "", *MISTRAL),
    "gemma 4": (["<|channel>", "<channel|>"], "", "<|channel>thought\n", "<channel|>"),
    "qwen": (THINK, "", *THINK),
    "granite 3.2": ([], f"Start with {GRANITE[0]} or not.", *GRANITE),
    "granite 3.3": ([], "Use <think></think> and <response></response>.", *THINK),
}
SWITCH = "{% if enable_thinking is false %}off{% elif thinking %}on{% endif %}"


def thinker(family, answer, special=True):
    markers, template, opening, closing = FORMATS[family]
    return scripted_model(f"{opening}Hm.{closing}{answer}", markers, special, template)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("family", FORMATS)
def test_thoughts_are_kept_apart(family, special):
    texts, reply = parsed(thinker(family, "Yes é.", special))
    assert texts == {"thought": "Hm.", "content": "Yes é."}
    assert reply.text == "<think>Hm.</think>Yes é." or family == "granite 3.2"


@pytest.mark.parametrize("family", FORMATS)
def test_thoughts_are_free_before_json_and_calls(family):
    texts, _ = parsed(thinker(family, '{"a": 1}'), response_format=JSON)
    assert texts == {"thought": "Hm.", "content": '{"a": 1}'}
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    texts, _ = parsed(thinker(family, call), [Tool("clock")])
    assert texts == {"thought": "Hm.", "call": "clock", "arguments": "{}"}


def test_thoughts_in_ordinary_tokens_are_seen_unasked_but_no_grammar_offers_them():
    llm = scripted_model('<think>Hm.</think>{"a": 1}', [])
    assert parsed(llm)[0] == {"thought": "Hm.", "content": '{"a": 1}'}
    with pytest.raises(forerun.ForerunError, match="forbidden"):
        parsed(llm, response_format=JSON)


@pytest.mark.parametrize("answer", ["<response>Yes.</response>", "\n<response>\nYes.", "Yes."])
def test_granites_answer_loses_the_tags_around_it(answer):
    assert parsed(thinker("granite 3.3", answer))[0] == {"thought": "Hm.", "content": "Yes."}
    assert parsed(thinker("granite 3.3", answer), [Tool("clock")])[0]["content"] == "Yes."


@pytest.mark.parametrize("family", ["gpt-oss", "ministral"])
def test_no_stop_string_cuts_a_marker_or_ends_a_chat_at_one(family):
    llm = thinker(family, "Yes.")
    assert "</think>" in [event.text for event in llm.stream(HI, stop=">>>")]
    assert parsed(llm, stop="<|end|>")[0] == {"thought": "Hm.", "content": "Yes."}


@pytest.mark.parametrize(
    ("family", "answer"), [("granite 3.2", " paris"), ("granite 3.3", "<response>paris</response>")]
)
def test_reasoning_finds_the_answer_outside_the_thoughts(family, answer):
    markers, template, opening, closing = FORMATS[family]
    llm = scripted_model(f"{opening}The answer is 3.{closing}{answer}", markers, template=template)
    assert llm.reason("Which city?", branches=1).answer == "paris"


def test_our_instructions_do_not_replace_a_system_message_that_asks_for_thoughts():
    template = "{% if messages[0].role != 'system' %}Use [THINK].{% endif %}"
    llm, schema = scripted_model("", MISTRAL, template=template), {"type": "integer"}
    prompt = llm.decode(llm.encode(HI, response_format=schema))
    assert prompt.startswith("Use [THINK].")
    assert "integer" in prompt


@pytest.mark.parametrize(
    ("script", "thought", "content"),
    [
        (f"{FINAL}Yes.", None, "Yes."),
        ("Yes.", None, "Yes."),
        (f"{ANALYSIS}Cut off", "Cut off", "Cut off"),
        (f"{ANALYSIS}a{BETWEEN}{ANALYSIS}b{BETWEEN}<|channel|>commentary<|message|>c", "ab", "c"),
        (f"{ANALYSIS}a{BETWEEN}<|channel|>final <|constrain|>JSON<|message|>{{}}", "a", "{}"),
        (f"{ANALYSIS}a </think> b{BETWEEN}{FINAL}analysis", "a </think> b", "analysis"),
        (f"{FINAL}a{BETWEEN}{ANALYSIS}b{BETWEEN}{FINAL}c", "b", "ac"),
        (f"{ANALYSIS}a<|end|>It is 4.", "a", "It is 4."),
        (f"{ANALYSIS}a{BETWEEN}<|channel|>It is 4.", "a", "assistantIt is 4."),
        (f"{ANALYSIS}a{BETWEEN}", "a", "a"),
        (f"{ANALYSIS}a<|end|><|channel|>{'long ' * 30}end", "a", "long " * 30 + "end"),
    ],
)
def test_gpt_osss_headers_never_show(script, thought, content):
    texts, _ = parsed(scripted_model(script, HARMONY))
    assert (texts.get("thought"), texts.get("content")) == (thought, content)


@pytest.mark.parametrize(
    ("label", "thought"), [("thought\n", "thought"), ("", "thought"), ("", "Hm")]
)
def test_only_gemmas_label_is_dropped_from_its_thoughts(label, thought):
    llm = scripted_model(f"<|channel>{label}{thought}.<channel|>Yes.", FORMATS["gemma 4"][0])
    assert parsed(llm)[0] == {"thought": f"{thought}.", "content": "Yes."}


def test_gpt_oss_may_give_json_with_no_thoughts():
    llm = scripted_model(FINAL + "{}", HARMONY)
    assert llm.generate(HI, response_format=JSON).text == "{}"


def test_a_prompt_may_end_within_gpt_osss_thoughts():
    llm = scripted_model(f"Hm.{BETWEEN}{FINAL}Yes.", HARMONY, ending=ANALYSIS)
    assert llm.generate(HI).text == llm.generate(llm.encode(HI)).text == "Hm.</think>Yes."


@pytest.mark.parametrize("family", ["gpt-oss", "ministral"])
def test_a_replys_thoughts_do_not_come_back_as_its_answer(family):
    llm = thinker(family, "Yes.")
    chat = [*HI, {"role": "assistant", "content": llm.generate(HI).text}, *HI]
    assert llm.decode(llm.encode(chat)) == "helloYes.hello<|im_start|>"
    chat[1]["content"] = "<think>Cut off"
    assert "Cut" not in llm.decode(llm.encode(chat))


@pytest.mark.parametrize(
    ("markers", "template", "ending", "expected"),
    [
        (THINK, SWITCH, "", "offhello<|im_start|>"),  # which has the tokens, and may never think
        (THINK, "", "<think> ", "hello<|im_start|><think>\n\n</think>\n\n"),
        (THINK, "", "<think></think>", "hello<|im_start|><think></think>"),
        (HARMONY, "{{ reasoning_effort }} ", "", f"low hello<|im_start|>{FINAL}"),
        (MISTRAL, "[THINK]x[/THINK]", "", "[THINK]x[/THINK]hello<|im_start|>[THINK][/THINK]"),
        (MISTRAL, "", "", "hello<|im_start|>"),
        ([], "", "", "hello<|im_start|>"),
    ],
)
def test_think_switches_thinking_off_in_each_models_own_way(markers, template, ending, expected):
    llm = scripted_model("", markers, template=template, ending=ending)
    assert llm.decode(llm.encode(HI, think=False)) == expected
    assert llm.decode(llm.encode(HI)).endswith(f"hello<|im_start|>{ending}")


def test_think_can_switch_thinking_on_and_yields_to_the_templates_own_variables():
    llm = scripted_model("", THINK, template=SWITCH)
    assert llm.decode(llm.encode(HI, think=True)).startswith("on")
    own = {"enable_thinking": False}
    assert llm.decode(llm.encode(HI, think=True, chat_template_kwargs=own)).startswith("off")
    with pytest.raises(forerun.ForerunError, match="think must be true or false"):
        llm.generate(HI, think="no")


def test_think_reaches_the_template_from_everywhere(tmp_path, run):
    template = "{{ 'hello ' * (9 if enable_thinking is false else 1) }}{{ messages[0].content }}"
    llm = forerun.load(folder := with_tokenizer(tmp_path / "model", template), draft="none")
    usual, off = (len(llm.encode(HI, think=think)) for think in (None, False))
    assert usual < off
    assert llm.reason(HI, think=False, max_tokens=2, branches=2).reply.stats.prompt_tokens == off
    flags = "--model", folder, "--max-tokens=1"
    for command in ("generate", "reason"):
        out = json.loads(run(command, "hello", *flags, "--no-think", "--json")[1])
        assert out.get("reply", out)["stats"]["prompt_tokens"] == off
    lines = [{"prompt": "hello", "think": value} for value in (False, None, "a column of data")]
    out = run("batch", "-", *flags, stdin="\n".join(map(json.dumps, lines)).encode())[1]
    results = list(map(json.loads, out.splitlines()))
    assert [each["stats"]["prompt_tokens"] for each in results] == [off, usual, usual]
    assert results[2]["think"] == "a column of data"
    with serving(llm) as served:
        reply = served.chat(HI, max_tokens=1, extra_body={"think": False})
        assert reply.usage.prompt_tokens == off
        pictured = {"messages": [{**HI[0], "images": ["cat.png"]}]}
        assert "an image" in served.http.post("/v1/chat/completions", json=pictured).text


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, "an image"),
        ({"content": [{"type": "text", "text": "See"}, {"image": "cat.png"}]}, "an image"),
        ({"content": "See", "images": ["cat.png"]}, "an image"),
        ({"content": [{"type": "input_audio"}]}, "audio"),
    ],
)
def test_an_image_gets_a_clear_error(message, named):
    with pytest.raises(forerun.ForerunError, match=f"message 1 has {named}.*only text"):
        scripted_model("", []).generate([{"role": "user", **message}])
