"""Each form of tool call is recognised, allowed by its grammar, and parsed back."""

import json
import logging
import re
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import hf_hub_download
from llama_cpp_source import llama_cpp_source
from scripted_chats import HI, JSON, calls_in, joined, parsed, pieces_of, scripted_model

import forerun
from forerun.api.llm import service_of
from forerun.chat.argument_rules import argument_rules
from forerun.chat.output_parser import OutputParser
from forerun.chat.tools import Tool, Toolbox
from forerun.sampling import schemas
from forerun.tokenizer.call_forms import FORMS
from forerun.tokenizer.thoughts import FORMATS, Thoughts

FORM = {form.name: form for form in FORMS}
TEXT, NUMBER = {"type": "string", "description": "-"}, {"type": "integer", "description": "-"}
EDIT = {"type": "object", "properties": {"old": TEXT, "all": {"type": "boolean"}}}
PROPERTIES = {
    "count": NUMBER,
    "edits": {"type": "array", "items": EDIT, "description": "-"},
    "mode": {"type": "string", "enum": ["a", "b c"], "description": "-"},
    "text": TEXT,
    "year": TEXT,
}
TOOLS = [
    Tool("write", "-", {"type": "object", "properties": PROPERTIES, "required": ["text"]}),
    Tool("write_all", "-", {"type": "object", "properties": {}}),
]
ARGUMENTS = {
    "count": -7,
    "edits": [{"all": True, "old": "x}"}, {}],
    "mode": "b c",
    "text": "if a < b:\n    é = {1: [2]}\n",
    "year": "1999",
}
CALLS = [("write", ARGUMENTS), ("write_all", {})]
HARMONY = [*FORMATS[0].tokens, "<|constrain|>"]


def as_openai(calls):
    return [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": own}}
        for n, (name, own) in enumerate(calls)
    ]


def markers_of(form):
    own = [m for m in form.markers if not re.search(r"[$ ]|function|parameter|invoke|DSML", m)]
    return [*HARMONY, *({*own} - {*HARMONY})] if form.headers else own


def speaking(name, script, special=True, markers=(), **more):
    """Returns a model whose template writes calls in this form, and which writes the script."""
    form = FORM[name]
    (probe,) = as_openai([("zname", {"zkey": "zvalue"})])
    shown = form.written([{**probe, "id": "1"}])
    shown = (
        form.headers[0].replace("$name", "zname") + '{"zkey": "zvalue"}' if form.headers else shown
    )
    template = "{{ tools or '' }}{% if messages[1:] and messages[1].tool_calls %}zasked"
    template += f"{{{{ {shown!r} }}}}{{% endif %}}"
    llm = scripted_model(script, [*markers_of(form), *markers], special, template, **more)
    assert service_of(llm).tokenizer.tool_use.form is form
    return llm


def check_every_split(tokenizer, text, expected):
    for at in range(len(text)):
        parser = OutputParser(Thoughts.NONE, tokenizer, Toolbox(TOOLS, [t.name for t in TOOLS]))
        assert calls_in(parser.push([], text[:at]) + parser.push([], text[at:], "stop")) == expected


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


def test_a_strict_schema_that_a_form_cannot_hold_is_refused():
    schema = {"type": "object", "patternProperties": {"^a": NUMBER}}
    llm = speaking("Qwen3.5", "Hi")
    with pytest.raises(forerun.ForerunError, match="one by one"):
        parsed(llm, [Tool("f", parameters=schema, strict=True)])
    assert parsed(llm, [Tool("f", parameters=schema)])[0] == {"content": "Hi"}


