"""A spreadsheet goes in, and the same spreadsheet comes out with its replies."""

import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted_chats import scripted_model
from support import ROOT, SMOL, eventually, with_tokenizer

import forerun
from forerun.batch import table_output
from forerun.batch.spreadsheets import MAX_CELL, write_table
from forerun.batch.task import Makers, Task

THINK = ["<think>", "</think>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture
def batch(run, model, tmp_path):
    def run_batch(text, *options, name="in.csv", out="out.csv"):
        (tmp_path / name).write_text(text, "utf-8", newline="")
        files = tmp_path / name, "-o", tmp_path / out
        status, _, err = run("batch", *files, "--model", model, *options)
        return status, " ".join(err.split())

    return run_batch


@pytest.fixture
def replying(monkeypatch):
    """Gives the command a model that writes a script, which a command line cannot name."""

    def load(script, **settings):
        llm = scripted_model(script, THINK, **settings)
        monkeypatch.setattr("forerun.cli.options.load_and_announce", lambda loading: llm)
        monkeypatch.setattr(Task, "makers", lambda task, exact: Makers("scripted", None))

    return load


def rows_of(path, delimiter=","):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def text_of(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("start", "given", "out", "written"),
    [
        ("", ",", "out.csv", ","),
        ("\ufeffReviews of May;;\r\n;;\r\n", ";", "out.CSV", ";"),
        ("sep=;\r\n", ";", "out.tsv", "\t"),
        ("", "\t", "out.csv", ","),
    ],
)
def test_the_columns_stay_as_they_are(batch, replying, tmp_path, start, given, out, written):
    rows = [
        ["", "Текст ", "seed", "stop", "n"],
        ["007", '  two\n"lines", {n}; 日本', "x", "Y", "3"],
        ["-5", "b", "", "", ""],
    ]
    replying("<think>Hm.</think>\nYes, é.")
    text = start + text_of([*rows[:2], [""] * 5, rows[2]], given)
    assert batch(text, "--template=Say {текст}", out=out)[0] == 0
    added = ["reply", "Yes, é.", "Yes, é."]
    assert rows_of(tmp_path / out, written) == [[*r, a] for r, a in zip(rows, added, strict=True)]


def test_the_replies_are_the_librarys(batch, model, tmp_path):
    options = "--template=hello {a}", "--system=world", "--max-tokens=5"
    for out in ("out.csv", "out.jsonl"):
        batch("a,seed,branches,id\nworld,1,2,x\n hello,1,2,y\n", *options, out=out)
    asked = [{"prompt": f"hello {cell}", "system": "world"} for cell in ("world", " hello")]
    llm = forerun.load(model)
    expected = [reply.text for reply in llm.generate_many(["-", *asked], seed=0, max_tokens=5)[1:]]
    assert [row[4] for row in rows_of(tmp_path / "out.csv")[1:]] == [t.strip() for t in expected]
    results = [*map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())]
    assert [result["text"] for result in results] == expected
    names = "id", "a", "input_seed", "input_branches"
    assert [results[1][name] for name in names] == ["y", " hello", "1", "2"]


def test_a_lines_own_system_message_overrides_the_commands(batch, tmp_path):
    chat = [{"role": "system", "content": "hello"}, {"role": "user", "content": "hello"}]
    lines = [{"prompt": "hello", "system": "hello"}, {"messages": chat}, {"prompt": "hello"}]
    text = "\n".join(map(json.dumps, lines))
    assert batch(text, "--system=hello hello", "--max-tokens=1", name="in", out="out")[0] == 0
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    own, in_chat, shared = (result["stats"]["prompt_tokens"] for result in results)
    assert own == in_chat < shared


def test_failed_and_cut_rows_say_so(batch, replying, tmp_path):
    replying("Hm.</think>Yes.", ending="<think>")
    assert batch("prompt,max_tokens\na,\nb,2\nc,6\n,5\nd,1,e\n")[0] == 1
    header, *rows = rows_of(tmp_path / "out.csv")
    assert header == ["prompt", "max_tokens", "reply", "reply_problem"]
    assert [(*row[:3], row[3][:7]) for row in rows] == [
        ("a", "", "Yes.", ""),
        ("b", "2", "", "cut off"),
        ("c", "6", "Ye", "cut off"),
        ("", "5", "", "failed:"),
        ("d", "1,e", "", "failed:"),
    ]


