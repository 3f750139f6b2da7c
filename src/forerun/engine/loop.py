"""The one decoding loop: append trees of rows to sequences, score them in a pass, keep a path.

Plain decoding is a tree of one row, prefill is a long chain, and a batch is several trees.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from forerun.backends.model import Output, Rows
from forerun.common.errors import is_out_of_memory
from forerun.engine.drafter import Outcome
from forerun.engine.events import Event, Pass
from forerun.engine.planner.planner import Planner
from forerun.engine.request import Job
from forerun.engine.scheduler import MAX_RUNNING, admit, schedule
from forerun.engine.target import Target
from forerun.engine.tree import Plan, Tree


class Engine:
    """Not thread-safe: see Worker."""

    def __init__(self, target: Target, planner: Planner, cache_bytes: float = math.inf) -> None:
        self.target = target
        self.planner = planner
        self.cache_bytes = cache_bytes
        self.jobs: list[Job] = []
        self.stepping: list[Job] = []  # those that a failure of the current step concerns
        self._most_running = MAX_RUNNING  # fewer, after memory has run out
        self._arrivals: list[Job] = []
        self._version: Hashable = None

    def submit(self, job: Job) -> None:
        job.submitted_at = self.planner.clock()
        self.jobs.append(job)
        self._arrivals.append(job)

    def cancel(self, job: Job) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
            self._most_running = min(
                self._most_running + 1 if self.jobs else MAX_RUNNING, MAX_RUNNING
            )
            try:
                if job.sequence:
                    job.request.before_release(job.sequence)
            finally:
                self._evict(job)

    def recover(self, error: BaseException) -> list[Job]:
        """Puts things right after a step that raised, and returns the jobs that must fail. If
        memory was short and others hold some, none does: fewer run at once from here on."""
        holders = sum(job.sequence is not None for job in self.jobs)
        for job in self.stepping:
            self._evict(job, reusable=False)  # the pass may have written half of its rows
        if is_out_of_memory(error) and (self.target.sequences.clear() or holders > 1):
            self._most_running = max(1, holders // 2)
            return []
        return self.stepping

    def step(self) -> None:
        planner = self.planner
        self._notice_changes()
        began = planner.clock()
        decoding, prefilling = self._schedule()
        self.stepping = [*decoding, *(job for job, _ in prefilling)]
        for job, count in prefilling:
            planner.prepare(job, count, sequences=min(len(self.jobs), MAX_RUNNING))
        prefill_rows = sum(count for _, count in prefilling)
        plans = dict(zip(decoding, planner.plan(decoding, prefill_rows), strict=True))
        batch = {job: _tree_rows(job, plan) for job, plan in plans.items()}
        batch |= {job: _prompt_rows(job, count) for job, count in prefilling}
        outputs, plain_s = self._pass(batch, prefill_rows, trees=len(plans))
        spent_s = planner.clock() - began

        for (job, entry), output in zip(batch.items(), outputs, strict=True):
            try:
                if not entry.wanted:
                    self._keep(job, output, list(range(len(entry.tokens))))
                    continue
                # A prompt's last row is the root of a tree without guesses.
                plan = plans.get(job) or Plan(Tree(entry.tokens[-1]))
                self._advance(job, plan, output, plain_s, spent_s)
            except Exception as error:  # a request's own processor fails that request alone
                self.cancel(job)
                job.tell(error)
        self.stepping = []

    def _notice_changes(self) -> None:
        """A caller who holds the model may have changed it since the last request."""
        self.stepping, self._arrivals = self._arrivals, []
        if self.stepping and (version := self.target.model.version()) != self._version:
            self._version = version
            self.target.sequences.invalidate()

    def _schedule(self) -> tuple[list[Job], list[tuple[Job, int]]]:
        """Jobs that do not fit the cache wait, and what they had in it is computed again."""
        candidates = self.jobs[: self._most_running]
        running, spare_bytes = admit(
            candidates, self.target.model.bytes_per_token, self.cache_bytes
        )
        self.stepping = running
        for job in self.jobs[len(running) : MAX_RUNNING]:
            if job.sequence:
                self._evict(job)
        scheduled = schedule(running, self.target, self.planner.reusable)
        self.target.sequences.fit(spare_bytes)  # only now, since new jobs may have forked them
        return scheduled

    def _evict(self, job: Job, reusable: bool = True) -> None:
        if sequence := job.sequence:
            job.sequence = None
            self.target.sequences.close(sequence, reusable)
        self.planner.release(job)

    def _pass(
        self, batch: dict[Job, Rows], prefill_rows: int, trees: int
    ) -> tuple[list[Output], float]:
        """Also returns the seconds that the pass would have taken without guesses."""
        planner = self.planner
        taps = tuple(sorted({*planner.taps, *(tap for job in batch for tap in job.request.taps)}))
        started = planner.clock()
        outputs = self.target.model.forward(list(batch.values()), taps)
        seconds = planner.clock() - started
        rows, plain_rows = sum(len(entry.tokens) for entry in batch.values()), prefill_rows + trees
        planner.costs.record(rows, seconds, prefill=prefill_rows > 0)
        return outputs, seconds if rows == plain_rows else planner.costs.expected(plain_rows)

    def _advance(
        self, job: Job, plan: Plan, output: Output, plain_s: float, spent_s: float
    ) -> None:
        assert job.sequence
        path, events = self._walk(job, plan, output)
        before_root = len(job.sequence.pending) - len(plan.nodes)  # a prompt's last chunk has some
        self._keep(job, output, [*range(before_root), *(before_root + row for row in path)])
        if path:
            self._record(job, plan, path, plain_s)
            outcome = Outcome(plan.tokens, plan.parents, output.logits, path)
            self.planner.learn(job, plan, outcome, plain_s, spent_s)
        if job.finish_reason:
            self.cancel(job)
            events[-1] = replace(events[-1], reply=job.reply())
        for event in events:
            job.tell(event)

    def _record(self, job: Job, plan: Plan, path: list[int], plain_s: float) -> None:
        stats, elapsed = job.stats, self.planner.clock() - job.submitted_at
        stats.passes += 1
        if stats.passes == 1:
            stats.first_token_s = elapsed
        else:
            stats.decode_s = elapsed - stats.first_token_s
            job.plain_s += plain_s * len(path)
            stats.estimated_speedup = job.plain_s / max(stats.decode_s, 1e-9)
        # Guesses past the end of the reply were never put to the test.
        beyond = plan.children[path[-1]].get(job.context.tokens[-1])
        tested = len(plan.nodes) - 1 - (0 if beyond is None else plan.size_of(beyond))
        stats.drafted += tested
        stats.accepted += len(path) - 1
        stats.rejected += tested - (len(path) - 1)
        if job.request.trace:
            parents = [parent - 1 for parent in plan.parents[1:]]
            job.trace.append(Pass(plan.tokens[1:], parents, job.context.tokens[-len(path) :]))

    def _keep(self, job: Job, output: Output, rows: list[int]) -> None:
        assert job.sequence
        start = len(job.sequence.tokens)
        job.sequence.keep(rows)
        if output.states and rows:
            states = {tap: of[rows] for tap, of in output.states.items()}
            self.planner.share(job, start, states)
            job.request.watch(states)

    def _walk(self, job: Job, plan: Plan, output: Output) -> tuple[list[int], list[Event]]:
        """Emits the target's token at the root, and goes on below it while that was guessed. The
        path has the rows that gave a token. sampling/accept.py has the rules that choose it."""
        path, events, row = [], [], 0
        while True:
            score = partial(self.target.score, output, row)
            events.append(event := job.emit(score, plan.best_guess(row), plan.children[row]))
            path += [row] if event.token_ids else []
            if not event.accepted:
                return path, events
            row = plan.children[row][event.token_ids[0]]


def _tree_rows(job: Job, plan: Plan) -> Rows:
    assert job.sequence
    if job.request.show_drafts and len(plan.nodes) > 1:
        best = plan.best_guesses()
        job.tell(Event(job.text.preview(best), best, draft=True))
    return Rows(job.sequence, plan.tokens, plan.parents, wanted=len(plan.nodes))


def _prompt_rows(job: Job, count: int) -> Rows:
    assert job.sequence
    start = len(job.sequence.tokens)
    tokens = job.context.tokens[start : start + count]
    return Rows.chain(job.sequence, tokens, wanted=int(count == job.unread))
