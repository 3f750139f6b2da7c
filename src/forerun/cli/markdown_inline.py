"""Styles the Markdown within a line: emphasis, code and links.

Models also write formulas, paths and names with these signs, so no sign is dropped where that
could change the meaning: `2*3*4`, `__init__`, `\\(x\\)` and HTML are shown as they were written.
"""

import re
from functools import cache
from typing import TYPE_CHECKING

from rich.style import Style

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_STYLES = {"strong": Style(bold=True), "em": Style(italic=True), "s": Style(strike=True)}
_CODE, _LINK, _DIM = Style(color="cyan"), Style(underline=True), Style(dim=True)
_SIGNS = re.compile(r"[*_`~\[\\]")
_OPENER = re.compile(r"(?<![A-Za-z0-9*])\*+(?:[^\s*]|$)|`|~~|\[[^\]]*$|\]\([^)]*$")
_OPERAND = re.compile(r"[A-Za-z0-9)\]/.]$")


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    rules = ["backticks", "emphasis", "escape", "link", "strikethrough"]
    return MarkdownIt("zero").enable(rules).disable("text_join")


def styled(text: str, base: Style) -> tuple[list[tuple[str, Style]], bool]:
    """Returns the text's spans, and whether it has a sign that more text could close."""
    if not _SIGNS.search(text):
        return [(text, base)], False
    spans: list[tuple[str, Style]] = []
    stack = [(base, "", base)]  # a style, and the text that ends it with that text's style
    is_open = False
    for token in _parser().parseInline(text)[0].children or ():
        style = stack[-1][0]
        follows_operand = bool(spans and _OPERAND.search(spans[-1][0]))
        if token.type == "link_open" and follows_operand:  # such as handlers[i](x)
            spans.append(("[", style))
            stack.append((style, f"]({token.attrs['href']})", style))
        elif token.type == "link_open":
            stack.append((style + _LINK, f" ({token.attrs['href']})", style + _DIM))
        elif token.nesting == 1:
            is_operator = token.markup[0] == "*" and follows_operand
            kept = token.markup if is_operator or token.markup[0] == "_" else ""
            spans += [(kept, style)] if kept else []
            stack.append((style if is_operator else style + _STYLES[token.tag], kept, style))
        elif token.nesting == -1:
            spans.append(stack.pop()[1:])
        elif token.type == "code_inline":
            spans.append((token.content, style + _CODE))
        elif token.type == "text_special":
            spans.append((token.content if token.content in "*_`|#" else token.markup, style))
        elif token.content:
            is_open |= len(stack) == 1 and bool(_OPENER.search(token.content))
            spans.append((token.content, style))
    return spans, is_open
