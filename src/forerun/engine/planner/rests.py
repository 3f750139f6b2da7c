"""Decides for which passes a request gets no plan, since planning itself takes time."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from forerun.engine.drafter_runner import DrafterRunner
from forerun.engine.planner.drafter_stats import RequestStats, ScopeStats
from forerun.engine.planner.selection import Chosen, Drafts
from forerun.engine.planner.settings import Settings
from forerun.engine.request import RequestState

_MOST_LOSS = 0.1  # tokens. A plan that loses more had a hiccup or an exploration call.


@dataclass(frozen=True)
class Rests:
    settings: Settings
    drafters: DrafterRunner
    stats: Mapping[RequestState, RequestStats]  # the planner's, of each request that it has seen

    def skips(self, req: RequestState, alone: bool) -> bool:
        """Returns whether the request rests in this pass. A batch's rest ends with the batch."""
        if not ((stats := self.stats.get(req)) and stats.resting):
            return False
        rests = True
        if alone:
            unpaid = self._is_unpaid(stats.scope)
            rests = not self.drafters.is_promising(req.context) if unpaid else self._loses(stats)
        stats.resting -= rests
        return rests

    def after_batch(self, drafts: Drafts, chosen: Chosen, prices: list[float]) -> None:
        """Starts a rest for the requests of each scope that this plan gains little."""
        count = sum(map(len, chosen.values()))
        price = (prices[count] - prices[0]) / max(count, 1)
        margins: defaultdict[ScopeStats, float] = defaultdict(float)
        for req, nodes in chosen.items():
            gain = sum(drafts[req].tree.nodes[i].path_prob - price for i in nodes)
            margins[self.stats[req].scope] += gain - self.settings.least_batch_gain
        for stats in (self.stats[req] for req in drafts):
            stats.resting = self.settings.rest if margins[stats.scope] < 0 else 0

    def after_lone_plan(self, req: RequestState, profit: float) -> None:
        """Starts a rest if plans cost more than they gain. `profit` is this one's, in tokens."""
        stats, settings = self.stats[req], self.settings
        if not self.drafters.is_promising(req.context):
            stats.scope.blind_profit.add(max(profit, -_MOST_LOSS))
        unpaid = profit < 0 and self._is_unpaid(stats.scope)
        stats.resting = settings.rest if unpaid else settings.lone_rest * self._loses(stats)

    def _is_unpaid(self, scope: ScopeStats) -> bool:
        return scope.blind_profit.value < -self.settings.least_loss

    def _loses(self, stats: RequestStats) -> bool:
        return stats.speedup.value < self.settings.losing
