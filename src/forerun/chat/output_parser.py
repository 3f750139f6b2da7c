"""Parses a reply, token by token, into thoughts, content and tool calls."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from forerun.chat.tools import PROMPTED, Toolbox
from forerun.engine.detokenizer import StopStrings, overlap_start
from forerun.tokenizer.thoughts import CLOSING, OPENING, THINK, Thoughts
from forerun.tokenizer.tokenizer import Tokenizer

# In the unread text these stand for markers that are special tokens. No decoded text holds them.
_OPEN, _CLOSE, _CALL = "\ud800", "\ud801", "\ud802"
_WITHOUT_PLACEHOLDERS = str.maketrans("", "", _OPEN + _CLOSE + _CALL)


@dataclass(frozen=True)
class Piece:
    kind: Literal["thought", "content", "call", "arguments"]  # a call's text is the tool's name
    text: str


class OutputParser:
    """Parses one reply. Each state consumes what it can, and returns whether to run the next."""

    def __init__(
        self,
        thoughts: Thoughts,
        tokenizer: Tokenizer | None = None,
        toolbox: Toolbox | None = None,
        stops: Sequence[str] = (),
    ) -> None:
        """`stops` end the reply where they occur in its content."""
        self.thought_tokens = 0
        self._content_stops = StopStrings(stops)
        toolbox = toolbox or Toolbox(PROMPTED)
        form, own = toolbox.form, tokenizer.thought_format if tokenizer else THINK
        # Where markers are tokens, the same letters from other tokens are only text.
        self._thought_tokens = tokenizer.thought_tokens if tokenizer else {}
        self._opening, self._closing = (
            (_OPEN, _CLOSE) if self._thought_tokens else (own.opening, own.closing)
        )
        self._around_answer = own.around_answer
        token = tokenizer.token_id(form.opening) if tokenizer and form.in_template else None
        self._call_token = token if tokenizer and token in tokenizer.hidden else None
        self._call_opening = form.opening if self._call_token is None else _CALL
        self._heads = {head: name for name in toolbox.names for head in form.heads(name)}
        self._ends_of_content: dict[str, Callable[[], bool]] = {}  # each with the state after it
        if self._heads and self._call_opening:
            self._ends_of_content[self._call_opening] = self._head
        if self._thought_tokens:  # the model may think again
            self._ends_of_content[_OPEN] = self._space_before(self._thoughts)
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
    def inside_call(self) -> bool:
        return self._state == self._arguments

    def push(self, token_ids: Sequence[int], text: str, last: bool = False) -> list[Piece]:
        """Takes an event's tokens and text, and returns the pieces that are now certain."""
        if self._thought_tokens.keys() & token_ids:
            text = text.replace(OPENING, _OPEN).replace(CLOSING, _CLOSE)
        self._unread += text + _CALL * (self._call_token in token_ids)
        self._last, self._pieces, was_thinking = last, [], self._state == self._thoughts
        while self._state():
            pass
        self.thought_tokens += was_thinking or self._state == self._thoughts
        pieces, stops = [], self._content_stops
        for piece in self._pieces:
            shown = piece.text.translate(_WITHOUT_PLACEHOLDERS)  # a marker out of place is dropped
            if piece.kind == "content":
                pieces.append(Piece("content", stops.push(shown)))
            elif not stops.stopped:
                pieces += [Piece("content", stops.finish()), Piece(piece.kind, shown)]
        pieces += [Piece("content", stops.finish())] if last else []
        return [piece for piece in pieces if piece.text]

    def stops_at(self, token: int, text: str) -> bool:
        """Takes a token, and returns whether the content has met a stop string."""
        self.push([token], text)
        return self._content_stops.stopped

    def _start(self) -> bool:
        begun = self._unread.lstrip()
        if begun.startswith(self._opening):
            return self._go(self._space_before(self._thoughts), begun.removeprefix(self._opening))
        return (self._last or not self._opening.startswith(begun)) and self._go(self._unwrap)

    def _thoughts(self) -> bool:
        closed = self._until([self._closing], "thought")
        return bool(closed) and self._go(self._space_before(self._unwrap))

    def _unwrap(self) -> bool:
        """Skips the markers that some models put around their answer."""
        if not self._around_answer:
            return self._go(self._answer)
        opening, closing = self._around_answer
        if self._unread.startswith(opening):
            self._ends_of_content[closing] = self._content
            return self._go(self._space_before(self._answer), self._unread.removeprefix(opening))
        return (self._last or not opening.startswith(self._unread)) and self._go(self._answer)

    def _answer(self) -> bool:
        if self._call_opening or not self._heads:
            return self._go(self._content)
        if any(self._unread.startswith(head) for head in self._heads):
            return self._go(self._head)
        undecided = any(head.startswith(self._unread) for head in self._heads)
        return (not undecided or (self._last and not self._required)) and self._go(self._content)

    def _content(self) -> bool:
        if ends := self._ends_of_content:
            found = self._until(list(ends), "content")
            return bool(found) and self._go(ends[found])
        self._pieces.append(Piece("content", self._take(len(self._unread))))
        return False

    def _head(self) -> bool:
        """Finds a call's name. The grammar allows only markers and white space before it."""
        at = self._unread.find("{")
        for head, name in self._heads.items():
            if at >= 0 and self._unread.startswith(head, at):
                self._pieces.append(Piece("call", name))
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

    def _until(self, markers: list[str], kind: Literal["thought", "content"]) -> str:
        """Consumes text up to the first marker, which it returns. White space before is layout."""
        text = self._unread
        if found := re.search("|".join(map(re.escape, markers)), text):
            self._pieces.append(Piece(kind, text[: found.start()].rstrip()))
            self._unread = text[found.end() :]
            return found[0]
        sure = text
        # Thoughts seldom start again, so plain content does not hold white space back for them.
        if not self._last and markers != [_OPEN]:
            sure = text[: min(overlap_start(text, marker) for marker in markers)].rstrip()
        self._pieces.append(Piece(kind, self._take(len(sure))))
        return ""

    def _space_before(self, state: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: bool(self._unread.strip()) and self._go(state, self._unread.lstrip())

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken

    def _go(self, state: Callable[[], bool], unread: str | None = None) -> bool:
        self._state, self._unread = state, self._unread if unread is None else unread
        return True
