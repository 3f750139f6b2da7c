"""What a terminal shows of streamed Markdown, as a terminal emulator sees it."""

import io
import re

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from forerun.cli.markdown import MarkdownStream
from forerun.cli.wrapping import WrappedText

REPLY = '''# A **plan**

Some **bold words that run over the end of a row**, *italic* and `a * b` with [a link](http://x.y).
1. First, a step that is long enough to need a second row
   - nested
> quoted words that are long enough to be wrapped
---
```python
def f():
\t"""One
    two"""
    return 2 ** x  # *not* emphasis, and longer than a row
```
| Name | Count |
|---|--:|
| **a** | 1 |
| b \\| c | 22 |
Done'''
SHOWN = '''A plan

Some bold words that run over the end
of a row, italic and a * b with a link
(http://x.y).
1. First, a step that is long enough to
   need a second row
   • nested
│ quoted words that are long enough to
│ be wrapped
───────────────────────────────────────
── python
def f():
        """One
    two"""
    return 2 ** x  # *not* emphasis, and
 longer than a row
──
 Name    Count
───────────────
 a           1
 b | c      22
Done'''


class Terminal:
    def __init__(self, width=40, height=80, no_color=False):
        self.screen, self.written = pyte.Screen(width, height), []
        self._feed = pyte.Stream(self.screen).feed
        console = Console(file=io.StringIO(), width=width, force_terminal=True, no_color=no_color)
        self.stream = MarkdownStream(WrappedText(console, self._write))

    def _write(self, text):
        self.written.append(text)
        self._feed(text.replace("\n", "\r\n"))

    def show(self, pieces):
        for piece in pieces:
            self.stream.push(piece)
        self.stream.close()
        return self

    @property
    def text(self):
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip()

    def cell(self, word):
        row = next(n for n, text in enumerate(self.screen.display) if word in text)
        return self.screen.buffer[row][self.screen.display[row].index(word)]


@pytest.mark.parametrize("pieces", [[REPLY], REPLY], ids=["whole", "by letter"])
def test_a_reply_is_rendered(pieces):
    terminal = Terminal().show(pieces)
    assert terminal.text == SHOWN
    cell = terminal.cell
    assert [cell(word).bold for word in ("plan", "Some", "bold", "row,", "and a")] == [
        1,
        0,
        1,
        1,
        0,
    ]
    assert cell("italic").italics
    assert cell("link").underscore
    assert "default" == cell("Done").fg != cell("def").fg != cell("One").fg == cell("two").fg


@given(st.lists(st.integers(0, len(REPLY)), max_size=60))
@settings(max_examples=20)
def test_the_screen_does_not_depend_on_the_tokens(cuts):
    cuts = [0, *sorted(cuts), len(REPLY)]
    assert Terminal().show(map(REPLY.__getitem__, map(slice, cuts, cuts[1:]))).text == SHOWN


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24 and 2 * 3 * 4",
        "x**2 + y**2 and (a)*(b)*(c)",
        "Call __init__ in my_own_file.py",
        r"\(x^2\) and C:\dir\(a)",
        "<b>HTML</b> &lt; <!-- a comment -->",
        "rm *.txt *.log and a[1] [2] f[i](x)",
        "one\ntwo\n    # a comment\n[1]: http://a.b",
        "| a pipe\n| and | more",
        "-5 degrees\n#hashtag\n3.14\n1984.",
        "**never closed, and `this",
    ],
)
def test_what_is_not_meant_as_markdown_is_shown_as_it_is(text):
    assert Terminal().show(text).text == Terminal().show([text]).text == text


@given(st.lists(st.sampled_from([*"ab *_`|#>-\n[]()\\~\t", "```", "|-|\n", "1. "]), max_size=40))
@settings(max_examples=300)
def test_no_letter_is_lost(pieces):
    letters = sorted(re.findall("[ab1]", "".join(pieces)))
    assert sorted(re.findall("[ab1]", Terminal(24, 50).show(pieces).text)) == letters


def test_text_cannot_control_the_terminal():
    attack = "\x1b[2J\x07\u202e"
    terminal = Terminal(80).show(f"a{attack}\n```{attack}\n{attack}\n```\n|{attack}|\n|-|\n")
    assert terminal.text.count(r"\x1b[2J\x07\u202e") == 4


def test_unfinished_text_is_visible_at_once():
    terminal = Terminal()
    steps = [("Some **bo", "Some **bo"), ("ld** te", "Some bold te"), ("\n```c\nint x", "int x")]
    for piece, last_row in steps:
        terminal.stream.push(piece)
        assert terminal.text.splitlines()[-1] == last_row


def test_scripts_without_spaces_stream_and_wrap():
    terminal = Terminal(12)
    for letter in "这是**重点**很长的句子":
        terminal.stream.push(letter)
    assert terminal.text == "这是重点很\n长的句子"


@pytest.mark.parametrize(
    ("start", "piece"),
    [("", "word "), ("**", "word "), ("", "word"), ("```\n", "word"), ("|a|\n|-|\n", "|word|\n")],
)
def test_a_long_block_is_neither_held_back_nor_redrawn(start, piece):
    terminal = Terminal(height=1000)
    for each in [start, *[piece] * 600]:
        terminal.stream.push(each)
    assert terminal.text.replace("\n", "").count("word") > 490
    assert sum(map(len, terminal.written)) < 600 * 80
    assert terminal.show([]).text.replace("\n", "").count("word") == 600


def test_no_color_keeps_the_layout():
    terminal = Terminal(no_color=True).show([REPLY])
    assert terminal.text == SHOWN
    assert {cell.fg for row in terminal.screen.buffer.values() for cell in row.values()} == {
        "default"
    }
