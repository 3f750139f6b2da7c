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


def test_writing_replaces_one_processors_column(copy, run_with):
    before, (header, *rows), after = page.split(copy, "kernels")
    table = Table({rows[0][0]: 7, "New": Figure(0.5, ".0%")})
    run_with("kernels", table)
    assert page.split(copy, "kernels")[1] == [header, *rows]
    run_with("kernels", table, "--write", f"--processor={header[1]}")
    blank = [""] * (len(header) - 2)
    expected = [[rows[0][0], "7.00", *rows[0][2:]], ["New", "50%", *blank]]
    expected += [[row[0], "", *row[2:]] for row in rows[1:]]
    assert page.split(copy, "kernels") == (before, [header, *expected], after)
    run_with("kernels", Table({"New": 1}), "--write", "--processor=Other")
    assert page.split(copy, "kernels")[1][:2] == [[*header, "Other"], [*expected[1], "1.00"]]


def test_writing_replaces_one_processors_rows_and_only_its_chart(copy, run_with):
    before, (header, *rows), after = page.split(copy, "peers")
    chart = copy.with_name("peers.png")
    for value in ("1", "2"):
        table = Table({"A": [value] * 4}, header[1:], chart=lambda path: path.touch())
        run_with("peers", table, "--write", "--processor=Other")
    added = ["Other", "A", *"2222"]
    assert page.split(copy, "peers") == (before, [header, *rows, added], after)
    assert not chart.exists()
    run_with("peers", table, "--write", f"--processor={rows[0][0]}")
    others = [row for row in rows if row[0] != rows[0][0]]
    assert page.split(copy, "peers")[1][1:] == [[rows[0][0], *added[1:]], *others, added]
    assert chart.exists()


def test_writing_a_group_keeps_the_other_groups_and_fills_the_details(copy, run_with):
    copy.write_text("<!-- new -->\n<!-- /new -->\n<!-- new-details -->\n<!-- /new-details -->\n")
    for value, labels in (("1", ["A: x", "A: y"]), ("2", ["B: x"]), ("3", ["A: z"])):
        rows = {label: [value] * 2 for label in labels}
        table = Table(rows, "abc", grouped=True, details=Table(rows, "def", grouped=True))
        run_with("new", table, "--write", "--processor=P")
    rows = [["P", "A: z", "3", "3"], ["P", "B: x", "2", "2"]]
    assert page.split(copy, "new")[1] == [["Processor", *"abc"], *rows]
    assert page.split(copy, "new-details")[1] == [["Processor", *"def"], *rows]


def test_writing_fills_empty_markers(copy, run_with):
    copy.write_text("a\n<!-- new -->\n<!-- /new -->\nb\n")
    assert run_with("new", Table({"x": 1}), "--write", "--processor=P") == 0
    assert "a\n<!-- new -->\n| Figure | P |\n|---|--:|\n| x | 1.00 |\n<!-- /" in copy.read_text()
    run_with("new", Table({"y": 2}, by_processor=False), "--write")
    assert page.split(copy, "new")[1] == [["Figure", "Measured"], ["y", "2.00"]]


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
