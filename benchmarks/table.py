"""What a benchmark returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path


class Figure(float):
    """A number with a format of its own. Other numbers are shown with two decimals."""

    def __new__(cls, value: float, spec: str = ".1f"):
        figure = super().__new__(cls, value)
        figure.spec = spec
        return figure


def megabytes(count: float) -> Figure:
    return Figure(count / 1e6, ",.0f")


@dataclass
class Table:
    rows: dict  # by label: a number or a text, or a list of them if there are several columns
    columns: Sequence[str] = ("Figure", "Measured")  # the first is above the labels
    notes: Sequence[str] = ()  # printed below the table, and not written to the docs
    chart: Callable[[Path], None] | None = None  # draws the table into an image file
    grouped: bool = False  # labels are "group: row", and the docs keep the rows of other groups
    details: "Table | None" = None  # a second table, which the docs hold as NAME-details

    def cells(self, label: str) -> list:
        return row if isinstance(row := self.rows[label], list) else [row]

    def texts(self) -> list[list[str]]:
        return [[label, *map(_text, self.cells(label))] for label in self.rows]

    def markdown(self) -> str:
        return markdown(self.columns, self.texts())


def _text(cell) -> str:
    return cell if isinstance(cell, str) else format(cell, getattr(cell, "spec", ".2f"))


def markdown(columns: Sequence[str], rows: list[list[str]]) -> str:
    header, *lines = ("|" + "".join(f" {c} |" if c else " |" for c in r) for r in [columns, *rows])
    return "\n".join([header, "|---|" + "--:|" * (len(columns) - 1), *lines, ""])
