"""Colours a block of code one line at a time."""

from rich.style import Style

_UNCLOSED = (("Literal", "String"), ("Comment", "Multiline"))


class Highlighter:
    def __init__(self, language: str) -> None:
        self._lexer = None
        self._opening = ""  # the line that began a string or a comment which is still open
        if language:
            from rich.syntax import Syntax  # Pygments is slow to import

            self._lexer = Syntax("", language.split()[0], tab_size=0).lexer
            self._theme = Syntax.get_theme("ansi_light")  # the terminal's own colours

    def spans(self, line: str) -> list[tuple[str, Style]]:
        if self._lexer is None:
            return [(line, Style.null())]
        text, spans = f"{self._opening}{line}\n", []
        kind: tuple[str, ...] = ()
        for start, kind, part in self._lexer.get_tokens_unprocessed(text):
            part = part[max(len(self._opening) - start, 0) :].removesuffix("\n")
            spans.append((part, self._theme.get_style_for_token(kind)))
        self._opening = (self._opening or text) if kind[:2] in _UNCLOSED else ""
        # Some lexers rewrite or skip text that they do not understand.
        return spans if "".join(part for part, _ in spans) == line else [(line, Style.null())]
