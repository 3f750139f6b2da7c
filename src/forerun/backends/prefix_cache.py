"""The prefix cache: a new sequence starts as a fork of the one that shares most of its tokens."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable
from operator import attrgetter
from random import Random

from forerun.backends.model import FORK_SLACK, PAGE_SLOTS, KVSequence, Model, pages_for
from forerun.common.prefixes import common_length

# Finished sequences stay for later requests: the newest always, older ones within this limit.
IDLE_BYTES = 256 << 20
# What a sequence weighs in Python, which counts where the model's own cache is small or absent.
_BYTES_PER_TOKEN, _BYTES_PER_SEQUENCE = 40, 1024
_SHARE_EVICTED = 8  # one eviction frees one in this many of a sequence's pages, and at least one
_MAX_BRANCH_POINTS = 2  # for each sequence, since each one holds a window's pages
_WIDER_SEARCH = 16  # neighbours on each side to try, if the nearest have freed the window's pages
_LAST_QUESTION = 256  # tokens at the end of a long prompt, which may follow a shared document
_TOKENS = attrgetter("tokens")


class PrefixCache:
    """Holds one model's sequences: the live ones of running requests, and idle ones for reuse.

    A sequence is reused only for another of the same `origin`, which is its scope and whatever else
    its cache depends on.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.idle_bytes: float = IDLE_BYTES
        self.idle_multiple = 0  # that limit rises to this many times the largest finished sequence
        self._live: dict[KVSequence, Hashable] = {}  # None, if it must not be reused
        self._idle: dict[KVSequence, Hashable] = {}  # the next to give up pages first
        # The idle ones of each origin, sorted by tokens, so that the best match is a neighbour.
        self._sorted: dict[Hashable, list[KVSequence]] = {}
        self._unnarrowed: dict[KVSequence, None] = {}  # idle ones that have all their fork points
        self._idle_pages: Counter[Hashable] = Counter()
        self._idle_size, self._random = 0, Random(0)

    def open(
        self, tokens: list[int], origin: Hashable, limit: int | None = None, header: int = 0
    ) -> KVSequence:
        """Starts a sequence that reuses at most `limit` of these tokens, and never the last.

        `header` is where the reply's header starts, up to which the next turn will be the same.
        """
        wanted = tokens[:-1][:limit] if self.model.shares_prefixes else []
        common = _matches(wanted, self._live_of(origin) + self._neighbours(wanted, origin))
        longest = max(common.values(), default=0)
        if all(held.longest_fork(length) < longest for held, length in common.items()):
            common |= _matches(wanted, self._neighbours(wanted, origin, _WIDER_SEARCH))
        source = max(common, key=lambda held: held.longest_fork(common[held]), default=None)
        length = source.longest_fork(common[source]) if source else 0
        sequence = source.fork(length) if source and length else self.model.new_sequence()

        # Behind a window, it stays forkable where texts have branched, as after a system prompt.
        inherited = source.fork_points[:-1] if source else []  # the last is its prompt's end
        branches = {span for span in inherited if span[1] <= length}
        prompt_ends = (s.fork_points[-1][1] for s, n in common.items() if n == longest)
        if PAGE_SLOTS <= longest <= max(prompt_ends, default=0):  # not a reply's continuation
            branches.add((longest, longest))
        sequence.fork_points = [*sorted(branches)[:_MAX_BRANCH_POINTS], self._end_span(len(tokens))]
        # A snapshot weighs much, so none is taken just after the one that it starts from.
        apart = {at for _, at in branches if not length < at <= length + FORK_SLACK}
        sequence.snapshot_points = {*apart, header if header > 0 else len(tokens) - 1}

        self._live[sequence] = origin if self.model.shares_prefixes else None
        if length and source in self._idle:
            self._idle[source] = self._idle.pop(source)  # it has been of use
        self._fit()
        return sequence

    def adopt(self, sequence: KVSequence) -> None:
        """Takes a sequence that was filled elsewhere, so its tokens do not say what it holds."""
        self._live[sequence] = None

    def close(self, sequence: KVSequence, reusable: bool = True) -> None:
        """Ends a live sequence. It stays idle for later requests if it is reusable."""
        origin = self._live.pop(sequence)
        if origin is None or not reusable or not sequence.tokens:
            return sequence.release()
        sequence.commit([])
        size = self.model.cache_bytes(len(sequence.tokens)) + _overhead(sequence)
        self.idle_bytes = max(self.idle_bytes, self.idle_multiple * size)
        self._fit(spared=self._insert(sequence, origin))

    def clear(self) -> bool:
        """Drops the idle sequences. Returns whether there were any."""
        any_idle = bool(self._idle)
        for held in list(self._idle):
            self._remove(held).release()
        return any_idle

    def invalidate(self) -> None:
        """Stops all reuse of what the model has computed so far, because the model has changed."""
        self.clear()
        self._live = dict.fromkeys(self._live)

    def shared_with_live(self, tokens: list[int], origin: Hashable) -> int:
        """Returns how many of these tokens a new sequence would share with a running one."""
        common = _matches(tokens, self._live_of(origin))
        return max((held.longest_fork(length) for held, length in common.items()), default=0)

    def size(self, idle: bool = True) -> int:
        """Returns the bytes in use, with or without the idle sequences. A page counts once."""
        live = {page: size for held in list(self._live) for page, size in held.pages().items()}
        own = (size for page, size in live.items() if not (idle and page in self._idle_pages))
        return sum(own) + idle * self._idle_size

    def narrow_live(self) -> None:
        """Has the live sequences free the pages and snapshots that they can do without."""
        for sequence in self._live:
            sequence.narrow()

    def evict(self, spared: KVSequence | None = None) -> bool:
        """Frees some of the idle pages. Returns False if there are none, or only those `spared`."""
        size = self._idle_size
        while self._idle_size == size:
            if held := next((s for s in self._unnarrowed if s is not spared), None):
                del self._unnarrowed[held]  # pages behind a window and spare snapshots go first
                self._count(held, -1)
                held.narrow()
                self._count(held, 1)
            elif held := next((s for s in self._idle if s is not spared), None):
                self._shorten(held)
            else:
                return False
        return True

    def _shorten(self, sequence: KVSequence) -> None:
        """Cuts off an idle sequence's end, and sends it to the back of the queue.

        Dropping the oldest whole would leave nothing to conversations that take turns and do not
        quite fit. Where a window forces a deeper cut, the cut is made that much less often.
        """
        origin, pages = self._idle.pop(sequence), pages_for(len(sequence.tokens))
        self._idle[sequence], cut = origin, -(-pages // _SHARE_EVICTED)
        length = sequence.longest_fork((pages - cut) * PAGE_SLOTS)
        if self._random.randrange(pages - length // PAGE_SLOTS) < cut:
            self._remove(sequence)
            if length:
                shorter = sequence.fork(length)
                shorter.fork_points = sequence.fork_points
                self._insert(shorter, origin)
            sequence.release()

    def _end_span(self, length: int) -> tuple[int, int]:
        """Returns the fork points at a prompt's end, or all of them if the idle limit allows.

        Until a second text shows where a shared prefix ends, that could be anywhere.
        """
        affordable = self.idle_bytes / (self.model.bytes_per_token or 1)
        if length <= affordable:
            return 0, length
        return max(0, length - int(max(FORK_SLACK, min(affordable, _LAST_QUESTION)))), length

    def _fit(self, spared: KVSequence | None = None) -> None:
        while self._idle_size > self.idle_bytes and self.evict(spared):
            pass

    def _insert(self, sequence: KVSequence, origin: Hashable) -> KVSequence:
        """Makes a sequence idle, unless another holds all its tokens. Returns the one that does."""
        length = len(sequence.tokens)
        for held in self._neighbours(sequence.tokens, origin):
            if held.tokens == sequence.tokens[: len(held.tokens)]:
                self._remove(held).release()
            elif held.tokens[:length] == sequence.tokens and held.longest_fork(length) == length:
                sequence.release()
                return held
        alike = self._sorted.setdefault(origin, [])
        alike.insert(bisect_left(alike, sequence.tokens, key=_TOKENS), sequence)
        self._idle[sequence], self._unnarrowed[sequence] = origin, None
        self._count(sequence, 1)
        return sequence

    def _remove(self, sequence: KVSequence) -> KVSequence:
        alike = self._sorted[origin := self._idle.pop(sequence)]
        del alike[bisect_left(alike, sequence.tokens, key=_TOKENS)]
        if not alike:
            del self._sorted[origin]
        self._unnarrowed.pop(sequence, None)
        self._count(sequence, -1)
        return sequence

    def _count(self, sequence: KVSequence, sign: int) -> None:
        self._idle_size += sign * _overhead(sequence)
        for page, size in sequence.pages().items():
            before = self._idle_pages.pop(page, 0)
            if after := before + sign:
                self._idle_pages[page] = after
            self._idle_size += size * (bool(after) - bool(before))

    def _live_of(self, origin: Hashable) -> list[KVSequence]:
        return [held for held, own in self._live.items() if own == origin]

    def _neighbours(self, tokens: list[int], origin: Hashable, each: int = 1) -> list[KVSequence]:
        alike = self._sorted.get(origin, [])
        at = bisect_left(alike, tokens, key=_TOKENS)
        return alike[max(at - each, 0) : at + each]


def _matches(tokens: list[int], sequences: Iterable[KVSequence]) -> dict[KVSequence, int]:
    return {sequence: common_length(tokens, sequence.tokens) for sequence in sequences}


def _overhead(sequence: KVSequence) -> int:
    return len(sequence.tokens) * _BYTES_PER_TOKEN + _BYTES_PER_SEQUENCE
