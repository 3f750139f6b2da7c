"""Writes streamed text to a terminal, wrapped at words.

What has been written is never redrawn, so a token costs the same however long the reply is. Text
whose look is not yet known is shown as a preview at the end of the last row.
"""

import re
from collections.abc import Callable, Iterable
from itertools import groupby

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.style import Style

Spans = Iterable[tuple[str, Style]]

WIDE = "\u3001-\u30ff\u3400-\u9fff\uff01-\uff60"  # scripts without spaces, which break anywhere
_WORDS = re.compile(f"( *)([{WIDE}]|[^ {WIDE}]+|$)")
_SAVE_CURSOR, _ERASE_FROM_SAVED = "\x1b7", "\x1b8\x1b[K"


class WrappedText:
    def __init__(self, console: Console, write: Callable[[str], None]) -> None:
        self.console, self._write = console, write
        self._width = console.width
        self._column = self._margin_width = self._spaces = 0
        self._margin = ""  # what a wrapped row starts with
        self._unwritten: list[str] = []
        self._has_preview = False

    @property
    def room(self) -> int:
        """The cells left in this row. A terminal treats its last column specially."""
        return self._width - 1 - self._column - self._spaces

    def start_line(self, prefix: str, margin: str, style: Style) -> None:
        self.verbatim([(prefix, style)])
        if cell_len(margin) <= self._width // 2:
            self._margin, self._margin_width = self._styled([(margin, style)]), cell_len(margin)

    def words(self, spans: Spans) -> None:
        """Writes whole words. One that is longer than a row is left for the terminal to wrap."""
        letters = [(letter, style) for text, style in spans for letter in text]
        for found in _WORDS.finditer("".join(letter for letter, _ in letters)):
            self._spaces += len(found[1])
            if not found[2]:
                return
            if cell_len(found[2]) > self.room and self._column > self._margin_width:
                self._unwritten.append("\n" + self._margin)
                self._column, self._spaces = self._margin_width, 0
            runs = groupby(letters[slice(*found.span(2))], lambda each: each[1])
            self.verbatim(("".join(letter for letter, _ in run), style) for style, run in runs)

    def verbatim(self, spans: Spans) -> None:
        spans = [(" " * self._spaces, Style.null()), *spans]
        self._unwritten.append(self._styled(spans))
        self._column += sum(cell_len(text.expandtabs()) for text, _ in spans)
        self._column, self._spaces = (self._column - 1) % self._width + 1 if self._column else 0, 0

    def end_line(self) -> None:
        self._unwritten.append("\n")
        self._column = self._margin_width = self._spaces = 0
        self._margin, self._width = "", self.console.width

    def flush(self, preview: str = "", style: Style | None = None) -> None:
        """Sends the text to the terminal, and replaces the last preview."""
        text = _ERASE_FROM_SAVED * self._has_preview + "".join(self._unwritten)
        preview = preview.expandtabs()
        preview = set_cell_size(preview, min(cell_len(preview), max(self.room, 0)))
        self._unwritten, self._has_preview = [], bool(preview)
        if preview:
            shown = self._styled([(preview, style or Style.null())])
            text += _SAVE_CURSOR + " " * self._spaces + shown
        if text:
            self._write(text)

    def _styled(self, spans: Spans) -> str:
        plain = self.console.no_color
        return "".join((s.without_color if plain else s).render(text) for text, s in spans)
