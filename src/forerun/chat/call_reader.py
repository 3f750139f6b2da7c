"""Reads tool calls in any form as they are written, and gives their arguments as JSON."""

import json
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeVar

import regex

from forerun.chat.form_rules import pattern_of
from forerun.chat.raw_values import RawValue, RawValues
from forerun.chat.tools import Tool
from forerun.engine.detokenizer import overlap_start
from forerun.sampling.schemas import kind_of
from forerun.tokenizer.call_forms import BARE_KEY, CallForm

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields when it needs more text

_WORDS = {"True": "true", "False": "false", "None": "null"}
_SPACED = {",": ", ", ":": ": "}
_JSON_ESCAPES = '"\\/bfnrtu'
_LITERAL_START = regex.compile(r"\s*(?:[-\d\[{]|(?:true|false|null|True|False|None)\s*\Z)")


@dataclass(frozen=True)
class Piece:
    kind: Literal["thought", "content", "call", "arguments"]  # a call's text is the tool's name
    text: str


class CallReader:
    """Takes a reply's text from the end of its content on. It reads nothing after a text that
    is no call."""

    def __init__(self, form: CallForm, tools: Sequence[Tool], spelt: Callable[[str], str]) -> None:
        """`spelt` gives a text of the form as the reader will get it."""
        self.inside_call = False
        self._form, self._tools, self._spelt = form, {tool.name: tool for tool in tools}, spelt
        self._quote = spelt(form.notation.quote)
        self._unread = ""
        self._pieces: list[Piece] = []
        self._reading = self._calls()

    def push(self, text: str) -> list[Piece]:
        self._unread, self._pieces = self._unread + text, []
        next(self._reading, None)
        return self._pieces

    @property
    def has_read_all(self) -> bool:
        """Whether the text so far ends with a call, whose closing markers may be left out."""
        tails = "|".join(map(self._pattern, self._form.tails))
        rest = rf"(?:{tails}|\s*\}})?(?:{self._pattern(self._form.closing)})?\s*"
        return not self.inside_call and bool(regex.fullmatch(rest, self._unread))

    def _calls(self) -> Reading[None]:
        form = self._form
        name = f"(?P<name>{'|'.join(map(regex.escape, self._tools))})"
        head = "|".join(
            self._pattern(head, name=name) + r"(?=[^\w.:-])" * head.endswith("$name")
            for head in form.heads
        )
        tail = "|".join(map(self._pattern, form.tails))
        before = f"(?:{self._pattern(form.opening.removeprefix(form.trigger))})?"
        while True:
            found = yield from self._match(rf"{before}\s*(?:{head})")
            self._pieces.append(Piece("call", found["name"]))
            self.inside_call, before = True, self._pattern(form.joint)
            if form.argument:
                yield from self._arguments(self._tools[found["name"]], tail)
            else:
                yield from self._value()
                before = f"(?:{tail}){before}"
            self.inside_call = False

    def _arguments(self, tool: Tool, tail: str) -> Reading[None]:
        form, raw_values, comma = self._form, RawValues(tool), ""
        before, after = form.argument.split("$value")
        key = rf'(?P<key>{BARE_KEY}|"(?:[^"\\]|\\.)*")'
        start = self._pattern(before.removesuffix("\n"), key=key) + "\n" * before.endswith("\n")
        self._emit("{")
        pattern = f"(?:{self._pattern(form.separator)})?{start}|{tail}"
        while (name := (yield from self._match(pattern))["key"]) is not None:
            name = _unquoted(name)
            self._emit(f'{comma}"{_escaped(name)}": ')
            comma = ", "
            if form.raw and (value := raw_values.of(name)).strings:
                yield from self._raw_value(self._spelt(after), value)
            else:
                yield from self._value()
                yield from self._match(self._pattern(after))
        self._emit("}")

    def _raw_value(self, after: str, value: RawValue) -> Reading[None]:
        """Holds the text back for as long as it may spell another kind of value."""
        end = after.removeprefix("\n")
        while value.other_kinds:
            text, ended, rest = self._unread.partition(end)
            if ended and (literal := self._literal(text, value)):
                self._unread = rest
                return self._emit(literal)
            sure = text[: overlap_start(text, end)]
            if ended or not _LITERAL_START.match(sure, partial=True):
                break
            yield
        yield from self._text(end, "\n" * (end != after))

    def _literal(self, text: str, value: RawValue) -> str | None:
        with suppress(ValueError, RecursionError):  # which is quick, however long the text
            return (
                text.strip()
                if kind_of(json.loads(text, parse_constant=int)) & value.other_kinds
                else None
            )
        reader = CallReader(self._form, (), self._spelt)
        reader._reading = reader._value()
        literal = "".join(piece.text for piece in reader.push(text + " "))
        with suppress(ValueError, RecursionError):
            kind = kind_of(json.loads(literal, parse_constant=int))
            if not reader._unread.strip() and kind & value.other_kinds:
                return literal
        return None

    def _value(self) -> Reading[None]:
        """Reads one value in any notation."""
        quotes = "|".join(map(regex.escape, filter(None, [self._quote, '"', "'"])))
        brackets, last = "", ""
        while brackets or not last:
            is_key = brackets.endswith("{") and last in ("{", ",")
            word = rf"(?:{BARE_KEY})(?=\s*:)" if is_key else r"[\w.+-]+(?=[^\w.+-])"
            last = (yield from self._match(rf"\s*({quotes}|[][{{}},:]|{word})"))[1]
            if last == self._quote:
                yield from self._text(last)
            elif last in ('"', "'"):
                yield from self._string(last)
            elif last in ("{", "[", "]", "}", ",", ":"):
                brackets = brackets[:-1] if last in "]}" else brackets + last.strip(",:")
                self._emit(_SPACED.get(last, last))
            else:
                self._emit(f'"{_escaped(last)}"' if is_key else _WORDS.get(last, last))

    def _string(self, quote: str) -> Reading[None]:
        """Reads a string of JSON or Python, after its opening quote."""
        self._emit('"')
        while (run := (yield from self._match(rf"(?s)(?:[^\\{quote}]|\\.)+|{quote}"))[0]) != quote:
            self._emit(re.sub(r'(?s)\\.|["\x00-\x1f]', _as_json, run))
        self._emit('"')

    def _text(self, end: str, layout: str = "") -> Reading[None]:
        """Reads a string without escapes, up to `end` and any `layout` before that."""
        self._emit('"')
        while end not in self._unread:
            sure = self._unread[: overlap_start(self._unread, end)].removesuffix(layout)
            self._unread = self._unread[len(sure) :]
            self._emit(_escaped(sure))
            yield
        text, _, self._unread = self._unread.partition(end)
        self._emit(_escaped(text.removesuffix(layout)) + '"')

    def _match(self, pattern: str) -> Reading[regex.Match[str]]:
        while not (found := regex.match(pattern, self._unread)):
            yield
        self._unread = self._unread[found.end() :]
        return found

    def _pattern(self, text: str, **patterns: str) -> str:
        return pattern_of(self._spelt(text), **patterns)

    def _emit(self, text: str) -> None:
        self._pieces.append(Piece("arguments", text))


def _unquoted(key: str) -> str:
    with suppress(ValueError):
        return str(json.loads(key)) if key[0] == '"' else key
    return key


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_json(found: re.Match[str]) -> str:
    text = found[0]
    if text[0] == "\\" and text[1] in _JSON_ESCAPES:
        return text
    return "'" if text == "\\'" else _escaped(text)
