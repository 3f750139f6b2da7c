"""The running averages that the planner keeps for each drafter, scope and request."""

from collections import defaultdict

from forerun.engine.planner.calibration import Calibration, new_request_bias
from forerun.engine.planner.settings import Settings


class DecayingRatio:
    """The ratio of two exponentially decaying sums. Each update scales both by 1 - 1/memory."""

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self.value = prior
        self._above, self._below, self._decay = prior * weight, weight, 1 - 1 / memory

    def add(self, above: float, below: float = 1.0) -> None:
        self._above = self._above * self._decay + above
        self._below = self._below * self._decay + below
        self.value = self._above / self._below


class Timing(DecayingRatio):
    """The mean time of a call. The first call is left out, since it may have compiled kernels."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(0.0, 0.0, settings.timing_memory)
        self._last, self._outlier = 0.0, settings.outlier

    def record(self, seconds: float, units: float = 1.0) -> float:
        """Adds a call's time, capped if it is an outlier. Returns the seconds that were counted."""
        usual, self._last = self.value or self._last, seconds / units
        if counted := min(seconds, self._outlier * usual * units):
            self.add(counted, units)
        return counted


class DrafterStats:
    """What a drafter costs. None of it depends on any text, so all scopes share it."""

    def __init__(self, index: int, settings: Settings) -> None:
        self.index = index
        self.call_s = Timing(settings)
        self.prefill_s = Timing(settings)  # per token of backlog
        self.exploration_budget = 0.0  # seconds, saved since its last call, to see if it pays again


class ScopeStats:
    """What has been learnt from one scope's texts. It shapes the drafts, so no other may use it."""

    def __init__(self, settings: Settings, drafters: list[DrafterStats]) -> None:
        self.calibrations: defaultdict[bool, Calibration] = defaultdict(Calibration)  # by greedy
        self.usual_min_path_prob = DecayingRatio(*settings.usual_min_path_prob)
        # The share of the most that a call could have gained that it did gain.
        self.efficiency = {drafter: DecayingRatio(*settings.efficiency) for drafter in drafters}
        # Tokens per request and pass, after the drafter's costs.
        self.profit = {drafter: DecayingRatio(*settings.profit) for drafter in drafters}
        # Tokens for each plan of a lone request when no drafter was promising, after all its costs.
        self.blind_profit = DecayingRatio(*settings.blind_profit)


class RequestStats:
    """What has been learnt about one request."""

    def __init__(self, settings: Settings, scope: ScopeStats) -> None:
        self.scope, self.bias = scope, new_request_bias()
        self.speedup = DecayingRatio(*settings.speedup)
        self.resting = 0  # passes, for which it gets no draft tokens
