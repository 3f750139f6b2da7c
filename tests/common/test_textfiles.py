"""Files as people really save them read like clean ones."""

import csv
import gzip
import io
import json
import lzma
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import read_records

from forerun import ForerunError
from forerun.api.prompt_files import prompt_of
from forerun.common import textfiles

MARKED = ["utf-8-sig", "utf-16", "utf-32"]  # these write a byte order mark
PROMPTS = ["[INST] Café?", "日本語 \u2028 🦊", "{braces} too"]
RECORDS = [{"prompt": PROMPTS[0]}, {"turns": [PROMPTS[1], "And?"]}, {"prompt": PROMPTS[2]}]
FORMS = {
    "text": "\n\n".join(PROMPTS),
    "lines": "\n" + "\n \n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "array": json.dumps(RECORDS, indent=2),
    "array of strings": json.dumps(PROMPTS) + "\n\n",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", [*MARKED, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_any_ordinary_file_of_prompts(tmp_path, form, newline, encoding):
    path = tmp_path / "prompts"
    path.write_text(FORMS[form], encoding, newline=newline)
    assert [prompt_of(record) for _, record in read_records(path)] == PROMPTS
    assert textfiles.read_text(path) == FORMS[form]


class Trickle(io.RawIOBase):
    """A stream that gives one byte per read, as a slow pipe can."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:1])


@pytest.mark.parametrize("encoding", [*MARKED, "utf-8"])
def test_marks_characters_and_line_ends_survive_the_edges_of_reads(encoding):
    stream = io.BufferedReader(Trickle(("🦊a\r\nbc日\r\n" * 9).encode(encoding)))
    assert list(textfiles.stream_lines(stream, "a pipe")) == ["🦊a", "bc日"] * 9
    assert not stream.closed


@pytest.mark.parametrize("encoding", [*MARKED, "utf-8", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_line_from_a_pipe_comes_as_soon_as_it_has_arrived(encoding, newline):
    reading, writing = os.pipe()
    with (
        open(reading, "rb") as pipe,
        ThreadPoolExecutor(1) as pool,
        open(writing, "w", 1, encoding, newline=newline) as writer,
    ):
        lines = textfiles.stream_lines(pipe, "a pipe")
        for line in ("a", "", "and a longer one"):
            print(line, file=writer)
            assert pool.submit(next, lines).result(timeout=30) == line


def test_files_that_were_joined_lose_each_mark(tmp_path):
    (tmp_path / "a").write_bytes("one\n".encode("utf-8-sig") + "two".encode("utf-8-sig"))
    assert list(textfiles.read_lines(tmp_path / "a")) == ["one", "two"]


def test_a_bad_line_does_not_hide_the_others(tmp_path):
    (tmp_path / "p.jsonl").write_text('oops\n\n{"prompt": "a"}\n3\n')
    kinds = [(number, type(record)) for number, record in read_records(tmp_path / "p.jsonl")]
    assert kinds == [(1, ForerunError), (3, dict), (4, ForerunError)]


@pytest.mark.parametrize(
    ("name", "data", "prompts"),
    [
        ("a.txt", b"[ ] buy milk\nnext", ["[ ] buy milk", "next"]),
        ("a.txt", b'{"a": 1,} why?\nnext', ['{"a": 1,} why?', "next"]),
        ("a.txt", b"one\ncaf\xe9\nthree", ["one", None, "three"]),
        ("a.jsonl", b'{\n{"prompt": "b"}', [None, "b"]),
        ("a.jsonl", b'[{"role": "user"}]\n"b"', [[{"role": "user"}], "b"]),
        ("a.json", b"[[1, 2], [3]]", [[1, 2], [3]]),
        ("a.json", b'// notes\n{"prompt": "b"}', [None, "b"]),
    ],
)
def test_an_odd_line_does_not_decide_the_format(tmp_path, name, data, prompts):
    (tmp_path / name).write_bytes(data)
    records = [record for _, record in read_records(tmp_path / name)]
    assert [None if isinstance(r, ForerunError) else prompt_of(r) for r in records] == prompts


@pytest.mark.parametrize("read", [textfiles.read_text, lambda path: list(read_records(path))])
def test_refusals_name_the_cause(tmp_path, read, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_BYTES", 1 << 20)
    for data, cause in (("café au lait".encode("latin-1"), "UTF-8"), (b"a" * (2 << 20), "1 MiB")):
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(ForerunError, match=cause):
            read(tmp_path / "file")
    with pytest.raises(ForerunError, match="cannot read"):
        read(tmp_path)


_FRAGMENTS = [
    *'[]{}",:\n\r\0\\ 1',
    "\ufeff",
    '"prompt"',
    '"turns"',
    '"messages"',
    "\\ud800",
    "9" * 5000,
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(_FRAGMENTS), max_size=14).map("".join),
    st.sampled_from(["utf-8", "utf-16", "utf-16-be", "utf-32"]),
    st.binary(max_size=2),
)
def test_any_file_of_prompts_is_read_or_refused(tmp_path, text, encoding, tail):
    (tmp_path / "file").write_bytes(text.encode(encoding) + tail)
    try:
        records = [record for _, record in read_records(tmp_path / "file")]
        outcomes = [prompt_of(r) for r in records if not isinstance(r, ForerunError)]
    except ForerunError as error:
        outcomes = [str(error)]
    assert all(isinstance(outcome, str | list) for outcome in outcomes)


OTHER_SCRIPTS = ["Привет мир\nкак дела\n", "猫が好きです\n犬も\n", "あい\nうえ", "一开始\n好"]  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", OTHER_SCRIPTS)
def test_other_scripts_in_utf_16_need_a_mark_or_a_latin_start(tmp_path, text, encoding):
    path = tmp_path / "a"
    for start, expected in (("\ufeff", text), ("1. ", f"1. {text}")):
        path.write_text(start + text, encoding)
        assert textfiles.read_text(path) == expected
        assert list(textfiles.read_lines(path)) == expected.splitlines()
    path.write_text(text, encoding)
    for read in (textfiles.read_text, lambda path: next(textfiles.read_lines(path))):
        with pytest.raises(ForerunError, match="byte order mark"):
            read(path)


@pytest.mark.parametrize("data", [b"A\0 fruit!", b"\0A fruit\nA river\n", b"Name a\0 fruit"])
def test_a_nul_does_not_make_utf_16(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ForerunError, match="NUL"):
        textfiles.read_text(tmp_path / "a")


TABLE = [["id", "prompt"], ["a", "Say, please; hi"], ["", ""], ["b", 'Two\n\n"lines"']]


@pytest.mark.parametrize("name", ["p.csv", "p.TSV", "p.txt", "standard input"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("title", "heading"), [("", "prompt"), ("My prompts, May\r\n\r\n", "Prompt ")]
)
def test_a_table(tmp_path, name, delimiter, encoding, title, heading):
    with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
        file.write(title)
        csv.writer(file, delimiter=delimiter).writerows([["id", heading], *TABLE[1:]])
    records = [record for _, record in read_records(tmp_path / name)]
    assert records == [{"id": key, "prompt": prompt} for key, prompt in TABLE[1::2]]


@pytest.mark.parametrize(
    ("name", "text", "records"),
    [
        ("a.csv", "prompt\nOne, two\n", [{"prompt": "One, two"}]),
        (
            "a.csv",
            "prompt,Max tokens,seed,n2\n7,5,,01\n",
            [{"prompt": "7", "max_tokens": 5, "n2": "01"}],
        ),
        ("a.csv", "id,prompt\n1,One, two\n2,b", [None, {"id": "2", "prompt": "b"}]),
        ("a.txt", "Write a title, prompt, and summary\nof it", [ANY, {"prompt": "of it"}]),
        ("a.txt", "red,green\nblue,pink", [{"prompt": "red,green"}, {"prompt": "blue,pink"}]),
        ("a", "Hello, world\nYes, please", [{"prompt": "Hello, world"}, ANY]),
        (
            "a.txt",
            "A poem\nSynonyms of cue, prompt, hint\nOf a, b, c?",
            [{"prompt": "A poem"}, ANY, ANY],
        ),
        ("a.txt", "Translate\thello\nTranslate\tbye", [{"prompt": "Translate\thello"}, ANY]),
        ("a", "id,prompt\n1,One, two\n2,b", [None, {"id": "2", "prompt": "b"}]),
        ("a.csv", "prompt,max_output_tokens\na,5", [{"prompt": "a", "max_output_tokens": 5}]),
        ("a.csv", "prompt,raw\na,TRUE", [{"prompt": "a", "raw": True}]),
        ("a", "- one\n- two", [{"prompt": "- one"}, ANY]),
        ("a", "one\ntw\0o", [{"prompt": "one"}, {"prompt": "tw\0o"}]),
    ],
)
def test_what_is_a_table_and_what_is_not(tmp_path, name, text, records):
    (tmp_path / name).write_text(text)
    found = [None if isinstance(r, ForerunError) else r for _, r in read_records(tmp_path / name)]
    assert found == records


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", b"id,question\n1,Why?", "'id', 'question'"),
        ("a", b"id;question\n1;Why?", "'id', 'question'"),
        ("a.txt", b"id\tquestion\n1\tWhy?", "'id', 'question'"),
        ("a.csv", b"question,topic\nWhich word?,prompt\nWhy?,b", "'question', 'topic'"),
        ("a", b"id, question\n1, Why?", "'id', 'question'"),
        ("a", b",question\n0,Why?", "'question'"),
        ("a", b'Title\n{"question": "a"}', "JSON in line 2"),
        ("a", b"# mine\n- question: one\n- question: two", "YAML"),
        ("a.csv", b"prompt,Prompt\na,b", "two columns"),
        ("a.csv", b'id,prompt\n1,"open\n2,b', "line 2"),
        ("a.txt", b'My prompts\n{"prompt": "a"}\n{"prompt": "b"}', "JSON in line 2"),
        ("a", b'Title\n[\n {\n  "prompt": "a"\n }\n]', "JSON in line 4"),
        ("a.yml", b"- one\n- two", "YAML"),
        ("a", b"- prompt: one\n- prompt: two", "YAML"),
        ("a", b"---\nprompts:\n  - one", "YAML"),
        ("a", b"prompts:\n  - one", "YAML"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0), "gzip"),
        ("a", lzma.compress(b"one"), "xz"),
        ("a.xlsx", b"PK\x03\x04\x14\0", "Office"),
        ("a.txt", b"Name a\0 fruit.\nName a river.\n", "NUL"),
        ("a.txt", b"A\0 fruit, please\nA river, please\n", "NUL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_refused_by_its_kind(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ForerunError, match=cause):
        list(read_records(tmp_path / name))
