"""Decides how much to draft, and which guesses get a row in the pass.

Everything is priced in tokens. A guess earns its value: the chance that the walk reaches it. Time
costs the tokens that it would have produced at the current rate. A drafter is called while its next
call is expected to earn more than it costs, and the pass takes the best guesses for as long as they
earn more than their rows cost. Often that is none, which is plain decoding.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from forerun.backends.model import Floats, Model
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter, Outcome
from forerun.engine.planner.calibration import Calibration, RequestBias, new_request_bias
from forerun.engine.planner.cost_model import MAX_ROWS, Costs, MeasuredCosts
from forerun.engine.planner.drafter_stats import DecayingRatio, DrafterStats
from forerun.engine.planner.selection import row_costs, select, surplus
from forerun.engine.request import RequestState
from forerun.engine.scopes import PerScope
from forerun.engine.tree import Tree, VerifyTree
from forerun.sampling.options import MAX_DRAFT_TOKENS

DEFAULT_CHAIN = 4

_PROBE_SHARE = 0.012  # of the time, for drafters that do not seem to pay
_MOST_CREDIT = 20  # in plain passes
_CHEAP_PROBE = 2  # likewise; a dearer one would be felt, so it waits until the credit is full
_SMALL_BACKLOG = 8  # a drafter reads this much along with its first guess
_CATCH_UP_TOKENS = 256  # per pass, so that text keeps flowing
_HORIZON = 64  # the passes over which reading a backlog has to pay for itself
_MOST_PROFIT = 2  # tokens per request and pass, were rows free


class _Experience:
    """What has been learnt from one scope's texts. It shapes the drafts, so no other may use it."""

    def __init__(self) -> None:
        self.calibrations: defaultdict[bool, Calibration] = defaultdict(Calibration)  # by greedy
        self.usual_min_path_prob = DecayingRatio(0.1, 1.0, memory=4)
        # The share of the most that a call could have added to the pass that it did add.
        self.efficiency: defaultdict[DrafterStats, DecayingRatio] = defaultdict(
            lambda: DecayingRatio(0.8, 1.0, memory=12)
        )
        # Tokens per request and pass, after the drafter's costs.
        self.profits: defaultdict[DrafterStats, DecayingRatio] = defaultdict(
            lambda: DecayingRatio(1.0, 2.0, memory=64)
        )


@dataclass
class RequestStats:
    """What has been learnt about one request."""

    experience: _Experience
    request_bias: RequestBias = field(default_factory=new_request_bias)
    speedup: DecayingRatio = field(default_factory=lambda: DecayingRatio(1.3, 3.0, memory=16))


_ByScope = dict[_Experience, list[Draft]]


