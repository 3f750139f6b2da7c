"""What each drafter costs and earns, and the one place that calls it."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from forerun.common.errors import first_line, log
from forerun.common.forks import forks_allowed
from forerun.engine.draft import Draft
from forerun.engine.drafter import Context, Drafter

T = TypeVar("T")

_OUTLIER = 3  # a call counts for at most this many usual ones


class DecayingRatio:
    """Of two sums, each of which forgets."""

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self.value = prior
        self._above, self._below, self._keep = prior * weight, weight, 1 - 1 / memory

    def add(self, above: float, below: float = 1.0) -> None:
        self._above = self._above * self._keep + above
        self._below = self._below * self._keep + below
        self.value = self._above / self._below


class Timing:
    """The mean time of a call. One slow call counts for little, and the first for nothing, since it
    may have compiled kernels or loaded a library."""

    def __init__(self, memory: float) -> None:
        self._mean = DecayingRatio(0.0, 1e-9, memory)
        self._last = 0.0

    @property
    def value(self) -> float:
        return self._mean.value

    def add(self, seconds: float, units: float = 1.0) -> float:
        """Returns the seconds that were counted."""
        usual, self._last = self.value or self._last, seconds / units
        if counted := min(seconds, _OUTLIER * usual * units):
            self._mean.add(counted, units)
        return counted


class DrafterStats:
    """Holds only what does not depend on any text, so all scopes share it."""

    def __init__(self, index: int, drafter: Drafter) -> None:
        self.index = index
        self.drafter = drafter
        ours = type(drafter).__module__.startswith("forerun.")
        self._calling: Callable[[], Any] = nullcontext if ours else forks_allowed
        self.call_seconds = Timing(memory=12)
        self.read_seconds = Timing(memory=6)  # per token of backlog
        self.exploration_budget = (
            0.0  # seconds that may be spent on finding out whether it pays again
        )
        self.idle_time = 0.0  # seconds of plain decoding since its last call
        self._serving: dict[Context, bool] = {}
        self._warned: set[str] = set()

    def guarded(self, context: Context, call: Callable[[], T]) -> T | None:
        """A drafter's fault costs that request its guesses, and nothing else."""
        try:
            with self._calling():
                return call()
        except (Exception, SystemExit) as error:
            self._serving[context] = False
            self._warn("failed", f"{type(error).__name__}: {first_line(error)}")
            return None

    def propose(self, drafts: list[Draft]) -> None:
        """After a failed call, each request is asked for alone, to find those at fault."""
        if drafts[1:]:
            with suppress(Exception, SystemExit), self._calling():
                return self.drafter.propose(drafts)
        for draft in drafts:
            self.guarded(draft.context, partial(self.drafter.propose, [draft]))

    def serves(self, context: Context) -> bool:
        if context not in self._serving:
            if not self._may_see(context):
                self._warn(
                    "might carry one scope's text to another", "set its `scoped` if it cannot"
                )
            self._serving[context] = self._may_see(context) and bool(
                self.guarded(context, lambda: self.drafter.applies_to(context))
            )
        return self._serving[context]

    def _may_see(self, context: Context) -> bool:
        return self.drafter.scoped or not context.scope

    def _warn(self, problem: str, detail: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning(f"going on without {self.drafter.name}, which {problem}: {detail}")

    def backlog(self, context: Context) -> int:
        if not self.serves(context):
            return 0
        return self.guarded(context, lambda: int(self.drafter.backlog(context))) or 0

    def release(self, context: Context) -> None:
        if self._may_see(context):
            self.guarded(context, lambda: self.drafter.release(context))
        self._serving.pop(context, None)
