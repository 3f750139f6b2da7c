"""Prefix reuse: a new sequence starts as a fork of the one that shares most of its tokens."""

from bisect import bisect_left
from collections.abc import Hashable
from operator import attrgetter

from forerun.backends.model import KVSequence, Model

# Finished sequences stay for later requests: the newest always, older ones within this limit.
IDLE_BYTES = 256 << 20
# What a sequence weighs in Python, which counts where the model's own cache is small or absent.
_BYTES_PER_TOKEN, _BYTES_PER_SEQUENCE = 40, 1024

_SHARE_FREED = 8  # a turn frees one in this many of a sequence's pages, and at least one

_TOKENS = attrgetter("tokens")


def common_length(a: list[int], b: list[int]) -> int:
    """By bisection, since comparing slices is far faster than a Python loop."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class PrefixCache:
    """A sequence is only ever reused for another of the same `origin`: its scope, and whatever
    else, beside its tokens, its cache depends on."""

    def __init__(self, model: Model) -> None:
        self.idle_bytes: float = IDLE_BYTES
        self.idle_multiple = 0  # that limit rises to this many times the largest finished sequence
        self._model = model
        self._live: dict[KVSequence, Hashable] = {}  # None, if it must not be reused
        self._idle: dict[KVSequence, Hashable] = {}  # the next to give up pages first
        # The idle ones of each origin, sorted by tokens, so that the best match is a neighbour.
        self._sorted: dict[Hashable, list[KVSequence]] = {}
        self._idle_size = 0

    def open(self, tokens: list[int], origin: Hashable, limit: int | None = None) -> KVSequence:
        """Reuses at most `limit` tokens, and never the last, since its logits are needed."""
        wanted = tokens[:-1][:limit] if self._model.shares_prefixes else []
        live = [held for held, own in self._live.items() if own == origin]
        length, source = max(
            ((common_length(wanted, s.tokens), s) for s in live + self._neighbours(wanted, origin)),
            key=lambda match: match[0],
            default=(0, None),
        )
        sequence = source.fork(length) if source and length else self._model.new_sequence()
        self._live[sequence] = origin if self._model.shares_prefixes else None
        if length and source in self._idle:
            self._idle[source] = self._idle.pop(source)  # it has been of use
        self.fit(self.idle_bytes)
        return sequence

    def adopt(self, sequence: KVSequence) -> None:
        """Takes a sequence that was filled elsewhere, so its tokens do not say what it holds."""
        self._live[sequence] = None

    def close(self, sequence: KVSequence, reusable: bool = True) -> None:
        origin = self._live.pop(sequence)
        if origin is None or not reusable or not sequence.tokens:
            return sequence.release()
        sequence.commit([])
        self.idle_bytes = max(self.idle_bytes, self.idle_multiple * self._size(sequence))
        self.fit(self.idle_bytes, spared=self._keep(sequence, origin))

    def clear(self) -> bool:
        """Drops the finished sequences. Returns whether there were any."""
        any_idle = bool(self._idle)
        for held in list(self._idle):
            self._remove(held).release()
        return any_idle

    def invalidate(self) -> None:
        """The model has changed, so nothing that it has computed may be reused."""
        self.clear()
        self._live = dict.fromkeys(self._live)

    def size(self) -> int:
        """In bytes. A shared prefix counts once for each that holds it."""
        return self._idle_size + sum(map(self._size, list(self._live)))

    def fit(self, limit: float, spared: KVSequence | None = None) -> None:
        """Frees pages from the ends of the finished sequences, each in turn. Dropping the oldest
        whole would leave nothing to conversations that take turns and do not quite fit."""
        page = self._model.page_tokens
        while self._idle_size > limit and (
            oldest := next((held for held in self._idle if held is not spared), None)
        ):
            origin, pages = self._idle[oldest], -(-len(oldest.tokens) // page)
            length = (pages - -(-pages // _SHARE_FREED)) * page
            self._remove(oldest)
            if length and not self._holds(oldest.tokens[:length], origin):
                self._keep(oldest.fork(length), origin)
            oldest.release()

    def _keep(self, sequence: KVSequence, origin: Hashable) -> KVSequence:
        """Returns the idle sequence that now holds its tokens. None is ever a prefix of another."""
        for held in self._neighbours(sequence.tokens, origin):
            if held.tokens == sequence.tokens[: len(held.tokens)]:
                self._remove(held).release()
            elif held.tokens[: len(sequence.tokens)] == sequence.tokens:
                sequence.release()
                sequence = self._remove(held)
        alike = self._sorted.setdefault(origin, [])
        alike.insert(bisect_left(alike, sequence.tokens, key=_TOKENS), sequence)
        self._idle[sequence] = origin
        self._idle_size += self._size(sequence)
        return sequence

    def _remove(self, sequence: KVSequence) -> KVSequence:
        alike = self._sorted[origin := self._idle.pop(sequence)]
        del alike[bisect_left(alike, sequence.tokens, key=_TOKENS)]
        if not alike:
            del self._sorted[origin]
        self._idle_size -= self._size(sequence)
        return sequence

    def _holds(self, tokens: list[int], origin: Hashable) -> bool:
        return any(s.tokens[: len(tokens)] == tokens for s in self._neighbours(tokens, origin))

    def _neighbours(self, tokens: list[int], origin: Hashable) -> list[KVSequence]:
        alike = self._sorted.get(origin, [])
        at = bisect_left(alike, tokens, key=_TOKENS)
        return alike[max(at - 1, 0) : at + 1]

    def _size(self, sequence: KVSequence) -> int:
        model = self._model
        slots = -(-len(sequence.tokens) // model.page_tokens) * model.page_tokens
        return slots * (model.bytes_per_token + _BYTES_PER_TOKEN) + _BYTES_PER_SEQUENCE
