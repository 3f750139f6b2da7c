"""Respells text from one tokenizer's tokens in another's, a token at a time."""

import re
from collections.abc import Sequence
from functools import lru_cache

from forerun.common.prefixes import common_length
from forerun.tokenizer.tokenizer import LONGEST_CHARACTER, Tokenizer

Ids = tuple[int, ...]

_CACHED = 1 << 15
_WORD_START = re.compile(rb" \S")  # never joins the token before it


class Speller:
    """Continues texts in one tokenizer's tokens. Only the last token can change, since BPE's tokens
    are right if each pair of neighbours is."""

    def __init__(self, tokenizer: Tokenizer, expects_more: bool) -> None:
        """With `expects_more`, line breaks at the end are split as if a line followed them."""
        self._tokenizer, self._expects_more = tokenizer, expects_more
        self.bytes_of = lru_cache(_CACHED)(self._bytes_of)
        self._joined = lru_cache(_CACHED)(self._join)

    def tail(self, ids: Sequence[int]) -> Ids:
        """Returns the last token, and those before it that its first character starts in."""
        for start in range(len(ids))[: -LONGEST_CHARACTER - 1 : -1]:
            if not (data := self.bytes_of(ids[start])):
                return tuple(ids[start + 1 :])
            if not 0x80 <= data[0] < 0xC0:
                return tuple(ids[start:])
        return tuple(ids[-1:])

    def append(self, tail: Ids, data: bytes) -> tuple[int, Ids]:
        """Returns how many tokens of the tail these bytes change, and the tokens that follow."""
        return self._joined(() if _WORD_START.match(data) else tail, data) if data else (0, ())

    def extended(self, ids: Ids, data: bytes) -> Ids:
        changed, new = self.append(self.tail(ids), data)
        return ids[: len(ids) - changed] + new

    def _bytes_of(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.hidden else self._tokenizer.token_bytes(token)

    def _join(self, tail: Ids, data: bytes) -> tuple[int, Ids]:
        text = b"".join(map(self.bytes_of, tail)) + data
        if self._expects_more and text.endswith(b"\n"):
            ids = self._tokenizer.encode_bytes(text + b"0")[:-1]
        else:
            ids = self._tokenizer.encode_bytes(text)
        same = common_length(list(tail), ids)
        return (len(tail) - same, tuple(ids[same:])) if ids[same:] else (0, ())
