"""The runner's floors and its writing of the docs, with benchmarks that return fixed tables."""

import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from benchmarks import floors, page, runner
from benchmarks.floors import Floor
from benchmarks.table import Figure, Table


@pytest.fixture
def copy(tmp_path, monkeypatch):
    shutil.copy(runner.PAGE, tmp_path)
    monkeypatch.setattr(runner, "PAGE", tmp_path / runner.PAGE.name)
    text = re.sub(
        "processor: .+? -->", f"processor: {page.this_processor()} -->", runner.PAGE.read_text()
    )
    runner.PAGE.write_text(text)
    return runner.PAGE


@pytest.fixture
def run_with(monkeypatch):
    def run(name, table, *arguments):
        def benchmark(settings):
            """Returns a fixed table."""
            return table

        monkeypatch.setitem(runner.BENCHMARKS, name, benchmark)
        return runner.main([name, *arguments])

    return run


def test_the_help_has_a_sentence_for_each_benchmark():
    command = [sys.executable, "-m", "benchmarks", "--help"]
    text = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.findall(r"^  (\w[\w-]*) +[A-Z][a-z]", text, re.M)[-len(runner.BENCHMARKS) :] == list(
        runner.BENCHMARKS
    )


def test_each_floor_and_each_table_in_the_docs_has_a_benchmark():
    tables = re.findall(r"<!-- (\w[\w-]*?)(?:-details)? -->", runner.PAGE.read_text())
    assert {*floors.FLOORS, *tables} <= runner.BENCHMARKS.keys()


@pytest.mark.parametrize(
    ("rows", "missed"),
    [
        ({"fast": 2, "small": 5, "limit": 5, "leaks": 0}, []),
        ({"fast": 1.99, "small": 5, "limit": 5, "leaks": 0}, ["fast"]),
        ({"fast": 2, "small": 5, "limit": 4.9, "leaks": 1}, ["small", "leaks"]),
        ({"fast": float("nan"), "small": 5, "limit": 5}, ["fast", "leaks"]),
    ],
)
def test_a_missed_floor_fails_the_run(rows, missed, run_with, monkeypatch, capsys):
    own = {
        "fast": Floor(2, reason="Why."),
        "small": Floor(at_most="limit"),
        "leaks": Floor(at_most=0),
    }
    monkeypatch.setitem(floors.FLOORS, "fixed", own)
    assert run_with("fixed", Table(rows)) == int(bool(missed))
    out, err = capsys.readouterr()
    assert re.findall(r"missed its floor: (.*)", err) == missed
    assert ("at least 2: MISSED. Why. |" if "fast" in missed else "| 2.00 | at least 2 |") in out


def test_writing_replaces_one_table_and_its_chart(copy, run_with):
    before, old, after = page.split(copy, "peers")
    table = Table({"A": 7, "B": Figure(0.5, ".0%")}, chart=lambda path: path.touch())
    run_with("peers", table)
    assert page.split(copy, "peers")[1] == old
    run_with("peers", table, "--write")
    new = [["Figure", "Measured"], ["A", "7.00"], ["B", "50%"]]
    assert page.split(copy, "peers") == (before, new, after)
    assert copy.with_name("peers.png").exists()


def test_writing_a_group_keeps_the_other_groups_and_fills_the_details(copy, run_with):
    with copy.open("a") as file:
        file.write("<!-- new -->\n<!-- /new -->\n<!-- new-details -->\n<!-- /new-details -->\n")
    for value, labels in (("1", ["A: x", "A: y"]), ("2", ["B: x"]), ("3", ["A: z"])):
        rows = {label: [value] * 2 for label in labels}
        table = Table(rows, "abc", grouped=True, details=Table(rows, "def", grouped=True))
        run_with("new", table, "--write")
    rows = [["A: z", "3", "3"], ["B: x", "2", "2"]]
    assert page.split(copy, "new")[1] == [[*"abc"], *rows]
    assert page.split(copy, "new-details")[1] == [[*"def"], *rows]


def test_another_processor_may_not_write(copy, run_with, monkeypatch, capsys):
    monkeypatch.setattr(page, "this_processor", lambda: "Other")
    before = copy.read_text()
    assert (run_with("peers", Table({"A": 1}), "--write"), copy.read_text()) == (2, before)
    assert "<!-- processor: Other -->" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("kernels --write --max-tokens=4", "drop --max-tokens"),
        ("kernels compare --write", "no table for compare"),
        ("peers --write", "needs --openvino"),
        ("compare --against=.", "a folder that holds a forerun package"),
        ("gguf-startup", "need --files"),
        ("gguf --files a.gguf", "needs --llama-server"),
        ("gguf --files a.gguf --draft-file b.gguf --llama-server c", "cannot read"),
        ("gguf-accuracy --files a.gguf --llama-server missing", "give a llama-server binary"),
        ("gguf-accuracy --files a.gguf --llama-server /bin/true", "as llama-server does"),
        ("heads", "needs --heads"),
        ("gsm8k --data=.", "give its folder with --data"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_runs(arguments, remedy, copy, capsys):
    before = copy.read_text()
    assert runner.main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), copy.read_text()) == ("", 1, before)
    assert remedy in err


@pytest.mark.parametrize(
    ("family", "model", "name"), [(25, 1, "Zen 3"), (25, 17, "Zen 4"), (6, 207, "Some CPU")]
)
def test_the_processors_name(family, model, name, tmp_path):
    text = f"cpu family\t: {family}\nmodel\t\t: {model}\nmodel name\t: Some CPU\n"
    (tmp_path / "cpuinfo").write_text(text)
    assert page.this_processor(tmp_path / "cpuinfo") == name
