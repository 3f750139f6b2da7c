"""The memory that `forerun batch` takes for a spreadsheet."""

import csv
from pathlib import Path

from benchmarks.processes import run_forerun
from benchmarks.settings import Settings, defaults, from_tests
from benchmarks.table import Table, megabytes

_TINY = "tiny"
_SIZES = 10_000, 100_000
# A resume has as many rows left at both sizes, or only the larger would fill the prefix cache.
_LEFT = 1000
_NOTE = "The harbour closed after the river silted up, and for years the warehouses stood empty."


@defaults(model=_TINY)
def tables(settings: Settings) -> Table:
    """Measures the peak memory for a table of 10,000 rows, and for one of 100,000."""
    if settings.model == _TINY:
        model = from_tests("support.py", "with_tokenizer")(settings.work_file("tiny-chat"))
        settings = settings._replace(model=str(model))
    small, large = (_peaks(settings, size) for size in _SIZES)
    rows = {
        run: [megabytes(small[run]), megabytes(large[run]), large[run] / small[run]]
        for run in small
    }
    return Table(rows, ("Run", "10,000 rows, MB", "100,000 rows, MB", "Ratio"))


def _peaks(settings: Settings, size: int) -> dict[str, int]:
    count, left = settings.scaled(size), settings.scaled(_LEFT)
    source, out, stored = map(settings.work_file, ("table.csv", "out.csv", "out.csv.forerun"))
    for old in (out, stored):  # the command would resume from them
        old.unlink(missing_ok=True)

    def peak(numbers) -> int:
        _write(source, numbers)
        options = "--template=hello {Number}", "--max-tokens=1", *settings.flags()
        return run_forerun("batch", source, "-o", out, *options).peak_bytes

    peaks = {"A first run": peak(range(count))}
    with stored.open("r+b") as file:
        file.truncate(stored.stat().st_size * (count - left) // count)
    out.unlink()
    peaks["A resume"] = peak(range(count))
    # Every row moves, and some are replaced.
    peaks["A resume with a changed input"] = peak(reversed(range(left, count + left)))
    return peaks


def _write(path: Path, numbers) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Number", "Note"])
        writer.writerows([number, _NOTE] for number in numbers)