PUBLISHED = {
    "Apertus": "Apertus-8B-Instruct",
    "Apriel": "Apriel-1.6-15b-Thinker-fixed unsloth-Apriel-1.5",
    "Command R7B": "Cohere2MoE CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "DeepSeek R1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "DeepSeek V3.1": "deepseek-ai-DeepSeek-V3.1",
    "DeepSeek V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek V4": "deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731",
    "Functionary": "meetkai-functionary-medium-v3.1",
    "GLM": "GLM-4.6 GLM-4.7-Flash Spark2.5 inclusionai-ling-3.0-flash poolside-Laguna-S-2.1 "
    "poolside-Laguna-XS-2.1 poolside-Laguna-XS.2",
    "Gemma 4": "google-gemma-4-31B-it",
    "GigaChat": "GigaChat3.1-10B-A1.8B",
    "Hermes": "Bielik-11B-v3.0-Instruct MiMo-VL Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Reka-Edge "
    "Qwen-Qwen3-0.6B NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use ibm-granite-granite-4.0 "
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use ibm-granite-granite-4.1",
    "Kimi K2": "moonshotai-Kimi-K2",
    "LFM2": "LFM2.5-8B-A1B LFM2.5-VL",
    "Llama 3": "meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct "
    "meta-llama-Llama-3.3-70B-Instruct",
    "MiniMax M1": "MiniMax-M1",
    "MiniMax M2": "MiniMax-M2",
    "Mistral": "mistralai-Ministral-3-14B-Reasoning-2512 unsloth-mistral-Devstral-Small-2507",
    "Mistral NeMo": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral Small 3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "Nemotron 2": "NVIDIA-Nemotron-Nano-v2",
    "Qwen3.5": "LFM3 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 Qwen3-Coder Qwen3.5-4B StepFun3.5-Flash",
    "Seed-OSS": "ByteDance-Seed-OSS",
    "Solar": "upstage-Solar-Open-100B",
    "gpt-oss": "openai-gpt-oss-120b",
}
DROPPING = {
    "Granite 3": "ibm-granite-granite-3.3-2B-Instruct",
    "Hermes": "HuggingFaceTB/SmolLM3-3B",
    "LFM2": "LFM2-8B-A1B LFM2.5-Instruct",
}
UNKNOWN = """CohereForAI-c4ai-command-r-plus-tool_use Kimi-K3 MiniMax-M3
meetkai-functionary-medium-v3.2 muse-glimmer openbmb-MiniCPM5-1B tencent-Hy3
thinkingmachines-Inkling"""


def with_published(file, markers):
    path = llama_cpp_source() / "models" / "templates" / f"{file}.jinja"
    source = (
        Path(hf_hub_download(file, "chat_template.jinja")) if "/" in file else path
    ).read_text()
    return service_of(scripted_model("", markers)).tokenizer.with_template(source), source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [
        (n, f)
        for table in (PUBLISHED, DROPPING)
        for n, files in table.items()
        for f in files.split()
    ],
)
def test_a_call_that_a_published_template_writes_is_parsed_back(name, file):
    form = FORM[name]
    tokenizer, source = with_published(file, markers_of(form))
    assert (tokenizer.tool_use.form, tokenizer.tool_use.is_own) == (form, True)
    calls = CALLS[: 1 + form.parallel]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "-"} for c in as_openai(calls)]
    chat = [*HI, {"role": "assistant", "tool_calls": as_openai(calls)}, *results]
    service = service_of(scripted_model("", markers_of(form), source=source))
    request, _ = service.chat(chat, {}, Toolbox(TOOLS, [tool.name for tool in TOOLS]))
    before, _, turn = service.encoder.decode(request.prompt).partition("hello")
    assert "write_all" in before + turn.partition("1999")[0]  # the tools are listed
    start = " to=" if form.headers else form.trigger if form.opens else "{"
    script = turn[turn.index(start) :].partition("<|eom_id|>")[0]
    for special in (True, False):
        llm = speaking(name, script, special, may_end=True)
        assert calls_in(pieces_of(llm, TOOLS)[0]) == calls
    if not form.headers:
        check_every_split(service_of(llm).tokenizer, script, calls)


@pytest.mark.slow
@pytest.mark.parametrize("file", UNKNOWN.split())
def test_a_published_form_that_we_lack_is_taken_for_no_other(file):
    assert not with_published(file, ["<tool_call>", "</tool_call>"])[0].tool_use.is_own
