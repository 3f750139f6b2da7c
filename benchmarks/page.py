"""Updates a benchmark's table in the docs, between `<!-- NAME -->` and `<!-- /NAME -->`.

All tables come from one processor, which the page names in `<!-- processor: NAME -->`.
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


def require_processor(page: Path) -> None:
    named, own = re.search("<!-- processor: (.+?) -->", page.read_text()), this_processor()
    if not named or named[1] != own:
        raise ForerunError(
            f"all tables in {page.name} come from one processor, and that is not this one: to "
            f"measure them all again here, give it the marker <!-- processor: {own} -->"
        )


def write(page: Path, name: str, table: Table) -> None:
    before, old, after = split(page, name)
    rows = table.texts()
    if table.grouped and old[:1] == [list(table.columns)]:
        rows = [row for own in (_by_group(old[1:]) | _by_group(rows)).values() for row in own]
    page.write_text(before + markdown(table.columns, rows) + after)
    if table.details:
        write(page, f"{name}-details", table.details)
    if table.chart:
        table.chart(page.with_name(f"{name}.png"))


def _by_group(rows: list[list[str]]) -> dict[str, list[list[str]]]:
    groups = {}
    for row in rows:
        groups.setdefault(row[0].partition(": ")[0], []).append(row)
    return groups
