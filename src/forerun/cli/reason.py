"""`forerun reason` runs chain-of-thought decoding."""

import json
import re
from collections import defaultdict
from typing import Annotated

import typer
from rich import box
from rich.table import Column, Table

from forerun.cli import options
from forerun.cli.generate import names_a_file, read_prompt
from forerun.cli.options import Option
from forerun.cli.replies import ReplyPrinter, note_statistics
from forerun.cli.terminal import console, live_lines, note, printable
from forerun.common.errors import ForerunError
from forerun.engine.events import Event
from forerun.reasoning.branching import DEFAULT_TOKENS, Method
from forerun.reasoning.scoring import Reasoning

_LIMITS = {
    "max_tokens": Option(int, f"The most tokens in a branch. Default: {DEFAULT_TOKENS}."),
    "stop": options.REQUEST["stop"],
    "think": options.REQUEST["think"],
}


@options.with_option_groups
def reason(
    loading: options.Loading,
    method: Annotated[options.Given, {"Branching": options.METHOD}],
    request: Annotated[options.Given, {"Branching": _LIMITS}],
    prompt: Annotated[str, typer.Argument(help="The question, or - for standard input.")],
    system: options.System = None,
    raw: options.Raw = False,
    as_json: options.AsJson = False,
) -> None:
    if names_a_file(prompt) or re.fullmatch(r"\S+\.(jsonl?|csv|tsv|txt)", prompt):
        raise ForerunError(
            f"reason takes one question, and {prompt} is a file's name: give a file that holds one "
            f"as `forerun reason - < {prompt}`, and many as `forerun batch {prompt} --reason`"
        )
    given = read_prompt(prompt, None, system, raw)
    Method(**method)  # a mistake should not wait for a download
    llm = options.load_and_announce(loading)
    pieces: defaultdict[int, list[str]] = defaultdict(list)
    with live_lines() as show:

        def progress(index: int, event: Event) -> None:
            pieces[index].append(event.text)
            tails = (
                (n, len(own), " ".join("".join(own[-20:]).split()))
                for n, own in sorted(pieces.items())
            )
            show([f"{n + 1}: {count:4} tokens  {tail[-56:]}" for n, count, tail in tails])

        result = llm.reason(given, raw=raw, progress=progress, **method, **request)
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    console().print(_table(result))
    if result.answer is None and result.reply.finish_reason == "length":
        note("no branch got as far as an answer: raise --max-tokens", style="yellow")
    note_statistics(ReplyPrinter().print([Event(result.text, [], reply=result.reply)]))


def _table(result: Reasoning) -> Table:
    names = ["confidence", "entropy", "varentropy", "weighted"]
    names = names if result.branches[0].entropy is not None else names[:1]
    figures = (Column(name.capitalize(), justify="right") for name in names)
    table = Table("", "First token", "Answer", *figures, box=box.SIMPLE_HEAD)
    for index, branch in enumerate(result.branches):
        values = (getattr(branch, name) for name in names)
        table.add_row(
            "*" if index == result.winner else "",
            printable(repr(branch.first_token)),
            printable((branch.answer or "(cut off)" * (branch.finish_reason == "length"))[:30]),
            *("" if value is None else f"{value:.3f}" for value in values),
            style="bold" if index == result.winner else None,
        )
    table.caption = f"score {result.score:.3f}"
    return table
