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
from forerun.engine.accounts import Account, Ratio
from forerun.engine.calibration import Calibration, Moods, new_moods
from forerun.engine.costs import MAX_ROWS, Costs, MeasuredCosts
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter, Outcome
from forerun.engine.job import Job
from forerun.engine.selection import row_costs, select, surplus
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


@dataclass
class _Standing:
    """What has been learnt about one request."""

    moods: Moods = field(default_factory=new_moods)
    speedup: Ratio = field(default_factory=lambda: Ratio(1.3, 3.0, memory=16))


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
        self._calibrations: defaultdict[bool, Calibration] = defaultdict(Calibration)
        self._standings: defaultdict[Job, _Standing] = defaultdict(_Standing)
        self._usual_floor = Ratio(0.1, 1.0, memory=4)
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
            account.guarded([job.context], partial(account.drafter.reusable, job.context))
            for account in self._readers(job)
        ]
        return min((max(0, n) for n in limits if isinstance(n, int)), default=job.unread)

    def share(self, job: Job, start: int, states: Mapping[int, Floats]) -> None:
        for account in self._readers(job):
            account.guarded(
                [job.context], partial(account.drafter.read, job.context, start, states)
            )

    def learn(self, job: Job, plan: Plan, outcome: Outcome, plain_s: float, spent_s: float) -> None:
        """Guesses that got no row are judged too: the emitted tokens tell which were right."""
        standing, nodes = self._standings[job], plan.tree.nodes
        if job.stats.passes > 1:
            standing.speedup.add(len(outcome.path), spent_s / max(plain_s, 1e-9))
        emitted = job.context.tokens[-len(outcome.path) :]
        for row, token in zip(outcome.path, emitted, strict=True):
            if (votes := nodes[plan.nodes[row]].votes) and not job.fixed_chain:
                self._calibrations[job.sampler.greedy].learn(votes, standing.moods, token)
            if row != outcome.path[-1]:
                job.kept_by.update(
                    self.accounts[i].drafter.name for i in votes if token in votes[i]
                )
        for account in self._usable(job):
            account.guarded([job.context], partial(account.drafter.observe, job.context, outcome))

    def release(self, job: Job) -> None:
        self._standings.pop(job, None)
        for account in self.accounts:
            account.release(job.context)

    def _usable(self, job: Job) -> list[Account]:
        return [account for account in self.accounts if account.serves(job.context)]

    def _readers(self, job: Job) -> list[Account]:
        drafts = job.request.options.max_draft_tokens > 0
        return [account for account in self._usable(job) if account.drafter.reads and drafts]

    def _draft(self, job: Job, tree: Tree, depth: int) -> Draft:
        calibration = Calibration() if job.fixed_chain else self._calibrations[job.sampler.greedy]
        judge = partial(calibration.chances, moods=self._standings[job].moods)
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
        profits, asking = dict.fromkeys(accounts, 0.0), True
        while asking:
            asking = False
            for account in accounts:
                # Later guesses will raise the floor: allow for that from the start.
                expected_floor = max(floor, self._usual_floor.value)
                if (profit := self._ask(account, ready[account], expected_floor, rate)) is not None:
                    profits[account] += profit
                    chosen, floor = select(drafts, prices, self._model.takes_trees)
                    asking = True
        for account, profit in profits.items():
            if ready[account]:
                account.profit.add(profit, len(ready[account]))
        self._usual_floor.add(min(floor, 1.0))
        return chosen

    def _rate(self, jobs: list[Job], sequences: int) -> float:
        """Tokens per second, which is what a second costs."""
        speedup = sum(self._standings[job].speedup.value for job in jobs) / len(jobs)
        return max(speedup, 1.0) * sequences / self.costs.curve()[sequences]

    def _ready(
        self, account: Account, drafts: dict[Job, Draft], rate: float, plain_seconds: float
    ) -> list[Draft]:
        """The drafts that this drafter can add to now. It catches up on others where that pays."""
        most_credit = _MOST_CREDIT * plain_seconds
        account.credit = min(account.credit + _PROBE_SHARE * plain_seconds, most_credit)
        account.rested += plain_seconds
        to_spend = account.credit
        if to_spend < most_credit:
            to_spend = min(to_spend, _CHEAP_PROBE * plain_seconds)
        ready = []
        for job, draft in drafts.items():
            backlog = account.backlog(job.context)
            if backlog > _SMALL_BACKLOG:
                probe = backlog * account.read_seconds.value + account.call_seconds.value
                if self._worth_reading(account, job, rate, len(drafts)):
                    self._catch_up(account, job, _CATCH_UP_TOKENS)
                elif probe <= min(to_spend, account.credit) and self._usual_floor.value < 0.8:
                    account.credit -= self._catch_up(account, job, backlog)
                backlog = account.backlog(job.context)
            if backlog <= _SMALL_BACKLOG and account.serves(job.context):
                ready.append(draft)
        return ready

    def _worth_reading(self, account: Account, job: Job, rate: float, sequences: int) -> bool:
        passes = min(job.remaining / self._standings[job].speedup.value / 2, _HORIZON)
        # In a batch it is seldom asked about each request, and must read on to stay ready.
        upkeep = passes if sequences > 1 else 0
        reading = (account.backlog(job.context) + upkeep) * account.read_seconds.value
        # Whatever it has earned before, dear rows leave it little.
        price = rate * min(row_costs(self.costs.curve()[sequences : sequences + 5]))
        profit = min(account.profit.value, _MOST_PROFIT * max(1 - price, 0) ** 2)
        return profit * passes > rate * reading

    def _catch_up(self, account: Account, job: Job, limit: int) -> float:
        tokens = min(limit, account.backlog(job.context) - 1)
        if tokens < _SMALL_BACKLOG:
            return 0.0
        started = self.clock()
        account.guarded([job.context], partial(account.drafter.catch_up, job.context, tokens))
        seconds = self.clock() - started
        account.read_seconds.add(seconds, tokens)
        return seconds

    def _ask(
        self, account: Account, drafts: list[Draft], floor: float, rate: float
    ) -> float | None:
        """Calls the drafter if that pays, or if it is time to see whether it would. Returns what
        the call earned, less its cost."""
        drafts = [draft for draft in drafts if account.serves(draft.context)]
        at_stake = sum(draft._open(account.index, account.drafter, floor) for draft in drafts)
        if not at_stake:
            return None
        cost = account.call_seconds.value
        probing = account.yield_.value * at_stake <= rate * cost
        # Saved credit must not go in one burst, which a short request would feel.
        affordable = cost <= min(account.credit, 1.5 * _PROBE_SHARE * account.rested)
        if probing and not (affordable and any(0 in draft.frontier for draft in drafts)):
            return None
        drafts = [draft for draft in drafts if draft.frontier]
        before = surplus(drafts, floor)
        seconds = self._call(account, drafts)
        added = surplus(drafts, floor) - before
        account.call_seconds.add(min(seconds, 3 * cost) if cost else seconds)
        account.yield_.add(added, at_stake)
        account.credit -= seconds * probing
        account.rested = 0.0
        return added - rate * account.call_seconds.value

    def _call(self, account: Account, drafts: list[Draft]) -> float:
        started = self.clock()
        frontiers = [list(draft.frontier) for draft in drafts]
        account.guarded([d.context for d in drafts], partial(account.drafter.propose, drafts))
        for draft, frontier in zip(drafts, frontiers, strict=True):
            draft._close(frontier)
        return self.clock() - started


def _depth_limit(job: Job) -> int:
    """The last token of a reply is always the target's own."""
    return min(job.request.options.max_draft_tokens, MAX_DRAFT_TOKENS, job.remaining - 1)
