"""Reads tables of prompts: CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from forerun.api.prompt_templates import PromptTemplate, listed
from forerun.common.errors import ForerunError
from forerun.common.textfiles import MAX_BYTES, is_broken

HEAD_LINES = 50  # the header is looked for in these
EXPECTED_KEYS = ("expected", "expected_answer", "answer")  # each may hold a prompt's right answer
SUFFIXES = (".csv", ".tsv", ".tab")

_DELIMITERS = "\t;,|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_STATED_DELIMITER = re.compile(r'(?i)"?sep=([^"])"?\W*')  # Excel's first line
_LONGEST_HEADER = 100_000
_USUAL = {"id", "question", "text", "input", "instruction", "query", "answer", "message"}
_NAME = re.compile(r"[^\W\d][\w.-]*(?: [\w.-]+)?")


@dataclass(frozen=True)
class Header:
    line: int  # counted from 0
    end: int  # the line after it, since a cell may have line breaks
    delimiter: str
    cells: list[str]
    is_spaced: bool  # a space follows each delimiter, as in a table that was typed

    @property
    def columns(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def keys(self) -> list[str]:
        """The columns, with a name for each that has none."""
        return [column or f"column {n}" for n, column in enumerate(self.columns, 1)]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.columns))

    @property
    def prompt_column(self) -> str | None:
        keys = set(map(plain_key, self.columns))
        if "prompt" in keys:
            return "prompt"
        return "question" if "question" in keys and keys.intersection(EXPECTED_KEYS) else None


def plain_key(key: str) -> str:
    """Returns a column's name as a key of ours would be spelt."""
    return re.sub("[ -]", "_", key.lower())


def header_in(head: list[str], name: str, template: PromptTemplate | None) -> Header | None:
    """Returns the header, or None if this is no table. Raises if no header has the template's
    columns or, with no template, a column named prompt."""
    suffix = Path(name).suffix.lower()
    stated = _STATED_DELIMITER.fullmatch(head[0]) if head else None
    declared = suffix in SUFFIXES or bool(stated)
    declared |= bool(template and template.missing(["prompt"]))  # which is all that text has
    filled = [index for index, line in enumerate(head) if line.strip()][bool(stated) :]
    candidates = [
        header
        for index in filled
        for delimiter in (stated[1] if stated else _DELIMITERS + _ONE_COLUMN)
        if (header := _header(head, index, delimiter))
        if header.cells[1:] or stated or delimiter == _ONE_COLUMN
    ]
    # Prose has commas too, so elsewhere than in a .csv it takes a line of bare names.
    named = [h for h in candidates if h.cells[1:] and _is_names(h, h.line == filled[0])]
    fitting = [
        h for h in candidates if (not template.missing(h.columns) if template else h.prompt_column)
    ]
    for header in fitting:
        above = (h for h in named if h.line < header.line and _is_names(h, spaced=False))
        if any(h.filled == len(header.cells) for h in above):
            break  # it is a row that holds the word
        below = (h for h in fitting if h.line > header.line and h.filled > 1)
        if header.filled == 1 and header.columns[0] and any(_heads_rows(h, head) for h in below):
            continue  # it is a title that is the word
        on_top = header.line == filled[0] and (header in named or not header.cells[1:])
        if declared or on_top or (header in named and _heads_rows(header, head)):
            return header
    if not declared:
        candidates = [
            header
            for header in named
            if header.line == filled[0] and _heads_rows(header, head)
            if _USUAL.intersection(map(str.lower, header.columns))
            or (suffix != ".txt" and _is_names(header, spaced=False))
        ]
    if not candidates:
        if stated:
            raise ForerunError(f"{name} has no prompts")
        return None
    likeliest = _likeliest(candidates, head)
    _require_text(likeliest.cells, name, likeliest.line + 1)
    if template:
        template.require(likeliest.columns, name)
    raise ForerunError(
        f"{name} is a table with no column named prompt (it has {listed(likeliest.columns)}): name "
        "one so, give batch or bench a --template, or put a prompt on each line of a .txt file"
    )


def cells_in(
    lines: Iterable[str], header: Header, name: str
) -> Iterator[tuple[int, dict[str, str], ForerunError | None]]:
    """Yields each row that is not empty: the number of its first line, its cells, and its fault."""
    keys = header.keys
    _require_text(keys, name, header.line + 1)
    lower = [key.lower() for key in keys]
    if len(set(lower)) < len(lower):
        twice = next(key for key in lower if lower.count(key) > 1)
        raise ForerunError(f"{name} has two columns named {twice!r:.60}: rename one")
    csv.field_size_limit(MAX_BYTES)
    below = (line + "\n" for line in islice(lines, header.end, None))
    reader = csv.reader(
        below, delimiter=header.delimiter, strict=True, skipinitialspace=header.is_spaced
    )
    number, last = header.end + 1, len(keys) - 1
    try:
        for cells in reader:
            _require_text(cells, name, number)
            fault = None
            if "".join(cells[last + 1 :]).strip():
                fault = ForerunError("the row has more cells than the header: quote its text")
                cells[last:] = [header.delimiter.join(cells[last:])]
            if "".join(cells).strip():
                yield number, dict(zip_longest(keys, cells[: last + 1], fillvalue="")), fault
            number = header.end + 1 + reader.line_num
    except csv.Error as error:
        raise ForerunError(
            f"{name} has a broken row at line {number} ({error}): check its quotation marks"
        ) from None


def _require_text(cells: list[str], name: str, number: int) -> None:
    """A table has one encoding, so one bad row shows that others may be misread too."""
    if is_broken("".join(cells)):
        raise ForerunError(
            f"{name} is not UTF-8 text (in line {number}): save it as UTF-8, which Excel calls "
            '"CSV UTF-8"'
        )


def _header(head: list[str], index: int, delimiter: str) -> Header | None:
    with suppress(csv.Error):
        lines = [line[:_LONGEST_HEADER] + "\n" for line in head[index:]]
        reader = csv.reader(lines, delimiter=delimiter)
        cells = next(reader)
        if is_spaced := bool(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:]):
            cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        return Header(index, index + reader.line_num, delimiter, cells, is_spaced)
    return None


def _likeliest(candidates: list[Header], head: list[str]) -> Header:
    """Returns the header to show in a message: the first that is as wide as the rows below it."""
    regular = [h for h in candidates if h.filled > 1 and _heads_rows(h, head) and head[h.end :]]
    return max(regular or candidates[:1], key=lambda header: len(header.cells))


def _is_names(header: Header, spaced: bool) -> bool:
    """Returns whether the cells look like names. Unless `spaced`, none may follow a space."""
    names = header.columns if spaced else [cell.rstrip() for cell in header.cells]
    return (
        (spaced or not header.is_spaced)
        and header.filled >= min(2, len(names) - 1)
        and all(map(_NAME.fullmatch, filter(None, names)))
    )


def _heads_rows(header: Header, head: list[str]) -> bool:
    """Returns whether the next row has as many cells."""
    below = (line + "\n" for line in head[header.end :] if line.strip())
    with suppress(csv.Error):  # a cell past the module's limit on size
        return len(next(csv.reader(below, delimiter=header.delimiter), [])) == len(header.cells)
    return True
