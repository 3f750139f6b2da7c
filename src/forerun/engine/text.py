"""A reply's text as it grows: whole characters only, and cut at the first stop string."""

from collections.abc import Sequence

from forerun.checkpoints.tokenizer import Tokenizer

# A character spans at most four tokens; past that, broken bytes are just broken.
_MAX_UNFINISHED = 8


class TextStream:
    def __init__(
        self, tokenizer: Tokenizer | None, stops: Sequence[str], before: list[int]
    ) -> None:
        """`before` is what the text continues: some tokenizers drop a text's leading space."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._previous = before[-4:]
        self._unfinished: list[int] = []
        self._given = 0  # characters of the unfinished tokens that are already out
        self._held = ""

    def push(self, token: int) -> str:
        self._unfinished.append(token)
        text = self.preview([])
        whole = text.rstrip("\ufffd")
        if whole != text and len(self._unfinished) < _MAX_UNFINISHED:
            self._given += len(whole)
            return self._release(whole)
        if text or self._given:
            self._previous = self._unfinished
        self._unfinished, self._given = [], 0
        return self._release(text)

    def finish(self) -> str:
        return "" if self.stopped else self._held + self.preview([])

    def preview(self, tokens: list[int]) -> str:
        """What these tokens would add."""
        if self._tokenizer is None:
            return ""
        known = len(self._tokenizer.decode(self._previous)) + self._given
        return self._tokenizer.decode(self._previous + self._unfinished + tokens)[known:]

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        safe = min((overlap_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def overlap_start(text: str, stop: str) -> int:
    """Where the longest end of the text starts that could grow into the stop."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
