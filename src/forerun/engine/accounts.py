"""What each drafter costs and earns, and the one place that calls it."""

from collections.abc import Callable
from typing import TypeVar

from forerun.engine.drafter import Context, Drafter
from forerun.errors import first_line, log

T = TypeVar("T")


class Ratio:
    """Of two sums, each of which forgets."""

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self.value = prior
        self._above, self._below, self._keep = prior * weight, weight, 1 - 1 / memory

    def add(self, above: float, below: float = 1.0) -> None:
        self._above = self._above * self._keep + above
        self._below = self._below * self._keep + below
        self.value = self._above / self._below


class Account:
    def __init__(self, index: int, drafter: Drafter) -> None:
        self.index = index
        self.drafter = drafter
        self.call_seconds = Ratio(0.0, 1e-9, memory=12)
        self.read_seconds = Ratio(0.0, 1e-9, memory=6)  # per token of backlog
        # The share of the most that a call could have added to the pass that it did add.
        self.yield_ = Ratio(0.8, 1.0, memory=12)
        self.profit = Ratio(1.0, 2.0, memory=64)  # tokens per request and pass, after its costs
        self.credit = 0.0  # seconds that may be spent on finding out whether it pays again
        self.rested = 0.0  # seconds of plain decoding since its last call
        self._serving: dict[Context, bool] = {}
        self._warned = False

    def guarded(self, contexts: list[Context], call: Callable[[], T]) -> T | None:
        """A drafter's fault costs those requests its guesses, and nothing else."""
        try:
            return call()
        except Exception as error:
            self._serving |= dict.fromkeys(contexts, False)
            if not self._warned:
                self._warned = True
                name, kind = self.drafter.name, type(error).__name__
                log.warning(f"going on without {name}, which failed: {kind}: {first_line(error)}")
            return None

    def serves(self, context: Context) -> bool:
        if context not in self._serving:
            self._serving[context] = True
            if not self.guarded([context], lambda: self.drafter.applies_to(context)):
                self._serving[context] = False
        return self._serving[context]

    def backlog(self, context: Context) -> int:
        if not self.serves(context):
            return 0
        return self.guarded([context], lambda: int(self.drafter.backlog(context))) or 0

    def release(self, context: Context) -> None:
        self.guarded([context], lambda: self.drafter.release(context))
        self._serving.pop(context, None)
