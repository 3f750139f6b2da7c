"""Prefix reuse: a new sequence starts as a fork of the one that shares most of its tokens."""

from forerun.backends.model import Model, Sequence

# Finished sequences stay for later requests: the newest always, older ones within these limits.
IDLE_BYTES = 256 << 20
IDLE_SEQUENCES = 16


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
    def __init__(self, model: Model) -> None:
        self.idle_bytes: float = IDLE_BYTES
        self._model = model
        self._live: list[Sequence] = []
        self._idle: list[Sequence] = []  # oldest first

    def open(
        self, tokens: list[int], limit: int | None = None, origin: int | None = None
    ) -> Sequence:
        """Reuses at most `limit` tokens, and never the last, since its logits are needed."""
        wanted = tokens[:-1][:limit]
        alike = [held for held in self._live + self._idle if held.origin == origin]
        length, source = max(
            ((common_length(wanted, held.tokens), held) for held in alike),
            key=lambda match: match[0],
            default=(0, None),
        )
        sequence = source.fork(length) if source and length else self._model.new_sequence()
        sequence.origin = origin
        self._live.append(sequence)
        self._trim(spare_newest=False)
        return sequence

    def close(self, sequence: Sequence) -> None:
        self._live.remove(sequence)
        sequence.keep([])
        for held in [s for s in self._idle if s.tokens == sequence.tokens[: len(s.tokens)]]:
            self._drop(held)
        self._idle.append(sequence)
        self._trim(spare_newest=True)

    def clear(self) -> None:
        for held in list(self._idle):
            self._drop(held)

    def size(self) -> int:
        """In bytes. A shared prefix counts once for each that holds it."""
        return self._size(self._live + self._idle)

    def fit(self, spare_bytes: float) -> None:
        """Finished sequences give way to running ones."""
        while self._idle and self._size(self._idle) > spare_bytes:
            self._drop(self._idle[0])

    def _trim(self, spare_newest: bool) -> None:
        while len(self._idle) > spare_newest and (
            self._size(self._idle) > self.idle_bytes or len(self._idle) > IDLE_SEQUENCES
        ):
            self._drop(self._idle[0])

    def _size(self, sequences: list[Sequence]) -> int:
        return sum(len(held.tokens) for held in sequences) * self._model.bytes_per_token

    def _drop(self, sequence: Sequence) -> None:
        self._idle.remove(sequence)
        sequence.release()
