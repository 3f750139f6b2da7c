"""Splits a chat reply, as it grows, into thoughts, content and tool calls."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from forerun.engine.detokenizer import StopStrings, overlap_start
from forerun.server.tools import Toolbox
from forerun.tokenizer.thoughts import CLOSING, OPENING, Thoughts


@dataclass(frozen=True)
class Piece:
    kind: Literal["reasoning_content", "content", "name", "arguments"]  # a name starts a call
    text: str


class OutputParser:
    """Each state reads what it can, and returns whether the next state should go on."""

    def __init__(self, thoughts: Thoughts, toolbox: Toolbox, stops: Sequence[str] = ()) -> None:
        """`stops` end the reply where they occur in its content."""
        self._content_stops = StopStrings(stops)
        self._form = form = toolbox.form
        self._heads = {head: f.name for f in toolbox.callable for head in form.heads(f.name)}
        self._required = toolbox.required
        self._state: Callable[[], bool] = {
            Thoughts.NONE: self._answer,
            Thoughts.POSSIBLE: self._start,
            Thoughts.OPEN: self._space_before(self._thoughts),
        }[thoughts]
        self._unread, self._last = "", False
        self._pieces: list[Piece] = []
        self._depth, self._in_string = 0, False

    @property
    def thinking(self) -> bool:
        return self._state == self._thoughts

    @property
    def inside_call(self) -> bool:
        return self._state == self._arguments

    def push(self, text: str, last: bool) -> list[Piece]:
        self._unread, self._last, self._pieces = self._unread + text, last, []
        while self._state():
            pass
        pieces, stops = [], self._content_stops
        for piece in self._pieces:
            if piece.kind == "content":
                pieces.append(Piece("content", stops.push(piece.text)))
            elif not stops.stopped:
                pieces += [Piece("content", stops.finish()), piece]
        pieces += [Piece("content", stops.finish())] if last else []
        return [piece for piece in pieces if piece.text]

    def stops_at(self, text: str) -> bool:
        """Takes the text, and says whether the content has met a stop string."""
        self.push(text, last=False)
        return self._content_stops.stopped

    def _start(self) -> bool:
        begun = self._unread.lstrip()
        if begun.startswith(OPENING):
            return self._go(self._space_before(self._thoughts), begun.removeprefix(OPENING))
        return (self._last or not OPENING.startswith(begun)) and self._go(self._answer)

    def _thoughts(self) -> bool:
        return self._until(CLOSING, "reasoning_content") and self._go(
            self._space_before(self._answer)
        )

    def _answer(self) -> bool:
        if self._form.opening or not self._heads:
            return self._go(self._content)
        if any(self._unread.startswith(head) for head in self._heads):
            return self._go(self._head)
        undecided = any(head.startswith(self._unread) for head in self._heads)
        return (not undecided or (self._last and not self._required)) and self._go(self._content)

    def _content(self) -> bool:
        if self._heads and self._form.opening:
            return self._until(self._form.opening, "content") and self._go(self._head)
        self._pieces.append(Piece("content", self._take(len(self._unread))))
        return False

    def _head(self) -> bool:
        """The grammar allows only markers and white space before it."""
        at = self._unread.find("{")
        for head, name in self._heads.items():
            if at >= 0 and self._unread.startswith(head, at):
                self._pieces.append(Piece("name", name))
                return self._go(self._arguments, self._unread[at + len(head) :])
        return False

    def _arguments(self) -> bool:
        end, closed = len(self._unread), False
        for found in re.finditer(r'\\.?|["{}]', self._unread, re.DOTALL):
            if found[0] == "\\" and not self._last:
                end = found.start()  # what it escapes is yet to come
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif found[0] in "{}" and not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if closed := self._depth < 0:  # this brace is the call's own
                    end, self._depth = found.start(), 0
                    break
        self._pieces.append(Piece("arguments", self._take(end)))
        return closed and self._go(self._head)

    def _until(self, marker: str, kind: Literal["reasoning_content", "content"]) -> bool:
        """White space before the marker is layout, so it is held back too."""
        before, found, after = self._unread.partition(marker)
        if found:
            self._pieces.append(Piece(kind, before.rstrip()))
            self._unread = after
        else:
            sure = before if self._last else before[: overlap_start(before, marker)].rstrip()
            self._pieces.append(Piece(kind, self._take(len(sure))))
        return bool(found)

    def _space_before(self, state: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: bool(self._unread.strip()) and self._go(state, self._unread.lstrip())

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken

    def _go(self, state: Callable[[], bool], unread: str | None = None) -> bool:
        self._state, self._unread = state, self._unread if unread is None else unread
        return True
