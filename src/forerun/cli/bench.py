"""`forerun bench` times plain against speculative decoding."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich import box
from rich.table import Column, Table

from forerun.api.loading import DEFAULT_MODEL, load_target
from forerun.api.workload import BUILT_IN, read_cases
from forerun.bench.bench import PLAIN, Report, run_cases, summarize
from forerun.bench.drafters import DrafterResult
from forerun.bench.plot import check_plot, plot_speeds
from forerun.cli import options
from forerun.cli.arguments import ModelArgument, add_model
from forerun.cli.options import option
from forerun.cli.terminal import console, note, printable, progress
from forerun.common.errors import ForerunError

_DEPTHS_SHOWN = 8


@options.with_option_groups
def bench(
    loading: options.Loading,
    request: options.Request,
    model_name: ModelArgument = None,
    prompts: options.PromptsFile = None,
    template: options.Template = None,
    compare: Annotated[list[str] | None, option("Time this drafter too. Repeatable.")] = None,
    as_json: options.AsJson = False,
    plot: Annotated[Path | None, option("Save a chart of the speeds.", "FILE")] = None,
) -> int:
    add_model(loading, model_name)
    if template is not None and not prompts:
        raise ForerunError("--template needs a table to fill it from: give --prompts FILE")
    cases = read_cases(prompts, template=template) if prompts else BUILT_IN
    if plot:
        check_plot(plot)
    drafts = [loading.pop("draft", ["auto"]), *([name] for name in compare or ())]
    settings = {name: loading.pop(name) for name in [*loading] if "draft" in name}
    target = load_target(loading.pop("model", DEFAULT_MODEL), **loading)
    engines = {PLAIN: target.with_draft("none")}
    for draft in drafts:
        name = " + ".join(draft)
        name = f"./{name}" if name == PLAIN else name
        engines[name] = target.with_draft(draft, **settings)
        note(engines[name].description)
    with progress("replies") as report_progress:
        report = summarize(cases, run_cases(engines, cases, request, report_progress))

    if as_json:
        descriptions = {name: engine.description for name, engine in engines.items()}
        print(json.dumps({"engines": descriptions, **asdict(report)}))
    else:
        _print(report)
    if plot:
        rows = report.tasks | {"overall": report.overall}
        speeds = {task: {n: r.tokens_per_s for n, r in row.items()} for task, row in rows.items()}
        plot_speeds(plot, target.name, speeds)
    same = all(result.same_text for result in report.overall.values())
    return 0 if same or request.get("accept", "exact") != "exact" else 1


def _print(report: Report) -> None:
    output = console()
    numbers = ("Plain tok/s", "Tok/s", "Speed-up", "Whole request", "Per pass", "Same text")
    for name, overall in report.overall.items():
        if name == PLAIN:
            continue
        columns = (Column(heading, justify="right") for heading in numbers)
        table = Table("Task", *columns, title=printable(f"draft: {name}"), box=box.SIMPLE_HEAD)
        table.caption = "Speed-up is of decoding alone. Per pass: tokens per pass of the model."
        tasks = report.tasks if len(report.tasks) > 1 else {}
        for task, results in [*tasks.items(), ("overall", report.overall)]:
            result = results[name]
            table.add_row(
                printable(task),
                f"{results[PLAIN].tokens_per_s:.1f}",
                f"{result.tokens_per_s:.1f}",
                f"{result.speedup:.2f}x",
                f"{result.request_speedup:.2f}x",
                f"{result.tokens_per_pass:.2f}",
                "yes" if result.same_text else "NO",
                style="bold" if results is report.overall else None,
            )
        output.print(table)
        depths = enumerate(overall.acceptance_by_depth[:_DEPTHS_SHOWN], 1)
        shares = ", ".join(f"{depth}: {share:.0%}" for depth, share in depths)
        output.print(f"Acceptance by depth: {shares or 'nothing was drafted'}", soft_wrap=True)
        output.print(_drafter_table(overall.drafters) if overall.drafters else "")


def _drafter_table(drafters: dict[str, DrafterResult]) -> Table:
    numbers = ("Proposed", "Verified", "Accepted", "Alone", "Calls", "ms/pass", "Time")
    table = Table(
        Column("Drafter", overflow="fold"),
        *(Column(heading, justify="right", no_wrap=True) for heading in numbers),
        caption="Alone: accepted, and proposed by no other. Time: share of decoding.",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )
    for name, own in drafters.items():
        counts = (own.proposed, own.verified, own.accepted, own.accepted_alone, own.calls)
        costs = (f"{own.ms_per_pass:.3f}", f"{own.decode_share:.1%}")
        table.add_row(printable(name), *map(str, counts), *costs)
    return table
