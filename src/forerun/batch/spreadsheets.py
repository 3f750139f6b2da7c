"""Writes a table that a spreadsheet opens rightly, and in which no cell becomes a formula."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

MAX_CELL = 32_767  # Excel's limit, in UTF-16 code units
MAX_COLUMNS = 16_384  # Excel's limit

# The escapes are the full-width forms of = + - @.
_FORMULA = re.compile(r"[\t\r]|[\s\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r" *[+-][.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?%? *")
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


def write_table(path: Path, delimiter: str, rows: Iterable[Iterable[str]]) -> int:
    """Returns how many cells start like a formula."""
    formulas = 0
    # Without the byte order mark, Excel reads a legacy encoding. Every cell is quoted, or a
    # spreadsheet that also splits at another delimiter would find a formula inside one.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        for row in map(list, rows):
            writer.writerow(map(_cell, row))
            formulas += sum(map(_is_formula, row))
    return formulas


def fits(text: str) -> bool:
    return len(text) < MAX_CELL // 2 or len(_guarded(text).encode("utf-16-le")) <= 2 * MAX_CELL


def _cell(text: str) -> str:
    if fits(text):
        return _guarded(text)
    return _guarded(text).encode("utf-16-le")[: 2 * MAX_CELL].decode("utf-16-le", "ignore")


def _guarded(text: str) -> str:
    text = _UNWRITABLE.sub("\ufffd", text)
    return f"'{text}" if _is_formula(text) else text


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
