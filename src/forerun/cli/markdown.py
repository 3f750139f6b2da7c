"""Renders Markdown in a terminal as it streams, line by line.

rich's own Markdown needs the whole text for each update, and drops HTML and single line breaks.
"""

import re
from collections.abc import Callable

from rich import box
from rich.cells import cell_len
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from forerun.cli.highlighting import Highlighter
from forerun.cli.markdown_inline import styled
from forerun.cli.terminal import printable
from forerun.cli.wrapping import WIDE, WrappedText

_MOST_HELD = 400  # characters that may wait for a closing sign, a space or the end of their line
_TABLE_ROWS = 30  # a longer table is drawn in parts, since its columns must be measured first

_UNDECIDED = re.compile(r"[\s>#*+\d.)_-]*(`{1,2}|~{1,2})?|\s*(```|~~~|\|).*")
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})\s*(.*)")
_RULE = re.compile(r" {0,3}([-*_])( *\1){2,} *")
_PREFIX = re.compile(r"(\s*)((?:> )*(?:>$)?)(?:(?<!    )(#{1,6} +)|( *)([-*+]|\d{1,9}[.)]) +)?")
_WHOLE_WORDS = re.compile(f".*(?:[{WIDE}]|\\S(?=\\s))")
_DELIMITER = re.compile(r":?-+:?")
_DIM, _HEADING = Style(dim=True), Style(bold=True, color="magenta")


class MarkdownStream:
    def __init__(self, out: WrappedText, style: Style | None = None) -> None:
        self._out, self._base = out, style or Style.null()
        self._held = ""  # the part of the current line that has not been written
        self._style: Style | None = None  # that of the current line, once its start is written
        self._fence = ""  # what opened the block of code that this line is in
        self._highlighter = Highlighter("")
        self._rows: list[str] = []  # of a table

    def push(self, text: str) -> None:
        *lines, self._held = (self._held + printable(text.replace("\r", ""))).split("\n")
        for line in lines:
            self._end_line(line)
        self._held = self._advance(self._held)
        self._out.flush(self._held, self._style or self._base)

    def close(self) -> None:
        if self._held or self._style is not None:
            self._end_line(self._held)
        self._held = ""
        self._end_table()
        self._out.flush()

    def _advance(self, text: str) -> str:
        """Writes as much of an unfinished line as is certain, and returns the rest."""
        if self._fence:
            if self._style is None and cell_len(text.expandtabs()) <= self._out.room:
                return text
            self._style = self._base  # it has outgrown the preview, and gets no colours
            self._out.verbatim([(text, self._base)])
            return ""
        is_long = len(text) > _MOST_HELD
        if self._style is None:
            if _UNDECIDED.fullmatch(text) and len(text) <= _MOST_HELD * (10 if "|" in text else 1):
                return text
            text = self._start_line(text)
        assert self._style is not None
        words = found[0] if (found := _WHOLE_WORDS.match(text)) else ""
        is_endless = len(text) - len(words) > _MOST_HELD
        spans, is_open = styled((text if is_endless else words).expandtabs(4), self._style)
        if is_open and not is_long:
            return text
        self._out.words(spans)
        return "" if is_endless else text[len(words) :]

    def _end_line(self, text: str) -> None:
        is_whole, write = self._style is None, self._out.verbatim
        if self._fence:
            if is_whole and text.strip().startswith(self._fence) and not text.strip(" \t`~"):
                self._fence = ""
                write([("──", _DIM)])
            else:
                spans = self._highlighter.spans(text) if is_whole else [(text, Style.null())]
                write((part, self._base + style) for part, style in spans)
        elif is_whole and text.lstrip().startswith("|"):
            if len(self._rows) == _TABLE_ROWS + 2:
                self._rows = self._end_table()
            self._rows.append(text)
            return
        elif is_whole and (fence := _FENCE.fullmatch(text)):
            self._end_table()
            self._fence, self._highlighter = fence[1], Highlighter(fence[2])
            write([(f"── {fence[2]}".strip(), _DIM)])
        elif is_whole and _RULE.fullmatch(text):
            self._end_table()
            write([("─" * min(self._out.room, 40), _DIM)])
        else:
            text = self._start_line(text) if is_whole else text
            self._out.words(styled(text.expandtabs(4), self._style or Style.null())[0])
        self._out.end_line()
        self._style = None

    def _start_line(self, text: str) -> str:
        """Writes the line's indent, quotation bars and bullet, and returns what follows them."""
        self._end_table()
        found = _PREFIX.match(text)
        assert found
        indent, quotes, heading, inner, marker = found.groups("")
        start = indent.expandtabs(4) + quotes.replace(">", "│") + inner
        bullet = f"{marker if marker[1:] else '•'} " if marker else ""
        self._out.start_line(start + bullet, start + " " * len(bullet), self._base)
        self._style = self._base + _HEADING if heading else self._base
        return text[found.end() :]

    def _end_table(self) -> list[str]:
        """Draws the rows that have gathered, and returns the lines of their header."""
        lines, self._rows = self._rows, []
        rows = [_cells(line) for line in lines]
        is_table = len(rows) > 1 and all(map(_DELIMITER.fullmatch, rows[1]))
        # rich would drop the columns that it has no room for.
        if not is_table or 6 * max(map(len, rows)) > self._out.room:
            for line in lines:
                self._out.verbatim([(line, self._base)])
                self._out.end_line()
            return []
        table = _table(rows, lambda cell: Text.assemble(*styled(cell, self._base)[0]))
        for row in self._out.console.render_lines(table, pad=False):
            self._out.verbatim((part.text, part.style or Style.null()) for part in row)
            self._out.end_line()
        return lines[:2]


def _cells(line: str) -> list[str]:
    cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:]]
    return cells if cells[-1] else cells[:-1] or [""]


def _table(rows: list[list[str]], text_of: Callable[[str], Text]) -> Table:
    width = max(map(len, rows))
    header, delimiters, *body = (row + [""] * (width - len(row)) for row in rows)
    columns = (
        Column(text_of(name), justify="right" if rule.endswith("-:") else "left", overflow="fold")
        for name, rule in zip(header, delimiters, strict=True)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in body:
        table.add_row(*map(text_of, row))
    return table
