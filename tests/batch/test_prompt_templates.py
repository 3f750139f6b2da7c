"""A template makes a prompt of each row, and a saved chat is one prompt."""

import json

import pytest
from support import read_records, with_tokenizer

import forerun
from forerun import ForerunError
from forerun.api.prompt_files import rows_in
from forerun.api.prompt_templates import PromptTemplate


def prompts_in(text, template, name="a.csv"):
    rows = rows_in(text.split("\n"), name, PromptTemplate(template))[1]
    return [None if isinstance(row.record, Exception) else row.record["prompt"] for row in rows]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{a} {A} { a }", "{b} {b} {b}"),
        ("{first name}: {GRÖSSE (cm)}, {a.b}", "Ann: 007, dot"),
        ('{"x": {"y": "{a}"}} {} {\'z\': 1}', '{"x": {"y": "{b}"}} {} {\'z\': 1}'),
        ('{\n  "x": {first name}}', '{\n  "x": Ann}'),
        ('{{"x": {{"y": {a.b}}}}} {{a}}', '{"x": {"y": dot}} {a}'),
    ],
)
def test_names_and_braces(template, prompt):
    assert prompts_in("a,b,First Name,Größe (cm),a.b\n{b},no,Ann,007,dot", template) == [prompt]


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", 'id,my text\n1,  a \n2,"b\n\nc"\n3,\n,', ["<  a >", "<b\n\nc>", None]),
        ("a.csv", 'id, my text\n1, "a, b"', ["<a, b>"]),
        ("a.csv", "my text\nOne, two; three", ["<One, two; three>"]),
        ("a.csv", "My text,\n\nid,my text\n1,a", ["<a>"]),
        ("a.csv", '"my\ntext",id\na,1', ["<a>"]),
        ("a.csv", "sep=^\nid^my text\n1^a,b", ["<a,b>"]),
        ("a.csv", "prompt,my text\nno,a", ["<a>"]),
        ("standard input", "Export of May\nNo. (1);My Text\n1;a", ["<a>"]),
        ("a.jsonl", '{"id": 1}\n{"My text": ["é"], "n": 5}', [None, '<["é"]>']),
        ("a.json", '[{"role": "user", "content": "", "my text": 0}]', ["<0>"]),
    ],
)
def test_the_template_finds_the_header(name, text, prompts):
    assert prompts_in(text, "<{my text}>", name) == prompts


def test_a_line_of_text_is_the_column_prompt():
    assert prompts_in("One, two\nThree", "<{prompt}>", "a.txt") == ["<One, two>", "<Three>"]


@pytest.mark.parametrize(
    ("text", "template", "words"),
    [
        ("Title\nid;text\n1;a, b, c, d", "{txt}", r"'txt' .*\(it has 'id', 'text'\)"),
        ("text\na", "{text.__class__}", "no column 'text.__class__'"),
        ("text\na", "{text!r} {0}", "no column 'text!r'"),
        ("text,label\na,good\nb,bad", "{good}", "no column 'good'"),
        ("text\na", "{{text}}", "names no column"),
    ],
)
def test_a_mistake_in_a_template(text, template, words):
    with pytest.raises(ForerunError, match=words):
        prompts_in(text, template)


@pytest.mark.parametrize("text", ["prompt\ntea\ncafé", "Größe,prompt\n1,a", "Größe\n1"])
def test_excels_plain_csv_is_refused_whole(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "cp1252")
    with pytest.raises(ForerunError, match="CSV UTF-8"):
        list(read_records(tmp_path / "a.csv"))


CHAT = [
    {"role": "system", "content": "world"},
    {"role": "user", "content": "hello"},
    {"role": "assistant", "content": "world", "reasoning_content": "hello"},
    {"role": "user", "content": "héllo"},
    {"role": "assistant", "content": "hello"},
]


@pytest.mark.parametrize("length", [4, 5])
def test_a_saved_chats_last_question_is_answered(run, tmp_path, length):
    saved, model = tmp_path / "chat.json", with_tokenizer(tmp_path / "model")
    saved.write_text(json.dumps(CHAT[:length], indent=2, ensure_ascii=False), "utf-8")
    assert read_records(saved) == [(1, {"messages": CHAT[:4]})]
    result = json.loads(run("batch", saved, "--model", model, "--max-tokens=4")[1])
    expected = forerun.load(model).generate(CHAT[:4], seed=result["seed"], max_tokens=4)
    assert result["token_ids"] == expected.token_ids


def test_what_is_no_saved_chat(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(CHAT[:1]))
    assert "no question" in str(read_records(path)[0][1])
    path.write_text(json.dumps([{"role": "cook", "content": "a", "prompt": "b"}] * 2))
    assert len(read_records(path)) == 2
