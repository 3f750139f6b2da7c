"""Turns a reply's tokens into text as they come, in whole characters, up to a stop string."""

import codecs
from collections.abc import Sequence
from itertools import compress

from forerun.tokenizer.thoughts import Place
from forerun.tokenizer.tokenizer import Tokenizer

_Utf8 = codecs.getincrementaldecoder("utf-8")


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""
        self._shown: list[bool] = []  # for each held character

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, new: str, shown: bool = True) -> str:
        """Returns the text that is safe to pass on. What is not `shown` only counts for stops."""
        if self.stopped:
            return ""
        text = self._held = self._held + new
        self._shown += [shown] * len(new)
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, self.found = min(found)
            return self._take(at)
        return self._take(min((overlap_start(text, s) for s in self._stops), default=len(text)))

    def finish(self) -> str:
        return "" if self.stopped else self._take(len(self._held))

    def _take(self, length: int) -> str:
        taken = "".join(compress(self._held[:length], self._shown))
        self._held, self._shown = self._held[length:], self._shown[length:]
        return taken


class Detokenizer:
    """Decodes the tokens' bytes as a stream of UTF-8.

    The tokenizer's own `DecodeStream` would not do: with byte fallback, it turns a whole run of
    byte tokens into U+FFFD if one character in it is unfinished or broken.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stops: Sequence[str],
        before: list[int],
        thinking: bool = False,
    ) -> None:
        """`before` is what the text continues: some tokenizers drop a text's leading space.
        `thinking` means that the prompt has opened the thoughts."""
        self._tokenizer = tokenizer
        self._stops, self._cutter = stops, StopStrings(stops)
        self._utf8 = _Utf8("replace")
        self._previous: list[int] = []  # the last token that has text, if any
        self._place = Place(thinking)
        if tokenizer:
            self._decode(tokenizer.tail(before))

    @property
    def stopped(self) -> bool:
        return self._cutter.stopped

    def push(self, token: int) -> str:
        special = self._tokenizer.hidden.get(token) if self._tokenizer else None
        text = self._decode([token])
        if special and special != text and any(special in stop for stop in self._stops):
            return self._cutter.push(special, shown=False) + self._cutter.push(text)
        is_marker = text and self._tokenizer and token in self._tokenizer.thought_tokens
        # A marker comes whole, with its token, since that tells it from the same letters as text.
        return self._cutter.push(text) + (self._cutter.finish() if is_marker else "")

    def finish(self) -> str:
        rest = self._place.unshown + self._utf8.decode(b"", final=True)
        return self._cutter.push(rest) + self._cutter.finish()

    def preview(self, tokens: list[int]) -> str:
        """Returns the text that these tokens would add, without adding them. Part of a character is
        spelt in bytes, as in logprobs."""
        before = self._utf8, self._previous, self._place
        self._utf8 = _Utf8("backslashreplace")
        self._utf8.setstate(before[0].getstate())
        text = self._decode(tokens) + self._utf8.decode(b"", final=True)
        self._utf8, self._previous, self._place = before
        return text

    def _decode(self, tokens: list[int]) -> str:
        if (tokenizer := self._tokenizer) is None:
            return ""
        text = ""
        for token in tokens:
            piece = marker = tokenizer.thought_tokens.get(token, "")
            if not marker and token not in tokenizer.hidden:
                piece = self._utf8.decode(tokenizer.token_bytes(token, self._previous))
                self._previous = [token]
            self._place, piece = tokenizer.thought_format.shown(self._place, piece, bool(marker))
            text += piece
        return text


def overlap_start(text: str, stop: str) -> int:
    """Returns where the longest end of the text starts that could grow into the stop."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
