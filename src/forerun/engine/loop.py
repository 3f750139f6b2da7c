"""The one decoding loop: append trees of rows to sequences, score them in a pass, keep a path.

Plain decoding is a tree of one row, prefill is a long chain, and a batch is several trees.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from forerun.backends.model import ForwardInput, Output
from forerun.common.errors import is_out_of_memory
from forerun.engine.drafter import Outcome
from forerun.engine.events import Event, Pass
from forerun.engine.planner.planner import Planner
from forerun.engine.request import RequestState
from forerun.engine.scheduler import MAX_RUNNING, admit, schedule
from forerun.engine.target import Target
from forerun.engine.tree import Tree, VerifyTree


class Engine:
    """Not thread-safe: see Worker."""

    def __init__(self, target: Target, planner: Planner, cache_bytes: float = math.inf) -> None:
        self.target = target
        self.planner = planner
        self.cache_bytes = cache_bytes
        self.requests: list[RequestState] = []
        self.stepping: list[RequestState] = []  # those that a failure of the current step concerns
        self._most_running = MAX_RUNNING  # fewer, after memory has run out
        self._arrivals: list[RequestState] = []
        self._version: Hashable = None

    def submit(self, req: RequestState) -> None:
        req.submitted_at = self.planner.clock()
        self.requests.append(req)
        self._arrivals.append(req)

    def cancel(self, req: RequestState) -> None:
        if req in self.requests:
            self.requests.remove(req)
            self._most_running = min(
                self._most_running + 1 if self.requests else MAX_RUNNING, MAX_RUNNING
            )
            try:
                if req.sequence:
                    req.request.before_release(req.sequence)
            finally:
                self._preempt(req)

    def recover(self, error: BaseException) -> list[RequestState]:
        """Puts things right after a step that raised, and returns the jobs that must fail. If
        memory was short and others hold some, none does: fewer run at once from here on."""
        holders = sum(req.sequence is not None for req in self.requests)
        for req in self.stepping:
            self._preempt(req, reusable=False)  # the pass may have written half of its rows
        if is_out_of_memory(error) and (self.target.sequences.clear() or holders > 1):
            self._most_running = max(1, holders // 2)
            return []
        return self.stepping

    def step(self) -> None:
        planner = self.planner
        self._notice_changes()
        began = planner.clock()
        decoding, prefilling = self._schedule()
        self.stepping = [*decoding, *(req for req, _ in prefilling)]
        for req, count in prefilling:
            planner.prepare(req, count, sequences=min(len(self.requests), MAX_RUNNING))
        prefill_rows = sum(count for _, count in prefilling)
        verify_trees = dict(zip(decoding, planner.plan(decoding, prefill_rows), strict=True))
        batch = {req: _tree_rows(req, plan) for req, plan in verify_trees.items()}
        batch |= {req: _prompt_rows(req, count) for req, count in prefilling}
        outputs, plain_s = self._pass(batch, prefill_rows, trees=len(verify_trees))
        spent_s = planner.clock() - began

        for (req, entry), output in zip(batch.items(), outputs, strict=True):
            try:
                if not entry.num_logits:
                    self._commit(req, output, list(range(len(entry.tokens))))
                    continue
                # A prompt's last row is the root of a tree without guesses.
                plan = verify_trees.get(req) or VerifyTree(Tree(entry.tokens[-1]))
                self._advance(req, plan, output, plain_s, spent_s)
            except Exception as error:  # a request's own processor fails that request alone
                self.cancel(req)
                req.tell(error)
        self.stepping = []

    def _notice_changes(self) -> None:
        """A caller who holds the model may have changed it since the last request."""
        self.stepping, self._arrivals = self._arrivals, []
        if self.stepping and (version := self.target.model.version()) != self._version:
            self._version = version
            self.target.sequences.invalidate()

    def _schedule(self) -> tuple[list[RequestState], list[tuple[RequestState, int]]]:
        """Jobs that do not fit the cache wait, and what they had in it is computed again."""
        candidates = self.requests[: self._most_running]
        running, spare_bytes = admit(
            candidates, self.target.model.bytes_per_token, self.cache_bytes
        )
        self.stepping = running
        for req in self.requests[len(running) : MAX_RUNNING]:
            if req.sequence:
                self._preempt(req)
        scheduled = schedule(running, self.target, self.planner.reusable)
        self.target.sequences.fit(spare_bytes)  # only now, since new jobs may have forked them
        return scheduled

    def _preempt(self, req: RequestState, reusable: bool = True) -> None:
        if sequence := req.sequence:
            req.sequence = None
            self.target.sequences.close(sequence, reusable)
        self.planner.release(req)

    def _pass(
        self, batch: dict[RequestState, ForwardInput], prefill_rows: int, trees: int
    ) -> tuple[list[Output], float]:
        """Also returns the seconds that the pass would have taken without guesses."""
        planner = self.planner
        hidden_state_layers = tuple(
            sorted(
                {
                    *planner.hidden_state_layers,
                    *(layer_id for req in batch for layer_id in req.request.hidden_state_layers),
                }
            )
        )
        started = planner.clock()
        outputs = self.target.model.forward(list(batch.values()), hidden_state_layers)
        seconds = planner.clock() - started
        rows, plain_rows = sum(len(entry.tokens) for entry in batch.values()), prefill_rows + trees
        planner.costs.record(rows, seconds, prefill=prefill_rows > 0)
        return outputs, seconds if rows == plain_rows else planner.costs.expected(plain_rows)

    def _advance(
        self, req: RequestState, plan: VerifyTree, output: Output, plain_s: float, spent_s: float
    ) -> None:
        assert req.sequence
        path, events = self._verify(req, plan, output)
        before_root = len(req.sequence.pending) - len(plan.nodes)  # a prompt's last chunk has some
        self._commit(req, output, [*range(before_root), *(before_root + row for row in path)])
        if path:
            self._record(req, plan, path, plain_s)
            outcome = Outcome(plan.tokens, plan.parents, output.logits, path)
            self.planner.learn(req, plan, outcome, plain_s, spent_s)
        if req.finish_reason:
            self.cancel(req)
            events[-1] = replace(events[-1], reply=req.reply())
        for event in events:
            req.tell(event)

    def _record(self, req: RequestState, plan: VerifyTree, path: list[int], plain_s: float) -> None:
        stats, elapsed = req.stats, self.planner.clock() - req.submitted_at
        stats.passes += 1
        if stats.passes == 1:
            stats.first_token_s = elapsed
        else:
            stats.decode_s = elapsed - stats.first_token_s
            req.plain_s += plain_s * len(path)
            stats.estimated_speedup = req.plain_s / max(stats.decode_s, 1e-9)
        # Guesses past the end of the reply were never put to the test.
        beyond = plan.children[path[-1]].get(req.context.tokens[-1])
        tested = len(plan.nodes) - 1 - (0 if beyond is None else plan.size_of(beyond))
        stats.drafted += tested
        stats.accepted += len(path) - 1
        stats.rejected += tested - (len(path) - 1)
        if req.request.trace:
            parents = [parent - 1 for parent in plan.parents[1:]]
            req.trace.append(Pass(plan.tokens[1:], parents, req.context.tokens[-len(path) :]))

    def _commit(self, req: RequestState, output: Output, rows: list[int]) -> None:
        assert req.sequence
        start = len(req.sequence.tokens)
        req.sequence.commit(rows)
        if output.states and rows:
            states = {layer_id: of[rows] for layer_id, of in output.states.items()}
            self.planner.share(req, start, states)
            req.request.watch(start, states)

    def _verify(
        self, req: RequestState, plan: VerifyTree, output: Output
    ) -> tuple[list[int], list[Event]]:
        """Emits the target's token at the root, and goes on below it while that was guessed. The
        path has the rows that gave a token. sampling/accept.py has the rules that choose it."""
        path, events, row = [], [], 0
        while True:
            score = partial(self.target.score, output, row)
            events.append(event := req.emit(score, plan.best_draft_token(row), plan.children[row]))
            path += [row] if event.token_ids else []
            if not event.accepted:
                return path, events
            row = plan.children[row][event.token_ids[0]]


def _tree_rows(req: RequestState, plan: VerifyTree) -> ForwardInput:
    assert req.sequence
    if req.request.show_drafts and len(plan.nodes) > 1:
        best = plan.best_draft_tokens()
        req.tell(Event(req.text.preview(best), best, draft=True))
    return ForwardInput(req.sequence, plan.tokens, plan.parents, num_logits=len(plan.nodes))


def _prompt_rows(req: RequestState, count: int) -> ForwardInput:
    assert req.sequence
    start = len(req.sequence.tokens)
    tokens = req.context.tokens[start : start + count]
    return ForwardInput.chain(
        req.sequence, tokens, num_logits=int(count == req.num_uncomputed_tokens)
    )
