"""`forerun batch` answers a file of prompts."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from forerun.api.records import MAX_CONCURRENCY
from forerun.api.tables import EXPECTED_KEYS
from forerun.batch.run import Summary, Terminal, run_batch
from forerun.batch.task import Task
from forerun.cli import options
from forerun.cli.options import Option, option
from forerun.cli.terminal import note, progress
from forerun.common.errors import ForerunError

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
        typer.Option(
            "--out",
            "-o",
            help="The file to write or resume: a table if it ends in .csv or .tsv, or else JSON "
            "Lines. Default: standard output.",
        ),
    ] = None,
    template: options.Template = None,
    system: Annotated[str | None, option("The system message of lines with none.", "TEXT")] = None,
    concurrency: Annotated[
        int | None, option("Prompts run at once. Default: automatic.", min=1, max=MAX_CONCURRENCY)
    ] = None,
    ray: Annotated[str | None, option("A Ray cluster to run on, or local.", "ADDRESS")] = None,
    raw: options.Raw = False,
) -> int:
    expected = reasoning.pop("expected", None)
    if expected is not None and not reasoning.setdefault("reason", True):
        raise ForerunError("--expected scores reasoning, so leave --no-reason out")
    shared = {"seed": 0} | request | reasoning
    task = Task(loading, shared, raw, concurrency, expected, template, system)
    load = partial(options.load_and_announce, loading)
    source, target = (None if str(path) == "-" else path for path in (file, out))
    summary = run_batch(
        task, source, target, ray, Terminal(load, note, partial(progress, "Prompts"))
    )
    _note_summary(summary)
    return 1 if summary.totals["errors"] else 0


def _note_summary(summary: Summary) -> None:
    totals, new, seconds, is_table = summary
    answered, speed = totals["lines"] - totals["errors"], new["tokens"] / (seconds or 1)
    work = f"{new['tokens']} tokens in {seconds:.1f} s, {speed:.1f} tokens/s"
    earlier = f"; {totals['tokens']} tokens in all" if +totals != new else ""
    note(f"{answered} of {totals['lines']} lines answered: {work}{earlier}")
    if totals["cut"]:
        note(f"{totals['cut']} of the replies were cut off before their end", style="yellow")
    if totals["errors"]:
        where = "the last column says why" if is_table else 'see "error" and "line" in the results'
        note(f"{totals['errors']} failed: {where}", style="red")
    if scored := totals["scored"]:
        shares = [f"{totals[key] / scored:.1%} ({totals[key]})" for key in ("correct", "greedy")]
        note(
            f"accuracy on {scored} lines: {shares[0]} by reasoning, {shares[1]} by greedy decoding"
        )
