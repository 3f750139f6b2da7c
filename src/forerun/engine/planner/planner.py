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
from forerun.engine.planner.calibration import Calibration, Moods, new_moods
from forerun.engine.planner.cost_model import MAX_ROWS, Costs, MeasuredCosts
from forerun.engine.planner.drafter_stats import Account, Ratio
from forerun.engine.planner.selection import row_costs, select, surplus
from forerun.engine.request import Job
from forerun.engine.scopes import PerScope
from forerun.engine.tree import Plan, Tree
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
        self.usual_floor = Ratio(0.1, 1.0, memory=4)
        # The share of the most that a call could have added to the pass that it did add.
        self.yields: defaultdict[Account, Ratio] = defaultdict(lambda: Ratio(0.8, 1.0, memory=12))
        # Tokens per request and pass, after the drafter's costs.
        self.profits: defaultdict[Account, Ratio] = defaultdict(lambda: Ratio(1.0, 2.0, memory=64))


@dataclass
class _Standing:
    """What has been learnt about one request."""

    experience: _Experience
    moods: Moods = field(default_factory=new_moods)
    speedup: Ratio = field(default_factory=lambda: Ratio(1.3, 3.0, memory=16))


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
        self.accounts = [Account(index, drafter) for index, drafter in enumerate(drafters)]
        self.taps = tuple(sorted({tap for drafter in drafters for tap in drafter.reads}))
        self._model = model
        self._chain = chain
        self._experiences = PerScope(_Experience)
        self._standings: dict[Job, _Standing] = {}
        self._plain_measured = costs is not None

    def plan(self, jobs: list[Job], prefill_rows: int) -> list[Plan]:
        trees = {job: Tree(job.context.tokens[-1], job.request.end_tokens) for job in jobs}
        chosen: dict[Job, list[int]] = {job: [] for job in jobs}
        drafts: dict[Job, Draft] = {}
        for job in jobs if self.accounts and self._model.takes_guesses else ():
            if self._chain is not None or job.fixed_chain:
                chosen[job] = self._fixed_chain(job, trees[job])
            elif _depth_limit(job) and self._plain_measured:
                drafts[job] = self._draft(job, trees[job], _depth_limit(job))
        if drafts:
            rows = prefill_rows + sum(1 + len(nodes) for nodes in chosen.values())
            chosen |= self._grow(drafts, min(rows, MAX_ROWS - 1), len(jobs))
        # The first pass is plain, since every estimate is relative to its cost.
        self._plain_measured |= bool(jobs)
        return [Plan(trees[job], chosen[job]) for job in jobs]

    def prepare(self, job: Job, rows: int, sequences: int) -> None:
        """Lets the drafters read a prompt along with the target, if they are likely to be used."""
        if _depth_limit(job) and self._chain != 0:
            rate = self._rate([job], sequences)
            for account in self.accounts:
                if self._chain or self._worth_reading(account, job, rate, sequences):
                    self._catch_up(account, job, rows)

    def reusable(self, job: Job) -> int:
        """The target must compute again what a drafter needs the hidden states of."""
        limits = [
            account.guarded(job.context, partial(account.drafter.reusable, job.context))
            for account in self._readers(job)
        ]
        return min((max(0, n) for n in limits if isinstance(n, int)), default=job.unread)

    def share(self, job: Job, start: int, states: Mapping[int, Floats]) -> None:
        for account in self._readers(job):
            account.guarded(job.context, partial(account.drafter.read, job.context, start, states))

    def learn(self, job: Job, plan: Plan, outcome: Outcome, plain_s: float, spent_s: float) -> None:
        """Guesses that got no row are judged too: the emitted tokens tell which were right."""
        standing, nodes = self._standing(job), plan.tree.nodes
        if job.stats.passes > 1:
            standing.speedup.add(len(outcome.path), spent_s / max(plain_s, 1e-9))
        emitted = job.context.tokens[-len(outcome.path) :]
        for row, token in zip(outcome.path, emitted, strict=True):
            if (votes := nodes[plan.nodes[row]].votes) and not job.fixed_chain:
                standing.experience.calibrations[job.sampler.greedy].learn(
                    votes, standing.moods, token
                )
            if row != outcome.path[-1]:
                job.kept_by.update(
                    self.accounts[i].drafter.name for i in votes if token in votes[i]
                )
        for account in self._usable(job):
            account.guarded(job.context, partial(account.drafter.observe, job.context, outcome))

    def release(self, job: Job) -> None:
        self._standings.pop(job, None)
        for account in self.accounts:
            account.release(job.context)

    def _standing(self, job: Job) -> _Standing:
        if job not in self._standings:
            self._standings[job] = _Standing(self._experiences[job.context.scope])
        return self._standings[job]

    def _usable(self, job: Job) -> list[Account]:
        return [account for account in self.accounts if account.serves(job.context)]

    def _readers(self, job: Job) -> list[Account]:
        drafts = job.request.options.max_draft_tokens > 0
        return [account for account in self._usable(job) if account.drafter.reads and drafts]

    def _draft(self, job: Job, tree: Tree, depth: int) -> Draft:
        standing = self._standing(job)
        learnt = standing.experience.calibrations[job.sampler.greedy]
        judge = partial(
            (Calibration() if job.fixed_chain else learnt).chances, moods=standing.moods
        )
        draws = job.request.options.accept == "rejection"
        vocab_size = self._model.vocab_size
        return Draft(job.context, tree, job.sampler, judge, vocab_size, depth, draws, job.grammar)

    def _fixed_chain(self, job: Job, tree: Tree) -> list[int]:
        length = min(DEFAULT_CHAIN if self._chain is None else self._chain, _depth_limit(job))
        draft = self._draft(job, tree, length)
        for account in self._usable(job) if length else ():
            # The first drafter that has anything to say writes the whole chain.
            while draft._open(
                account.index, account.drafter, 0.0, among=tree.best_chain()[-1:] or [0]
            ):
                self._call(account, [draft])
            if tree.nodes[0].children:
                break
        return tree.best_chain()[:length]

    def _grow(self, drafts: dict[Job, Draft], rows: int, sequences: int) -> dict[Job, list[int]]:
        """`rows` are in the pass whatever is drafted."""
        curve = self.costs.curve()
        rate = self._rate(list(drafts), sequences)
        prices = [
            rate * seconds for seconds in curve[rows : rows + MAX_DRAFT_TOKENS * len(drafts) + 1]
        ]
        accounts = sorted(self.accounts, key=lambda account: account.call_seconds.value)
        ready = {
            account: self._ready(account, drafts, rate, curve[sequences]) for account in accounts
        }
        chosen, floor = select(drafts, prices, self._model.takes_trees)
        profits = {account: dict.fromkeys(ready[account], 0.0) for account in accounts}
        asking = True
        while asking:
            asking = False
            for account in accounts:
                if earned := self._ask(account, ready[account], floor, rate):
                    for experience, profit in earned.items():
                        profits[account][experience] += profit
                    chosen, floor = select(drafts, prices, self._model.takes_trees)
                    asking = True
        for account in accounts:
            for experience, own in ready[account].items():
                experience.profits[account].add(profits[account][experience], len(own))
        for experience in {self._standing(job).experience for job in drafts}:
            experience.usual_floor.add(min(floor, 1.0))
        return chosen

    def _rate(self, jobs: list[Job], sequences: int) -> float:
        """Tokens per second, which is what a second costs."""
        speedup = sum(self._standing(job).speedup.value for job in jobs) / len(jobs)
        return max(speedup, 1.0) * sequences / self.costs.curve()[sequences]

    def _ready(
        self, account: Account, drafts: dict[Job, Draft], rate: float, plain_seconds: float
    ) -> _ByScope:
        """The drafts that this drafter can add to now. It catches up on others where that pays."""
        most_credit = _MOST_CREDIT * plain_seconds
        account.credit = min(account.credit + _PROBE_SHARE * plain_seconds, most_credit)
        account.rested += plain_seconds
        to_spend = account.credit
        if to_spend < most_credit:
            to_spend = min(to_spend, _CHEAP_PROBE * plain_seconds)
        ready: _ByScope = {}
        for job, draft in drafts.items():
            experience = self._standing(job).experience
            backlog = account.backlog(job.context)
            if backlog > _SMALL_BACKLOG:
                probe = backlog * account.read_seconds.value + account.call_seconds.value
                if self._worth_reading(account, job, rate, len(drafts)):
                    self._catch_up(account, job, _CATCH_UP_TOKENS)
                elif probe <= min(to_spend, account.credit) and experience.usual_floor.value < 0.8:
                    account.credit -= self._catch_up(account, job, backlog)
                backlog = account.backlog(job.context)
            if backlog <= _SMALL_BACKLOG and account.serves(job.context):
                ready.setdefault(experience, []).append(draft)
        return ready

    def _worth_reading(self, account: Account, job: Job, rate: float, sequences: int) -> bool:
        passes = min(job.remaining / self._standing(job).speedup.value / 2, _HORIZON)
        # In a batch it is seldom asked about each request, and must read on to stay ready.
        upkeep = passes if sequences > 1 else 0
        reading = (account.backlog(job.context) + upkeep) * account.read_seconds.value
        # Whatever it has earned before, dear rows leave it little.
        price = rate * min(row_costs(self.costs.curve()[sequences : sequences + 5]))
        earned = self._standing(job).experience.profits[account].value
        profit = min(earned, _MOST_PROFIT * max(1 - price, 0) ** 2)
        return profit * passes > rate * reading

    def _catch_up(self, account: Account, job: Job, limit: int) -> float:
        tokens = min(limit, account.backlog(job.context) - 1)
        if tokens < _SMALL_BACKLOG:
            return 0.0
        started = self.clock()
        account.guarded(job.context, partial(account.drafter.catch_up, job.context, tokens))
        return account.read_seconds.add(self.clock() - started, tokens)

    def _ask(
        self, account: Account, ready: _ByScope, floor: float, rate: float
    ) -> dict[_Experience, float]:
        """Calls the drafter if that pays, or if it is time to see whether it would. Returns what
        the call earned for each scope, less that scope's share of the cost."""
        # Later guesses will raise the floor: allow for that from the start.
        floors = {scope: max(floor, scope.usual_floor.value) for scope in ready}
        stakes: dict[_Experience, float] = {}
        asked: _ByScope = {}
        for scope, own in ready.items():
            own = [draft for draft in own if account.serves(draft.context)]
            if stake := sum(d._open(account.index, account.drafter, floors[scope]) for d in own):
                stakes[scope], asked[scope] = stake, [draft for draft in own if draft.frontier]
        if not asked:
            return {}
        drafts, cost = [d for own in asked.values() for d in own], account.call_seconds.value
        probing = sum(scope.yields[account].value * stakes[scope] for scope in asked) <= rate * cost
        # Saved credit must not go in one burst, which a short request would feel.
        affordable = cost <= min(account.credit, 1.5 * _PROBE_SHARE * account.rested)
        if probing and not (affordable and any(0 in draft.frontier for draft in drafts)):
            return {}
        before = {scope: surplus(own, floors[scope]) for scope, own in asked.items()}
        account.credit -= account.call_seconds.add(self._call(account, drafts)) * probing
        account.rested = 0.0
        earned = {}
        for scope, own in asked.items():
            added = surplus(own, floors[scope]) - before[scope]
            scope.yields[account].add(added, stakes[scope])
            earned[scope] = added - rate * account.call_seconds.value * len(own) / len(drafts)
        return earned

    def _call(self, account: Account, drafts: list[Draft]) -> float:
        started = self.clock()
        frontiers = [list(draft.frontier) for draft in drafts]
        account.propose(drafts)
        for draft, frontier in zip(drafts, frontiers, strict=True):
            draft._close(frontier)
        return self.clock() - started


def _depth_limit(job: Job) -> int:
    """The last token of a reply is always the target's own."""
    return min(job.request.options.max_draft_tokens, MAX_DRAFT_TOKENS, job.remaining - 1)