class Planner:
    def __init__(
        self,
        model: Model,
        drafters: Sequence[Drafter],
        chain: int | None = None,
        costs: Costs | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`chain` replaces all planning with a chain of that length."""
        self.costs = costs or MeasuredCosts()
        self.clock = clock
        self.all_drafter_stats = [
            DrafterStats(index, drafter) for index, drafter in enumerate(drafters)
        ]
        self.hidden_state_layers = tuple(
            sorted({layer_id for drafter in drafters for layer_id in drafter.reads})
        )
        self._model = model
        self._chain = chain
        self._experiences = PerScope(_Experience)
        self._request_stats: dict[RequestState, RequestStats] = {}
        self._plain_measured = costs is not None

    def plan(self, reqs: list[RequestState], prefill_rows: int) -> list[VerifyTree]:
        trees = {req: Tree(req.context.tokens[-1], req.request.end_tokens) for req in reqs}
        chosen: dict[RequestState, list[int]] = {req: [] for req in reqs}
        drafts: dict[RequestState, Draft] = {}
        for req in reqs if self.all_drafter_stats and self._model.verifies_drafts else ():
            if self._chain is not None or req.fixed_chain:
                chosen[req] = self._fixed_chain(req, trees[req])
            elif _depth_limit(req) and self._plain_measured:
                drafts[req] = self._draft(req, trees[req], _depth_limit(req))
        if drafts:
            rows = prefill_rows + sum(1 + len(nodes) for nodes in chosen.values())
            chosen |= self._grow(drafts, min(rows, MAX_ROWS - 1), len(reqs))
        # The first pass is plain, since every estimate is relative to its cost.
        self._plain_measured |= bool(reqs)
        return [VerifyTree(trees[req], chosen[req]) for req in reqs]

    def prepare(self, req: RequestState, rows: int, sequences: int) -> None:
        """Lets the drafters read a prompt along with the target, if they are likely to be used."""
        if _depth_limit(req) and self._chain != 0:
            tokens_per_s = self._tokens_per_s([req], sequences)
            for drafter_stats in self.all_drafter_stats:
                if self._chain or self._worth_reading(drafter_stats, req, tokens_per_s, sequences):
                    self._catch_up(drafter_stats, req, rows)

    def reusable(self, req: RequestState) -> int:
        """The target must compute again what a drafter needs the hidden states of."""
        limits = [
            drafter_stats.guarded(req.context, partial(drafter_stats.drafter.reusable, req.context))
            for drafter_stats in self._readers(req)
        ]
        return min(
            (max(0, n) for n in limits if isinstance(n, int)), default=req.num_uncomputed_tokens
        )

    def share(self, req: RequestState, start: int, states: Mapping[int, Floats]) -> None:
        for drafter_stats in self._readers(req):
            drafter_stats.guarded(
                req.context, partial(drafter_stats.drafter.read, req.context, start, states)
            )

    def learn(
        self, req: RequestState, plan: VerifyTree, outcome: Outcome, plain_s: float, spent_s: float
    ) -> None:
        """Guesses that got no row are judged too: the emitted tokens tell which were right."""
        request_stats, nodes = self._stats_of(req), plan.tree.nodes
        if req.stats.passes > 1:
            request_stats.speedup.add(len(outcome.path), spent_s / max(plain_s, 1e-9))
        emitted = req.context.tokens[-len(outcome.path) :]
        for row, token in zip(outcome.path, emitted, strict=True):
            if (confidences := nodes[plan.nodes[row]].confidences) and not req.fixed_chain:
                request_stats.experience.calibrations[req.sampler.greedy].learn(
                    confidences, request_stats.request_bias, token
                )
            if row != outcome.path[-1]:
                req.accepted_by.update(
                    type(self.all_drafter_stats[i].drafter)
                    for i in confidences
                    if token in confidences[i]
                )
        for drafter_stats in self._usable(req):
            drafter_stats.guarded(
                req.context, partial(drafter_stats.drafter.observe, req.context, outcome)
            )

    def release(self, req: RequestState) -> None:
        self._request_stats.pop(req, None)
        for drafter_stats in self.all_drafter_stats:
            drafter_stats.release(req.context)

    def _stats_of(self, req: RequestState) -> RequestStats:
        if req not in self._request_stats:
            self._request_stats[req] = RequestStats(self._experiences[req.context.scope])
        return self._request_stats[req]

    def _usable(self, req: RequestState) -> list[DrafterStats]:
        return [
            drafter_stats
            for drafter_stats in self.all_drafter_stats
            if drafter_stats.serves(req.context)
        ]

    def _readers(self, req: RequestState) -> list[DrafterStats]:
        drafts = req.request.options.max_draft_tokens > 0
        return [
            drafter_stats
            for drafter_stats in self._usable(req)
            if drafter_stats.drafter.reads and drafts
        ]

    def _draft(self, req: RequestState, tree: Tree, depth: int) -> Draft:
        request_stats = self._stats_of(req)
        learnt = request_stats.experience.calibrations[req.sampler.greedy]
        calibrate = partial(
            (Calibration() if req.fixed_chain else learnt).accept_probs,
            request_bias=request_stats.request_bias,
        )
        draws = req.request.options.accept == "rejection"
        vocab_size = self._model.vocab_size
        return Draft(
            req.context, tree, req.sampler, calibrate, vocab_size, depth, draws, req.grammar
        )

    def _fixed_chain(self, req: RequestState, tree: Tree) -> list[int]:
        length = min(DEFAULT_CHAIN if self._chain is None else self._chain, _depth_limit(req))
        draft = self._draft(req, tree, length)
        for drafter_stats in self._usable(req) if length else ():
            # The first drafter that has anything to say writes the whole chain.
            while draft._open(
                drafter_stats.index, drafter_stats.drafter, 0.0, among=tree.best_chain()[-1:] or [0]
            ):
                self._call(drafter_stats, [draft])
            if tree.nodes[0].children:
                break
        return tree.best_chain()[:length]

    def _grow(
        self, drafts: dict[RequestState, Draft], rows: int, sequences: int
    ) -> dict[RequestState, list[int]]:
        """`rows` are in the pass whatever is drafted."""
        curve = self.costs.curve()
        tokens_per_s = self._tokens_per_s(list(drafts), sequences)
        prices = [
            tokens_per_s * seconds
            for seconds in curve[rows : rows + MAX_DRAFT_TOKENS * len(drafts) + 1]
        ]
        all_drafter_stats = sorted(
            self.all_drafter_stats, key=lambda drafter_stats: drafter_stats.call_seconds.value
        )
        ready = {
            drafter_stats: self._ready(drafter_stats, drafts, tokens_per_s, curve[sequences])
            for drafter_stats in all_drafter_stats
        }
        chosen, min_path_prob = select(drafts, prices, self._model.takes_trees)
        profits = {
            drafter_stats: dict.fromkeys(ready[drafter_stats], 0.0)
            for drafter_stats in all_drafter_stats
        }
        asking = True
        while asking:
            asking = False
            for drafter_stats in all_drafter_stats:
                if earned := self._ask(
                    drafter_stats, ready[drafter_stats], min_path_prob, tokens_per_s
                ):
                    for experience, profit in earned.items():
                        profits[drafter_stats][experience] += profit
                    chosen, min_path_prob = select(drafts, prices, self._model.takes_trees)
                    asking = True
        for drafter_stats in all_drafter_stats:
            for experience, own in ready[drafter_stats].items():
                experience.profits[drafter_stats].add(profits[drafter_stats][experience], len(own))
        for experience in {self._stats_of(req).experience for req in drafts}:
            experience.usual_min_path_prob.add(min(min_path_prob, 1.0))
        return chosen

    def _tokens_per_s(self, reqs: list[RequestState], sequences: int) -> float:
        """Tokens per second, which is what a second costs."""
        speedup = sum(self._stats_of(req).speedup.value for req in reqs) / len(reqs)
        return max(speedup, 1.0) * sequences / self.costs.curve()[sequences]

    def _ready(
        self,
        drafter_stats: DrafterStats,
        drafts: dict[RequestState, Draft],
        tokens_per_s: float,
        plain_seconds: float,
    ) -> _ByScope:
        """The drafts that this drafter can add to now. It catches up on others where that pays."""
        most_credit = _MOST_CREDIT * plain_seconds
        drafter_stats.exploration_budget = min(
            drafter_stats.exploration_budget + _PROBE_SHARE * plain_seconds, most_credit
        )
        drafter_stats.idle_time += plain_seconds
        to_spend = drafter_stats.exploration_budget
        if to_spend < most_credit:
            to_spend = min(to_spend, _CHEAP_PROBE * plain_seconds)
        ready: _ByScope = {}
        for req, draft in drafts.items():
            experience = self._stats_of(req).experience
            backlog = drafter_stats.backlog(req.context)
            if backlog > _SMALL_BACKLOG:
                probe = (
                    backlog * drafter_stats.read_seconds.value + drafter_stats.call_seconds.value
                )
                if self._worth_reading(drafter_stats, req, tokens_per_s, len(drafts)):
                    self._catch_up(drafter_stats, req, _CATCH_UP_TOKENS)
                elif (
                    probe <= min(to_spend, drafter_stats.exploration_budget)
                    and experience.usual_min_path_prob.value < 0.8
                ):
                    drafter_stats.exploration_budget -= self._catch_up(drafter_stats, req, backlog)
                backlog = drafter_stats.backlog(req.context)
            if backlog <= _SMALL_BACKLOG and drafter_stats.serves(req.context):
                ready.setdefault(experience, []).append(draft)
        return ready

    def _worth_reading(
        self, drafter_stats: DrafterStats, req: RequestState, tokens_per_s: float, sequences: int
    ) -> bool:
        passes = min(req.remaining / self._stats_of(req).speedup.value / 2, _HORIZON)
        # In a batch it is seldom asked about each request, and must read on to stay ready.
        upkeep = passes if sequences > 1 else 0
        reading = (drafter_stats.backlog(req.context) + upkeep) * drafter_stats.read_seconds.value
        # Whatever it has earned before, dear rows leave it little.
        price = tokens_per_s * min(row_costs(self.costs.curve()[sequences : sequences + 5]))
        earned = self._stats_of(req).experience.profits[drafter_stats].value
        profit = min(earned, _MOST_PROFIT * max(1 - price, 0) ** 2)
        return profit * passes > tokens_per_s * reading

    def _catch_up(self, drafter_stats: DrafterStats, req: RequestState, limit: int) -> float:
        tokens = min(limit, drafter_stats.backlog(req.context) - 1)
        if tokens < _SMALL_BACKLOG:
            return 0.0
        started = self.clock()
        drafter_stats.guarded(
            req.context, partial(drafter_stats.drafter.catch_up, req.context, tokens)
        )
        return drafter_stats.read_seconds.add(self.clock() - started, tokens)

    def _ask(
        self,
        drafter_stats: DrafterStats,
        ready: _ByScope,
        min_path_prob: float,
        tokens_per_s: float,
    ) -> dict[_Experience, float]:
        """Calls the drafter if that pays, or if it is time to see whether it would. Returns what
        the call earned for each scope, less that scope's share of the cost."""
        # Later guesses will raise the floor: allow for that from the start.
        floors = {scope: max(min_path_prob, scope.usual_min_path_prob.value) for scope in ready}
        stakes: dict[_Experience, float] = {}
        asked: _ByScope = {}
        for scope, own in ready.items():
            own = [draft for draft in own if drafter_stats.serves(draft.context)]
            if stake := sum(
                d._open(drafter_stats.index, drafter_stats.drafter, floors[scope]) for d in own
            ):
                stakes[scope], asked[scope] = stake, [draft for draft in own if draft.frontier]
        if not asked:
            return {}
        drafts, cost = [d for own in asked.values() for d in own], drafter_stats.call_seconds.value
        exploring = (
            sum(scope.efficiency[drafter_stats].value * stakes[scope] for scope in asked)
            <= tokens_per_s * cost
        )
        # Saved credit must not go in one burst, which a short request would feel.
        affordable = cost <= min(
            drafter_stats.exploration_budget, 1.5 * _PROBE_SHARE * drafter_stats.idle_time
        )
        if exploring and not (affordable and any(0 in draft.frontier for draft in drafts)):
            return {}
        before = {scope: surplus(own, floors[scope]) for scope, own in asked.items()}
        drafter_stats.exploration_budget -= (
            drafter_stats.call_seconds.add(self._call(drafter_stats, drafts)) * exploring
        )
        drafter_stats.idle_time = 0.0
        earned = {}
        for scope, own in asked.items():
            added = surplus(own, floors[scope]) - before[scope]
            scope.efficiency[drafter_stats].add(added, stakes[scope])
            earned[scope] = added - tokens_per_s * drafter_stats.call_seconds.value * len(
                own
            ) / len(drafts)
        return earned

    def _call(self, drafter_stats: DrafterStats, drafts: list[Draft]) -> float:
        started = self.clock()
        frontiers = [list(draft.frontier) for draft in drafts]
        drafter_stats.propose(drafts)
        for draft, frontier in zip(drafts, frontiers, strict=True):
            draft._close(frontier)
        return self.clock() - started


def _depth_limit(req: RequestState) -> int:
    """The last token of a reply is always the target's own."""
    return min(req.request.options.max_draft_tokens, MAX_DRAFT_TOKENS, req.remaining - 1)
