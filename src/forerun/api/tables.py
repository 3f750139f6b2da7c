"""Reads tables of prompts: CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from forerun.common.errors import ForerunError
from forerun.common.textfiles import MAX_BYTES

HEAD_LINES = 50  # the header is looked for in these
EXPECTED_KEYS = ("expected", "expected_answer", "answer")  # each may hold a prompt's right answer

_SUFFIXES = (".csv", ".tsv", ".tab")
_DELIMITERS = "\t;,|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_USUAL = {"id", "question", "text", "input", "instruction", "query", "answer", "message"}
_NAME = re.compile(r"[^\W\d][\w.-]*(?: [\w.-]+)?")


@dataclass(frozen=True)
class Header:
    line: int  # counted from 0
    delimiter: str
    columns: list[str]

    @property
    def prompt_column(self) -> str | None:
        keys = set(map(plain_key, self.columns))
        if "prompt" in keys:
            return "prompt"
        return "question" if "question" in keys and keys.intersection(EXPECTED_KEYS) else None


def plain_key(key: str) -> str:
    """Returns a column's name as a key of ours would be spelt."""
    return re.sub("[ -]", "_", key.lower())


def header_in(head: list[str], name: str) -> Header | None:
    """Returns the header, or None if this is no table. Raises if no column is named prompt."""
    suffix = Path(name).suffix.lower()
    declared = suffix in _SUFFIXES
    filled = [index for index, line in enumerate(head) if line.strip()]
    candidates = [
        Header(index, delimiter, [cell.strip() for cell in _cells(head[index], delimiter)])
        for index in filled
        for delimiter in (*(d for d in _DELIMITERS if d in head[index]), _ONE_COLUMN)
    ]
    # Prose has commas too, so elsewhere than in a .csv it takes a line of bare names.
    named = [h for h in candidates if h.columns[1:] and _is_names(h, head, h.line == filled[0])]
    for header in candidates:
        if header.prompt_column:
            above = (h for h in named if h.line < header.line and _is_names(h, head, spaced=False))
            if any(len([*filter(None, h.columns)]) == len(header.columns) for h in above):
                break  # it is a row that holds the word
            on_top = header.line == filled[0] and (header in named or not header.columns[1:])
            if declared or on_top or (header in named and _heads_rows(header, head)):
                return header
    if not declared:
        candidates = [
            header
            for header in named
            if header.line == filled[0] and _heads_rows(header, head)
            if _USUAL.intersection(map(str.lower, header.columns))
            or (suffix != ".txt" and _is_names(header, head, spaced=False))
        ]
    if not candidates:
        return None
    columns = max((header.columns for header in candidates), key=lambda c: len([*filter(None, c)]))
    raise ForerunError(
        f"{name} is a table with no column named prompt (it has {str(columns)[1:-1]:.300}"
        "): name one so, or give a prompt per line as JSON Lines or, with no header, as .txt"
    )


def rows_in(
    lines: Iterable[str], header: Header, name: str
) -> Iterator[tuple[int, dict[str, str] | ForerunError]]:
    """Yields each row that is not empty, with the number of its first line."""
    named = [column.lower() for column in header.columns if column]
    if len(set(named)) < len(named):
        twice = next(column for column in named if named.count(column) > 1)
        raise ForerunError(f"{name} has two columns named {twice!r:.60}: rename one")
    csv.field_size_limit(MAX_BYTES)
    below = (line + "\n" for line in islice(lines, header.line + 1, None))
    reader = csv.reader(below, delimiter=header.delimiter, strict=True, skipinitialspace=True)
    number, width = header.line + 2, len(header.columns)
    try:
        for cells in reader:
            if "".join(cells[width:]).strip():
                yield number, ForerunError("the row has more cells than the header: quote its text")
            elif "".join(cells).strip():
                columns = (column or f"column {n}" for n, column in enumerate(header.columns, 1))
                row = zip(columns, header.columns, cells, strict=False)
                yield number, {key: cell for key, titled, cell in row if titled or cell}
            number = header.line + 2 + reader.line_num
    except csv.Error as error:
        raise ForerunError(
            f"{name} has a broken row at line {number} ({error}): check its quotation marks"
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line[:10_000]], delimiter=delimiter))
    return []


def _is_names(header: Header, head: list[str], spaced: bool) -> bool:
    """Returns whether the cells look like names. Unless `spaced`, none may follow a space."""
    cells = _cells(head[header.line], header.delimiter)
    names = [cell.strip() if spaced else cell.rstrip() for cell in cells]
    return sum(map(bool, names)) >= min(2, len(names) - 1) and all(
        map(_NAME.fullmatch, filter(None, names))
    )


def _heads_rows(header: Header, head: list[str]) -> bool:
    """Returns whether the next row has as many cells."""
    below = (line + "\n" for line in head[header.line + 1 :] if line.strip())
    with suppress(csv.Error):  # a cell past the module's limit on size
        return len(next(csv.reader(below, delimiter=header.delimiter), [])) == len(header.columns)
    return True