def test_a_second_pass_adds_a_column_and_no_quotes(batch, replying, tmp_path):
    replying("=1+1")
    batch("prompt,@a\n-b,-5\n")
    batch((tmp_path / "out.csv").read_text("utf-8"), "--template={reply}", out="again.csv")
    assert rows_of(tmp_path / "again.csv") == [
        ["prompt", "'@a", "reply", "reply_2"],
        ["'-b", "-5", "'=1+1", "'=1+1"],
    ]


@pytest.mark.parametrize(
    ("cells", "quote"),
    [
        (["=A1", "+A1", "-A1", "@A1", "\tx", "\rx", "  =A1", "\n=A1", "\u3000=A1", "-1+A1"], "'"),
        (["\uff1dA1", "\uff0bA1", "\uff0dA1", "\uff20A1", "- a list", "-5\n=A1", "\t5"], "'"),
        (["-5", "+1.5", "-1.200,50", "-2e-3", "-.5", "-5%", "a=b", "'=A1", " a", ""], ""),
    ],
)
def test_what_starts_like_a_formula_stays_text(tmp_path, cells, quote):
    write_table(tmp_path / "t", ",", [cells])
    assert rows_of(tmp_path / "t") == [[quote + cell for cell in cells]]


@given(st.lists(st.text("=+-@\t\r\n '\",;1a\0\ud800", max_size=5), min_size=1, max_size=4))
def test_writing_a_table_again_changes_nothing(tmp_path, cells):
    write_table(tmp_path / "t", ";", [cells])
    once = rows_of(tmp_path / "t", ";")
    write_table(tmp_path / "t", ";", once)
    assert (rows_of(tmp_path / "t", ";"), len(once[0])) == (once, len(cells))
    assert not any(cell.lstrip().startswith(("=", "@")) for cell in once[0])


def test_a_cell_past_excels_limit_is_cut_and_says_so(batch, replying, tmp_path):
    replying("Yes.")
    batch(f"prompt,a\nx,{'b' * MAX_CELL}\nx,={'🦊' * 16_383}\n")
    _, whole, cut = rows_of(tmp_path / "out.csv")
    assert whole[1:] == ["b" * MAX_CELL, "Yes.", ""]
    assert (cut[1], "32767" in cut[3]) == ("'=" + "🦊" * 16_382, True)


def test_other_inputs_become_columns(batch, replying, tmp_path):
    replying("Yes.")
    batch("One, two\nThree\n", name="in.txt")
    assert rows_of(tmp_path / "out.csv") == [
        ["prompt", "reply"],
        ["One, two", "Yes."],
        ["Three", "Yes."],
    ]
    batch(
        '{"prompt": "a", "x": null}\n{"é": ["é"], "prompt": "b"}\n{', name="in.jsonl", out="b.csv"
    )
    *rows, broken = rows_of(tmp_path / "b.csv")
    assert [row[:4] for row in rows] == [
        ["prompt", "x", "é", "reply"],
        ["a", "", "", "Yes."],
        ["b", "", '["é"]', "Yes."],
    ]
    assert broken[4].startswith("failed in line 3")


def test_reasoning_adds_its_answer_and_score(batch, replying, tmp_path):
    replying("So it is 12.")
    status, err = batch("q,Answer\n5 + 7,12\n5 + 8,13\n", "--template=What is {q}?", "--branches=1")
    assert (status, "50.0% (1) by reasoning" in err) == (0, True)
    assert [row[2:] for row in rows_of(tmp_path / "out.csv")] == [
        ["reply", "reply_answer", "reply_correct"],
        ["So it is 12.", "12", "TRUE"],
        ["So it is 12.", "12", "FALSE"],
    ]


