"""`forerun models` lists the models on this machine."""

import dataclasses
import json
from typing import Annotated

import typer
from rich.cells import cell_len

from forerun.api.inventory import Entry, inventory
from forerun.cli.terminal import note, printable
from forerun.common.shell import command_line


def models(
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    entries = inventory()
    if as_json:
        print(json.dumps({"models": list(map(dataclasses.asdict, entries))}))
        return
    if not entries:
        note("There are no models on this machine: get one with `forerun pull MODEL`.")
        return
    # No cell is wrapped or cut, so that names can be copied.
    rows = [["NAME", "SIZE", "WEIGHTS", "NATIVE", "DRAFT"], *map(_cells, entries)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True))
        print("  ".join(cells).rstrip(), flush=True)
    for problem in (entry.problem for entry in entries if entry.problem):
        note(_one_line(problem))


def _cells(entry: Entry) -> list[str]:
    if entry.draft:
        draft = command_line(entry.draft) + ("" if entry.draft_on_disk else " (to download)")
    else:
        draft = "lookup + recycle" if entry.native else "-"
    size, native = f"{entry.bytes / 1e9:.2f} GB", "yes" if entry.native else "no"
    return list(
        map(_one_line, (command_line(entry.name), size, entry.weights or "-", native, draft))
    )


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
