"""Runs a batch from its input file to its output."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from forerun.api.llm import LLM
from forerun.api.prompt_files import rows_in
from forerun.api.prompt_templates import PromptTemplate
from forerun.api.reasoning import merged_options, method_of
from forerun.api.tables import SUFFIXES
from forerun.batch.cluster import run_on_ray
from forerun.batch.lines import Input, empty_input
from forerun.batch.output import REMOVED, LinesOutput, Output
from forerun.batch.result_files import beside, locked
from forerun.batch.results import START
from forerun.batch.table_output import STATE, TableOutput
from forerun.batch.task import Task
from forerun.common.errors import ForerunError, require_extra
from forerun.common.textfiles import read_lines, stream_lines

_UNWRITTEN = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")


class Terminal(NamedTuple):
    load: Callable[[], LLM]
    note: Callable[[str], None]
    progress: Callable[[int, int], AbstractContextManager[Callable[[int, int], None]]]


class Summary(NamedTuple):
    totals: Counter[str]  # of lines, and of what `tally` counts
    new: Counter[str]  # the same, of this run alone
    seconds: float
    is_table: bool


def run_batch(
    task: Task, file: Path | None, out: Path | None, ray: str | None, terminal: Terminal
) -> Summary:
    """Answers the lines that `out` has no results for. None is standard input or output."""
    if ray is not None:
        require_extra("--ray", "ray", "ray", "pyarrow")
    with _input(task, file, out, terminal) as source:
        task = replace(task, is_openai=source.is_openai, for_table=_is_table(out))
        if task.for_table and task.is_openai:
            raise ForerunError(f"results in OpenAI's format are JSON Lines, so rename {out}")
        with _output(out, source, task) as output:
            before, task = output.totals.copy(), replace(task, date=output.date or task.date)
            # Ray's workers fingerprint their own copies of the model.
            if output.model and (ray is None or before["lines"] == source.count):
                output.require(task.makers(source.exact))
            if before["lines"]:
                terminal.note(f"{out} has {before['lines']} of the {source.count} results already")
            is_due = before["lines"] < source.count
            seconds = _answer(task, source, output, ray, terminal) if is_due else 0.0
            output.finish()
    return Summary(output.totals, output.totals - before, seconds, task.for_table)


def _answer(
    task: Task, source: Input, output: Output, ray: str | None, terminal: Terminal
) -> float:
    """Returns the seconds that it took, without loading the model."""
    done, started = output.totals["lines"], time.perf_counter()
    orders = (task.order(line.number, line.question, n) for line, n in output.unanswered())
    if ray is None:
        outcomes = task.run(terminal.load(), orders)
        output.require(task.makers(source.exact))
        started = time.perf_counter()
    else:
        outcomes = run_on_ray(ray, task, orders, source.count - done, source.exact, output.require)
    with closing(outcomes), terminal.progress(done, source.count) as report:
        for number, outcome in outcomes:
            output.write(source.line(number), outcome)
            report(output.totals["lines"], source.count)
    return time.perf_counter() - started


@contextmanager
def _input(task: Task, file: Path | None, out: Path | None, terminal: Terminal) -> Iterator[Input]:
    """Reads all of the input, so that no mistake in it or in the options waits for a model."""
    all_reason, shared = merged_options(task.options, {})
    if all_reason:
        method_of(shared)
    if task.raw and task.system is not None:
        raise ForerunError("--system needs a chat, so leave --raw out")
    template = None if task.template is None else PromptTemplate(task.template)
    if file and out and file.exists():
        _require_apart(file, out)
    name = str(file or "standard input")
    text = read_lines(file) if file else stream_lines(sys.stdin.buffer, name)
    header, rows = rows_in(text, name, template)
    with empty_input(header) as source:
        source.copy(rows, task.question_of, templated=template is not None)
        if not source.count:
            raise ForerunError(f"{name} has no prompts")
        if source.is_openai:
            require_extra("OpenAI's batch format", "server", "pydantic")
            if task.raw or task.expected is not None or task.system is not None:
                raise ForerunError(
                    f"{name} is in OpenAI's format, so leave --raw, --system and --expected out"
                )
        elif all_reason and all(line.question.expected is None for line in source.lines()):
            if task.expected is not None:
                raise ForerunError(f"no line of {name} has an answer under {task.expected!r:.60}")
            terminal.note(
                "no line has an expected answer: to measure accuracy, give --expected COLUMN"
            )
        yield source


def _require_apart(file: Path, out: Path) -> None:
    if out.exists() and out.samefile(file):
        raise ForerunError(f"the input and the output are one file, {file}: name another output")
    for own in (beside(out, suffix) for suffix in (REMOVED, STATE, ".part") if out.name):
        if own.exists() and own.samefile(file):
            raise ForerunError(f"{out} needs the name {file} for itself: name another output")


def _is_table(out: Path | None) -> bool:
    if out and out.suffix.lower() in _UNWRITTEN and not out.exists():
        raise ForerunError(f"a batch cannot write {out.suffix}: give the output .csv or .jsonl")
    if out is None or out.suffix.lower() not in SUFFIXES:
        return False
    if not out.exists():
        return True
    if not out.is_file():
        raise ForerunError(f"{out} is no ordinary file, which a table needs: name another output")
    with out.open("rb") as file:
        return file.read(len(START)) != START  # format 1 was JSON Lines under any name


@contextmanager
def _output(out: Path | None, source: Input, task: Task) -> Iterator[Output]:
    if out is None:
        yield Output("standard output", source, task, sys.stdout.buffer)
    elif out.exists() and not out.is_file():
        with out.open("wb") as stream:
            yield Output(str(out), source, task, stream)
    else:
        kind = TableOutput if task.for_table else LinesOutput
        with locked(out), closing(kind(out, source, task)) as output:
            output.resume()
            yield output
