"""Parses a reply, token by token, into thoughts, content and tool calls."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Literal

from forerun.chat.call_reader import CallReader, Piece
from forerun.chat.tools import Toolbox
from forerun.engine.detokenizer import StopStrings, overlap_start
from forerun.engine.events import Event
from forerun.tokenizer.call_forms import HERMES, MARKER
from forerun.tokenizer.thoughts import CLOSING, OPENING, THINK, Thoughts
from forerun.tokenizer.tokenizer import Tokenizer

# In the unread text, surrogates stand for markers that are special tokens. No decoded text has any.
_OPEN, _CLOSE, _FIRST_OF_CALLS = "\ud800", "\ud801", 0xD802
_MOST_TRIED = 16
_PLACEHOLDER = re.compile("[\ud800-\udfff]")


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
        tools = toolbox.callable if toolbox else []
        form = tokenizer.tool_use.form if tokenizer and tools else HERMES
        own = tokenizer.thought_format if tokenizer else THINK
        # Where markers are tokens, the same letters from other tokens are only text.
        self._thought_tokens = tokenizer.thought_tokens if tokenizer else {}
        self._opening, self._closing = (
            (_OPEN, _CLOSE) if self._thought_tokens else (own.opening, own.closing)
        )
        self._around_answer = own.around_answer
        hidden = tokenizer.hidden if tokenizer and tools and not form.headers else {}
        marks = sorted(marker for marker in form.markers if marker in hidden.values())
        stand_ins = {marker: chr(_FIRST_OF_CALLS + index) for index, marker in enumerate(marks)}
        self._stand_ins = {t: stand_ins[text] for t, text in hidden.items() if text in stand_ins}
        spelt = partial(MARKER.sub, lambda found: stand_ins.get(found[0], found[0]))
        self._make_reader = partial(CallReader, form, tools, spelt)
        self._reader, self._trigger = self._make_reader(), spelt(form.trigger) if tools else ""
        self._bare_heads = [h.replace("$name", t.name) for t in tools for h in form.bare_heads]
        self._ends_of_content: dict[str, Callable[[], bool]] = {}  # each with the state after it
        if tools:
            triggers = filter(None, [self._trigger, form.other_trigger])
            self._ends_of_content |= dict.fromkeys(triggers, self._calls)
        if self._thought_tokens:  # the model may think again
            self._ends_of_content[_OPEN] = self._space_before(self._thoughts)
        self._required = bool(toolbox and toolbox.required)
        self._state: Callable[[], bool] = {
            Thoughts.NONE: self._answer,
            Thoughts.POSSIBLE: self._start,
            Thoughts.OPEN: self._space_before(self._thoughts),
        }[thoughts]
        self._unread, self._last = "", False
        self._pieces: list[Piece] = []
        self._thought: list[str] = []  # the text of the last thoughts
        self._has_answered = self._were_closed = False

    @property
    def stop(self) -> str | None:
        """The stop string that ended the content."""
        return self._content_stops.found

    @property
    def inside_call(self) -> bool:
        return self._reader.inside_call

    def take(self, event: Event) -> list[Piece]:
        """Takes an event, and returns the pieces that are now certain."""
        return self.push(
            event.token_ids, event.text, event.reply.finish_reason if event.reply else None
        )

    def push(
        self, token_ids: Sequence[int], text: str, finish_reason: str | None = None
    ) -> list[Piece]:
        if self._thought_tokens.keys() & token_ids:
            text = text.replace(OPENING, _OPEN).replace(CLOSING, _CLOSE)
        self._unread += text + "".join(self._stand_ins.get(token, "") for token in token_ids)
        last = finish_reason is not None
        self._last, self._pieces, was_thinking = last, [], self._state == self._thoughts
        while self._state():
            pass
        self.thought_tokens += was_thinking or self._state == self._thoughts
        self._has_answered |= any(p.kind != "thought" and p.text.strip() for p in self._pieces)
        if finish_reason == "stop" and (self._state == self._thoughts or not self._has_answered):
            self._pieces += self._answer_in("".join(self._thought))
        pieces, stops = [], self._content_stops
        for piece in self._pieces:
            shown = _PLACEHOLDER.sub("", piece.text)  # a marker out of place is dropped
            if piece.kind == "content":
                pieces.append(Piece("content", stops.push(shown)))
            elif not stops.stopped:
                pieces += [Piece("content", stops.finish()), Piece(piece.kind, shown)]
        pieces += [Piece("content", stops.finish())] if last else []
        runs = groupby((piece for piece in pieces if piece.text), lambda piece: piece.kind)
        return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]

    def _answer_in(self, thought: str) -> list[Piece]:
        """Finds the answer of a model that never closes its thoughts, or writes nothing else."""
        # Thoughts may speak of a call before they make one. No grammar has checked either.
        starts = re.finditer(re.escape(self._trigger), thought) if self._trigger else ()
        for start in list(starts)[-_MOST_TRIED:]:
            reader = self._make_reader()
            pieces = reader.push(thought[start.end() :])
            if pieces and reader.has_read_all and _have_json_arguments(pieces):
                return pieces
        return [Piece("content", thought.strip())]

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
        if self._were_closed:
            self._thought.clear()
        self._thought.append(self._pieces[-1].text)
        self._were_closed = bool(closed)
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
        begun, heads = self._unread.lstrip(), self._bare_heads
        if any(begun.startswith(head) for head in heads):
            return self._go(self._calls)
        undecided = any(head.startswith(begun) for head in heads)
        return (not undecided or (self._last and not self._required)) and self._go(self._content)

    def _content(self) -> bool:
        if ends := self._ends_of_content:
            found = self._until(list(ends), "content")
            return bool(found) and self._go(ends[found])
        self._pieces.append(Piece("content", self._take(len(self._unread))))
        return False

    def _calls(self) -> bool:
        self._pieces += self._reader.push(self._take(len(self._unread)))
        return False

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


def _have_json_arguments(pieces: list[Piece]) -> bool:
    texts = "".join("," if piece.kind == "call" else piece.text for piece in pieces)
    try:
        return all(isinstance(each, dict) for each in json.loads(f"[{texts[1:]}]"))
    except (ValueError, RecursionError):
        return False
