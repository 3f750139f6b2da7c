"""Fills a template such as "Translate {text}" from a table's row or a JSON object."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from forerun.common.errors import ForerunError

# Braces around nothing, or around what starts with a quotation mark, are JSON and so are text.
_FIELD = r"""\{(?!\s*["'}])([^{}\n]+)\}"""


class EmptyRowError(ForerunError):
    """All the cells that a template names are empty."""


class PromptTemplate:
    def __init__(self, text: str) -> None:
        # JSON has }} but never {{, so only the latter shows that braces were doubled.
        self._text = text
        self._parts = re.compile(r"\{\{|\}\}|" + _FIELD if "{{" in text else _FIELD)
        self.names = [*dict.fromkeys(filter(None, self._parts.findall(text)))]
        if not self.names:
            raise ForerunError("the template names no column: put one in single braces, as {text}")

    def missing(self, columns: Collection[str]) -> list[str]:
        return [name for name in self.names if _column(name, columns) is None]

    def require(self, columns: Collection[str], file: str) -> None:
        for name in self.missing(columns):
            raise ForerunError(
                f"{file} has no column {name!r:.60} for the template (it has {listed(columns)}): "
                "name one of those, or double the braces if they are text"
            )

    def filled(self, row: Mapping[str, Any]) -> str:
        cells = {}
        for name in self.names:
            if (column := _column(name, row)) is None:
                raise ForerunError(f"the line has no {name!r:.60} for the template")
            cells[name] = as_text(row[column])
        if not "".join(cells.values()).strip():
            raise EmptyRowError(f"there is nothing under {listed(self.names)} for the template")
        return self._parts.sub(lambda part: cells[part[1]] if part[1] else part[0][0], self._text)


def as_text(value: Any) -> str:
    """Returns a JSON value as a cell would hold it."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def listed(columns: Iterable[str]) -> str:
    return f"{', '.join(repr(column) for column in columns if column):.1000}"


def _column(name: str, columns: Collection[str]) -> str | None:
    if name in columns:
        return name
    folded = _folded(name)
    return next((column for column in columns if _folded(column) == folded), None)


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
