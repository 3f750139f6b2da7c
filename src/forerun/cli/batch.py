"""`forerun batch` answers a file of prompts."""

import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from forerun.api.prompt_files import records_in
from forerun.api.reasoning import merged_options, method_of
from forerun.api.records import MAX_CONCURRENCY
from forerun.api.tables import EXPECTED_KEYS
from forerun.batch.cluster import run_on_ray
from forerun.batch.jobs import expected_key
from forerun.batch.lines import Input, Line, spooled
from forerun.batch.output import opened
from forerun.batch.task import Task
from forerun.cli import options
from forerun.cli.options import Option, option
from forerun.cli.terminal import note, progress
from forerun.common.errors import ForerunError, require_extra
from forerun.common.textfiles import read_lines, stream_lines

_REASONING = {
    "reason": Option(
        bool,
        "Answer by branching, as `forerun reason` does. The options below imply it, and --top-p "
        "then limits the first tokens.",
    ),
    **{name: each for name, each in options.METHOD.items() if name != "top_p"},
    "expected": Option(
        str,
        f"Score the answers against this column. Default: the first of {', '.join(EXPECTED_KEYS)}.",
        "COLUMN",
    ),
}


@options.with_option_groups
def batch(
    loading: options.Loading,
    request: options.Request,
    reasoning: Annotated[options.Given, {"Reasoning": _REASONING}],
    file: Annotated[
        Path, typer.Argument(help="Prompts: JSON Lines, CSV, or one per line; - is standard input.")
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="The file to write or resume. Default: standard output."),
    ] = None,
    concurrency: Annotated[
        int | None, option("Prompts run at once. Default: automatic.", min=1, max=MAX_CONCURRENCY)
    ] = None,
    ray: Annotated[str | None, option("A Ray cluster to run on, or local.", "ADDRESS")] = None,
    raw: options.Raw = False,
) -> int:
    """Answer a file of prompts. The same command resumes it, and gives the same answers."""
    if ray is not None:
        require_extra("--ray", "ray", "ray", "pyarrow")
    expected = reasoning.pop("expected", None)
    if expected is not None and not reasoning.setdefault("reason", True):
        raise ForerunError("--expected scores reasoning, so leave --no-reason out")
    task = Task(loading, {"seed": 0} | request | reasoning, raw, concurrency, expected)
    branches, shared = merged_options(task.options, {})
    if branches:
        method_of(shared)  # a mistake should not wait for a download
    name = "standard input" if str(file) == "-" else str(file)
    piped = name != str(file)
    if not piped and out and out.exists() and file.exists() and out.samefile(file):
        raise ForerunError(f"the input and the output are one file, {file}: name another output")
    text = stream_lines(sys.stdin.buffer, name) if piped else read_lines(file)
    with spooled(records_in(text, name)) as source:
        _check(source, name, task)
        task = replace(task, is_openai=source.is_openai)
        with opened(None if str(out) == "-" else out, source, task) as output:
            before = output.totals.copy()
            task = replace(task, date=output.date or task.date)
            # Ray's workers fingerprint their own copies of the model.
            if output.model and (ray is None or before["lines"] == source.count):
                output.require_model(task.fingerprint(source.exact))
            if done := before["lines"]:
                note(f"{out} has {done} of the {source.count} results already")
            started = time.perf_counter()
            if done < source.count:
                left = islice(source.encoded(), done, None)
                if ray is None:
                    results = task.run(options.load_and_announce(loading), left)
                    output.require_model(task.fingerprint(source.exact))
                    started = time.perf_counter()
                else:
                    results = run_on_ray(
                        ray, task, left, source.count - done, source.exact, output.require_model
                    )
                with closing(results), progress("Prompts", done, source.count) as report:
                    for result in results:
                        output.write(result)
                        report(output.totals["lines"], source.count)
    _note_totals(output.totals, output.totals - before, time.perf_counter() - started)
    return 1 if output.totals["errors"] else 0


def _check(source: Input, name: str, task: Task) -> None:
    if not source.count:
        raise ForerunError(f"{name} has no prompts")
    if source.is_openai:
        require_extra("OpenAI's batch format", "server", "pydantic")
        if task.raw or task.expected is not None:
            raise ForerunError(f"{name} is in OpenAI's format, so leave --raw and --expected out")
    records = (Line.decode(line).record for line in source.encoded())
    all_reason = merged_options(task.options, {})[0] and not source.is_openai
    if all_reason and not any(expected_key(record, task.expected) for record in records):
        if task.expected is not None:
            raise ForerunError(f"no line of {name} has an answer under {task.expected!r:.60}")
        note("no line has an expected answer: to measure accuracy, give --expected COLUMN")


def _note_totals(totals: Counter[str], new: Counter[str], seconds: float) -> None:
    answered = totals["lines"] - totals["errors"]
    speed = f"{new['tokens']} tokens in {seconds:.1f} s, {new['tokens'] / seconds:.1f} tokens/s"
    earlier = f"; {totals['tokens']} tokens in all" if totals != new else ""
    note(f"{answered} of {totals['lines']} lines answered: {speed}{earlier}")
    if totals["cut"]:
        note(f"{totals['cut']} of the replies were cut off before their end", style="yellow")
    if totals["errors"]:
        note(f'{totals["errors"]} failed: their results have "error" and "line"', style="red")
    if scored := totals["scored"]:
        shares = [f"{totals[key] / scored:.1%} ({totals[key]})" for key in ("correct", "greedy")]
        note(
            f"accuracy on {scored} lines: {shares[0]} by reasoning, {shares[1]} by greedy decoding"
        )