def test_a_table_that_is_edited_or_not_ours_is_never_overwritten(batch, tmp_path):
    out, command = tmp_path / "out.csv", ("prompt\nhello\n", "--max-tokens=2")
    out.write_text("mine")
    assert "name another output" in batch(*command)[1]
    assert (out.read_text(), len([*tmp_path.glob("out*")])) == ("mine", 1)
    out.unlink()
    batch(*command)
    ours = out.read_bytes()
    out.write_bytes(ours + b"note")
    assert ("was edited" in batch(*command)[1], out.read_bytes()) == (True, ours + b"note")
    out.rename(tmp_path / "kept.csv")
    status, err = batch(*command)
    assert (status, "back end" in err, out.read_bytes()) == (0, False, ours)


def test_an_edit_during_the_run_is_kept_too(batch, tmp_path, monkeypatch):
    out, write = tmp_path / "out.csv", table_output.TableOutput.write
    monkeypatch.setattr(
        table_output.TableOutput, "write", lambda *given: (write(*given), out.write_text("mine"))
    )
    status, err = batch("prompt\nhello\nworld\n", "--max-tokens=2")
    assert (status, "was edited" in err, out.read_text()) == (2, True, "mine")


def test_mistakes_wait_for_no_model(batch, tmp_path):
    openai = '{"custom_id": "a", "url": "/v1/completions", "body": {}}'
    for text, options, words in [
        (
            "id,review\n1,a",
            ["--template={reviw}"],
            "no column 'reviw' for the template (it has 'id', 'r",
        ),
        ('{"id": 1}\n{"text": "a"}', ["--template={txt}"], "(it has 'id', 'text')"),
        ("prompt\na", ["--system=a", "--raw"], "--raw"),
        (openai, [], "JSON Lines"),
    ]:
        status, err = batch(text, *options, name="in")
        assert (status, words in err, "back end" in err) == (2, True, False), err
    assert "there is no folder" in batch("prompt\na", out="absent/out.csv")[1]
    assert not [*tmp_path.glob("out*")]


def test_a_stored_table_resumes(run, tmp_path):
    """The files are what this format first read and wrote. Never write them anew."""
    stored = ROOT / "tests/stored"
    for suffix in (".csv", ".csv.forerun"):
        shutil.copy(stored / f"batch-2-table.out{suffix}", tmp_path / f"out{suffix}")
    options = "--template=Name a {thing}.", "--max-tokens=4", "-o", tmp_path / "out.csv"
    status, _, err = run("batch", stored / "batch-2-table.in.csv", "--model", SMOL, *options)
    assert (status, "has 3 of the 3 results" in err) == (0, True)
    assert (tmp_path / "out.csv").read_bytes() == (stored / "batch-2-table.out.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_table_shows_what_is_left_and_resumes(batch, model, tmp_path, how):
    text, options = (
        text_of([["prompt"], *[["hello"]] * 300]),
        ("--max-tokens=40", "--concurrency=2"),
    )
    batch(text, *options, out="whole.csv")
    out, state = tmp_path / "out.csv", tmp_path / "out.csv.forerun"
    command = sys.executable, "-m", "forerun", "batch", tmp_path / "in.csv", "-o", out
    with subprocess.Popen([*command, "--model", model, *options]) as process:
        eventually(lambda: out.exists() and state.stat().st_size > 10_000)
        os.kill(process.pid, how)
    left = sum(row[2] == "not run yet" for row in rows_of(out))
    assert 0 < left <= (295 if how == signal.SIGINT else 299)
    assert "results already" in batch(text, *options)[1]
    assert out.read_bytes() == (tmp_path / "whole.csv").read_bytes()


@pytest.mark.parametrize(
    ("options", "cell"), [(['--response-format={"enum": ["gut", "böse"]}'], "böse"), ([], '"böse"')]
)
def test_a_label_from_an_enum_has_no_quotation_marks(batch, replying, tmp_path, options, cell):
    replying('"böse"')
    status, err = batch("prompt,phone\nhello,+44 20\n", *options)
    assert (status, rows_of(tmp_path / "out.csv")[1]) == (0, ["hello", "'+44 20", cell])
    assert "start like a formula have a ' before them (1)" in err


def test_an_output_that_cannot_be_written_is_refused_by_kind(batch, tmp_path):
    status, err = batch("prompt\nhello\n", out="out.XLSX")
    assert (status, list(tmp_path.glob("out*"))) == (2, [])
    assert "give the output .csv" in err
