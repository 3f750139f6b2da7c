"""Decides how much to draft, and which draft tokens the pass verifies.

Everything is priced in tokens. With a pass of n rows costing C(n) seconds, B sequences, and r rows
that are in the pass anyway, a second is worth R = max(1, speed-up) * B / C(B) tokens. The pass
verifies the k best nodes that maximise Σ path_prob - R * C(r + k). Often k is 0, which is plain
decoding. docs/architecture.md has the rules for calls, catching up, exploring and resting.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

from forerun.backends.model import Model
from forerun.engine.drafter import Drafter
from forerun.engine.drafter_runner import DrafterRunner
from forerun.engine.planner.calibration import Calibration
from forerun.engine.planner.chains import grow_chains
from forerun.engine.planner.cost_model import MAX_ROWS, Costs, MeasuredCosts
from forerun.engine.planner.drafter_stats import DrafterStats, RequestStats, ScopeStats
from forerun.engine.planner.expert_reads import ExpertReads
from forerun.engine.planner.rests import Rests
from forerun.engine.planner.selection import (
    Chosen,
    Drafts,
    PlannedDraft,
    expected_gain,
    row_price,
    select,
    take_turn,
)
from forerun.engine.planner.settings import Settings
from forerun.engine.request import RequestState
from forerun.engine.scopes import PerScope
from forerun.engine.tree import Tree, VerifyTree
from forerun.sampling.options import MAX_DRAFT_TOKENS

DEFAULT_CHAIN = 4  # for accept rules that bypass planning
_DEAR_ROW = 0.4  # tokens
_DEAR_PLAN = 0.02  # as a share of a plain pass, which on a GPU is short
# A drafter on another thread is waited for this share of a plain pass. Waiting longer gains little,
# since the rest of a late draft serves the next pass.
_PATIENCE = 0.25
_LEAST_PATIENCE_S = 0.02  # so that a quick one is not lost to the scheduling of threads
_CHAIN_PATIENCE_S = 0.1  # the same, if the user has asked for a chain of a fixed length
_EARLY_PATIENCE_S = 0.002  # the engine looks for an early draft again anyway
_EARLY_CATCH_UP = 32  # tokens between two looks at whether the target has returned

_ByScope = dict[ScopeStats, list[PlannedDraft]]


class Planner:
    def __init__(
        self,
        model: Model,
        drafters: Sequence[Drafter],
        chain: int | None = None,
        costs: Costs | None = None,
        clock: Callable[[], float] = time.perf_counter,
        settings: Settings | None = None,
        names: Sequence[str] = (),
        strict_drafts: bool = False,
    ) -> None:
        """`chain` replaces all planning with a chain of that length. `names` are the drafters'."""
        experts = ExpertReads(model, model.sparsity) if model.sparsity else None
        self.costs, self.clock = costs or MeasuredCosts(experts), clock
        self.drafters = DrafterRunner(drafters, names, strict_drafts, clock)
        self._model, self._chain, self._settings = model, chain, settings or Settings()
        self._drafter_stats = [DrafterStats(i, self._settings) for i in range(len(drafters))]
        self._scope_stats = PerScope(partial(ScopeStats, self._settings, self._drafter_stats))
        self._request_stats: dict[RequestState, RequestStats] = {}
        self._rests = Rests(self._settings, self.drafters, self._request_stats)
        self._plain_measured = costs is not None
        self._lone_pass_s = 0.0  # as of the last plan, since a fresh curve would slow each rest
        self.catch_up_s = 0.0  # all the time that drafters have spent on prefill

    def plan(self, reqs: list[RequestState], prefill_rows: int) -> list[VerifyTree]:
        """Runs the drafters, and returns the tree that the pass should verify for each request."""
        chosen: Chosen = {req: [] for req in reqs}
        planned: Drafts = {}
        chained: Drafts = {}
        for req in reqs if self.drafters.all and self._model.verifies_drafts else ():
            if self._chain is not None or req.fixed_chain:
                chained[req] = self._new_draft(req)
            elif self._rests.skips(req, alone=not reqs[1:]):
                for drafter in () if reqs[1:] else self._drafter_stats:
                    self._save_up(drafter, self._lone_pass_s)
            elif self._depth(req) and self._plain_measured:
                planned[req] = self._new_draft(req)
        chosen |= grow_chains(self.drafters, chained, self._caught_up)
        if planned:
            rows = prefill_rows + sum(1 + len(nodes) for nodes in chosen.values())
            chosen |= self._grow(planned, min(rows, MAX_ROWS - 1), len(reqs), not prefill_rows)
        # The first pass is plain, since every estimate is relative to its cost.
        self._plain_measured |= bool(reqs)
        drafts = chained | planned
        trees = (drafts[r].tree if r in drafts else Tree(r.context.tokens[-1]) for r in reqs)
        return list(map(VerifyTree, trees, chosen.values()))

    def early_drafts(
        self, reqs: list[RequestState], interrupted: Callable[[], bool]
    ) -> dict[RequestState, list[int]]:
        """Returns draft tokens to show while the requests wait for a target that verifies none.

        It works in small steps, and stops once it is `interrupted`.
        """

        def is_ready(index: int, req: RequestState) -> bool:
            if not interrupted():
                self._catch_up(self._drafter_stats[index], req, _EARLY_CATCH_UP)
            return self.drafters.backlog(index, req.context) <= self._settings.small_backlog

        drafts = {req: self._new_draft(req) for req in reqs}
        for draft in drafts.values():
            draft.patience_s = _EARLY_PATIENCE_S
        least = self._settings.min_path_prob
        chains = grow_chains(self.drafters, drafts, is_ready, least, interrupted)
        return {req: list(map(drafts[req].token, nodes)) for req, nodes in chains.items()}

    def keep_up(self, req: RequestState, rows: int, sequences: int) -> None:
        """Lets the drafters prefill the rows of a prompt that the target just has, if they are
        likely to be used. Requests that share its prefix can then fork their caches too."""
        if self._depth(req):
            tokens_per_s = self._tokens_per_s([req], sequences)
            for drafter in self._drafter_stats:
                if self.drafters.all[drafter.index].reads:  # its cache limits the target's reuse
                    self._catch_up(drafter, req, len(req.context.tokens))
                elif self._chain or self._worth_catching_up(drafter, req, tokens_per_s, sequences):
                    self._catch_up(drafter, req, rows)

    def learn(self, req: RequestState, tree: VerifyTree, path: list[int], cost: float) -> None:
        """Learns from a step that took `cost` plain passes, also about nodes that got no row."""
        stats = self._stats_of(req)
        if req.stats.passes > 1:
            stats.speedup.add(len(path), cost)
        for row, token in zip(path, req.context.tokens[-len(path) :], strict=True):
            confidences = tree.tree.nodes[tree.nodes[row]].confidences
            if confidences and not req.fixed_chain:
                stats.scope.calibrations[req.sampler.greedy].learn(confidences, stats.bias, token)

    def release(self, req: RequestState) -> None:
        self._request_stats.pop(req, None)

    def _stats_of(self, req: RequestState) -> RequestStats:
        if req not in self._request_stats:
            scope = self._scope_stats[req.context.scope]
            self._request_stats[req] = RequestStats(self._settings, scope)
        return self._request_stats[req]

    def _depth(self, req: RequestState) -> int:
        """Returns how deep a request's tree may be. The last token of a reply is never drafted."""
        chain = DEFAULT_CHAIN if req.fixed_chain else MAX_DRAFT_TOKENS
        chain = chain if self._chain is None else self._chain
        return min(chain, req.request.options.max_draft_tokens, req.remaining - 1)

    def _new_draft(self, req: RequestState) -> PlannedDraft:
        stats = self._stats_of(req)
        learnt = Calibration() if req.fixed_chain else stats.scope.calibrations[req.sampler.greedy]
        calibrate = partial(learnt.accept_probs, request_bias=stats.bias)
        draft = PlannedDraft(req, calibrate, self._model.vocab_size, self._depth(req))
        if not req.fixed_chain:
            least = _LEAST_PATIENCE_S if self._chain is None else _CHAIN_PATIENCE_S
            draft.patience_s = max(least, _PATIENCE * self.costs.curve()[1])
        return draft

    def _caught_up(self, index: int, req: RequestState) -> bool:
        self._catch_up(self._drafter_stats[index], req, len(req.context.tokens))
        return True

    def _grow(self, drafts: Drafts, rows: int, sequences: int, may_rest: bool) -> Chosen:
        """Calls the drafters in turn, the cheapest first, until no call pays. `rows` is r."""
        started = self.clock() - self.catch_up_s
        curve, tokens_per_s = self.costs.curve(), self._tokens_per_s(list(drafts), sequences)
        self._lone_pass_s = curve[1]
        most = MAX_DRAFT_TOKENS * len(drafts) + self._settings.rows_ahead
        prices = [tokens_per_s * seconds for seconds in curve[rows : rows + most + 1]]
        choose = partial(select, drafts, prices, self._model.takes_trees, self._settings)
        by_cost = sorted(self._drafter_stats, key=lambda drafter: drafter.call_s.value)
        ready = {d: self._ready(d, drafts, tokens_per_s, curve[sequences]) for d in by_cost}
        profits = {drafter: dict.fromkeys(scopes, 0.0) for drafter, scopes in ready.items()}
        (chosen, min_path_prob), asking = choose(), True
        while asking:
            asking = False
            for drafter, scopes in ready.items():
                if gained := self._ask(drafter, scopes, min_path_prob, tokens_per_s):
                    for scope, profit in gained.items():
                        profits[drafter][scope] += profit
                    (chosen, min_path_prob), asking = choose(), True
        if sequences == 1 and (count := sum(map(len, chosen.values()))) > self._settings.long_draft:
            # The next pass could verify the rest as quickly, so time is worth this plan's own rate.
            dearer = max(1.0, (1 + expected_gain(drafts, chosen)) / prices[count])
            repriced = [dearer * price for price in prices]
            chosen = select(drafts, repriced, self._model.takes_trees, self._settings)[0]
        for drafter, scopes in ready.items():
            for scope, own in scopes.items():
                scope.profit[drafter].add(profits[drafter][scope], len(own))
        for scope in {self._stats_of(req).scope for req in drafts}:
            scope.usual_min_path_prob.add(min_path_prob)
        seconds = self.clock() - self.catch_up_s - started
        is_dear = seconds > _DEAR_PLAN * curve[sequences]
        if may_rest and (is_dear or row_price(prices, 0, self._settings) > _DEAR_ROW):
            self._rests.after_batch(drafts, chosen, prices)
        for req, nodes in chosen.items() if sequences == 1 else ():
            price = prices[len(nodes)] - prices[0] + tokens_per_s * seconds
            self._rests.after_lone_plan(req, expected_gain(drafts, chosen) - price)
        return chosen

    def _tokens_per_s(self, reqs: list[RequestState], sequences: int) -> float:
        """Returns R, the price of a second."""
        speedup = sum(self._stats_of(req).speedup.value for req in reqs) / len(reqs)
        return max(speedup, 1.0) * sequences / self.costs.curve()[sequences]

    def _save_up(self, drafter: DrafterStats, plain_s: float) -> None:
        drafter.exploration_budget += self._settings.exploration_share * plain_s

    def _ready(
        self, drafter: DrafterStats, drafts: Drafts, tokens_per_s: float, plain_s: float
    ) -> _ByScope:
        """Returns the drafts that a drafter can add to now, after catching up where that pays."""
        settings, index = self._settings, drafter.index
        self._save_up(drafter, plain_s)
        ready: _ByScope = {}
        for req, draft in drafts.items():
            if (backlog := self.drafters.backlog(index, req.context)) > settings.small_backlog:
                cost = backlog * drafter.prefill_s.value + drafter.call_s.value
                pays = self._worth_catching_up(drafter, req, tokens_per_s, len(drafts))
                if pays or cost <= drafter.exploration_budget:
                    # After its prompt a lone reply has no flow yet that a pause could break.
                    at_once = len(drafts) == 1 and req.stats.passes <= 2
                    limit = backlog if at_once else settings.catch_up_tokens
                    spent = self._catch_up(drafter, req, limit)
                    drafter.exploration_budget -= 0 if pays else spent
                    backlog = self.drafters.backlog(index, req.context)
            if backlog <= settings.small_backlog and self.drafters.serves(index, req.context):
                ready.setdefault(self._stats_of(req).scope, []).append(draft)
        return ready

    def _worth_catching_up(
        self, drafter: DrafterStats, req: RequestState, tokens_per_s: float, sequences: int
    ) -> bool:
        settings, stats = self._settings, self._stats_of(req)
        passes = settings.expected_share * req.remaining / stats.speedup.value
        passes = min(passes, settings.horizon)
        # In a batch it is seldom asked about each request, and must prefill on to stay ready.
        tokens = self.drafters.backlog(drafter.index, req.context) + passes * (sequences > 1)
        # Whatever it has gained before, dear rows leave it little.
        price = tokens_per_s * row_price(self.costs.curve(), sequences, settings)
        most = settings.max_profit * max(1 - price, 0) ** 2
        profit = min(stats.scope.profit[drafter].value, most)
        return profit * passes > tokens_per_s * tokens * drafter.prefill_s.value

    def _catch_up(self, drafter: DrafterStats, req: RequestState, limit: int) -> float:
        """Has a drafter prefill at most `limit` tokens, and returns the seconds that it took."""
        tokens = min(limit, self.drafters.backlog(drafter.index, req.context) - 1)
        if tokens < self._settings.small_backlog:
            return 0.0
        started = self.clock()
        self.drafters.catch_up(drafter.index, req.context, tokens)
        self.catch_up_s += (seconds := self.clock() - started)
        return drafter.prefill_s.record(seconds, tokens)

    def _ask(
        self, drafter: DrafterStats, ready: _ByScope, min_path_prob: float, tokens_per_s: float
    ) -> dict[ScopeStats, float]:
        """Calls the drafter if that should pay, or as an exploration call.

        Returns the tokens that the call gained for each scope, less that scope's share of the cost.
        """
        index, started = drafter.index, self.clock()
        # Later draft tokens will raise the bar, so allow for that from the start.
        bars = {scope: max(min_path_prob, scope.usual_min_path_prob.value) for scope in ready}
        stakes: dict[ScopeStats, float] = {}
        asked: _ByScope = {}
        for scope, own in ready.items():
            own = [draft for draft in own if self.drafters.serves(index, draft.context)]
            if stake := sum(
                d.start_turn(index, self.drafters.all[index], bars[scope]) for d in own
            ):
                stakes[scope], asked[scope] = stake, [draft for draft in own if draft.frontier]
        drafts, cost = [draft for own in asked.values() for draft in own], drafter.call_s.value
        # No scope's stake counts against another's, or their texts would shape each other's drafts.
        expected = sum(scope.efficiency[drafter].value * stakes[scope] for scope in asked)
        explores = cost <= drafter.exploration_budget and any(0 in d.frontier for d in drafts)
        if not (explores or (drafts and expected >= tokens_per_s * cost)):
            return {}

        before = {scope: sum(d.surplus(bars[scope]) for d in own) for scope, own in asked.items()}
        take_turn(self.drafters, index, drafts)
        drafter.call_s.record(self.clock() - started)
        drafter.exploration_budget, gained = 0.0, {}
        for scope, own in asked.items():
            # Exposing another drafter's wrong tokens lowers the surplus, but loses nothing.
            added = max(sum(draft.surplus(bars[scope]) for draft in own) - before[scope], 0)
            scope.efficiency[drafter].add(added, stakes[scope])
            gained[scope] = added - tokens_per_s * drafter.call_s.value * len(own) / len(drafts)
        return gained
