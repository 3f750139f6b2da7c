"""Updates a benchmark's table in the docs, between `<!-- NAME -->` and `<!-- /NAME -->`.

A table of single figures has a column for each processor. A wider table has rows for each.
"""

import platform
import re
from pathlib import Path

from benchmarks.table import Table, markdown
from forerun import ForerunError

_PROCESSORS = {  # by CPUID's family and model
    "Zen 3": (25, [*range(0x10), *range(0x20, 0x60)]),
    "Zen 4": (25, [*range(0x10, 0x20), *range(0x60, 0xB0)]),
    "Zen 5": (26, range(0x80)),
    "Skylake": (6, [85]),
}


def this_processor(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    info = dict(re.findall(r"^(.+?)\s*: (.*)", cpuinfo.read_text(), re.M))
    for name, (family, models) in _PROCESSORS.items():
        if info.get("cpu family") == str(family) and int(info["model"]) in models:
            return name
    return info.get("model name", platform.machine())


def split(page: Path, name: str) -> tuple[str, list[list[str]], str]:
    """Returns the text before a benchmark's table, its header and rows, and the text after it."""
    found = re.match(f"(.*<!-- {name} -->\n)(.*)(<!-- /{name} -->.*)", page.read_text(), re.S)
    if not found:
        raise ForerunError(f"{page.name} has no table for {name}: add its markers, or drop --write")
    lines = [line for line in found[2].splitlines() if line and not line.startswith("|-")]
    return found[1], [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines], found[3]


def write(page: Path, name: str, processor: str, table: Table) -> None:
    """Replaces this processor's figures, and keeps those of the others."""
    before, old, after = split(page, name)
    if not table.by_processor:
        text = table.markdown()
    elif len(table.columns) == 2:
        text = _with_column(old or [table.columns[:1]], processor, table)
    else:
        text = _with_rows(old, processor, table)
    page.write_text(before + text + after)
    if table.details:
        write(page, f"{name}-details", processor, table.details)
    if table.chart and split(page, name)[1][1][0] == processor:  # it shows the first processor
        table.chart(page.with_name(f"{name}.png"))


def _with_column(old: list[list[str]], processor: str, table: Table) -> str:
    (_, *processors), *rows = old
    columns = {name: {row[0]: row[at] for row in rows} for at, name in enumerate(processors, 1)}
    columns[processor] = dict(table.texts())
    labels = dict.fromkeys([*table.rows, *(row[0] for row in rows)])
    rows = [[label, *(column.get(label, "") for column in columns.values())] for label in labels]
    return markdown([table.columns[0], *columns], [row for row in rows if any(row[1:])])


def _with_rows(old: list[list[str]], processor: str, table: Table) -> str:
    groups = {}
    for row in old[1:]:
        groups.setdefault(row[0], []).append(dict(zip(old[0], row, strict=True)))
    header = ["Processor", *table.columns]
    own = [dict(zip(header, [processor, *row], strict=True)) for row in table.texts()]
    if table.grouped:
        earlier = _by_group(groups.get(processor, []), header[1])
        own = [row for rows in (earlier | _by_group(own, header[1])).values() for row in rows]
    groups[processor] = own
    rows = [row for group in groups.values() for row in group]
    header = list(dict.fromkeys([*header, *(column for row in rows for column in row)]))
    return markdown(header, [[row.get(column, "") for column in header] for row in rows], labels=2)


def _by_group(rows: list[dict], label: str) -> dict[str, list[dict]]:
    groups = {}
    for row in rows:
        groups.setdefault(row[label].partition(": ")[0], []).append(row)
    return groups
