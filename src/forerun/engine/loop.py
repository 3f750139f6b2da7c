"""The one decoding loop: append trees of rows to sequences, verify them in a pass, commit a path.

Plain decoding is a tree of one row, prefill is a long chain, and a batch is several trees.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

from forerun.backends.model import ForwardInput, Output
from forerun.common.errors import is_out_of_memory
from forerun.engine.cache_manager import CacheManager
from forerun.engine.drafter import Outcome
from forerun.engine.events import Event, Pass
from forerun.engine.parking import Parking
from forerun.engine.planner.planner import Planner
from forerun.engine.request import RequestState
from forerun.engine.scheduler import MAX_RUNNING, schedule
from forerun.engine.target import Target
from forerun.engine.tree import Tree, VerifyTree


@dataclass(frozen=True)
class _Pass:
    """The size and the start of one pass, from which the planner learns its cost."""

    rows: int
    prefill_rows: int
    trees: int
    drafting_s: float
    started: float

    @property
    def plain_rows(self) -> int:
        return self.prefill_rows + self.trees


class Engine:
    """Advances all requests by one pass per `step`. It is not thread-safe: see Worker."""

    def __init__(
        self, target: Target, planner: Planner, cache_bytes: float = math.inf, fill: bool = False
    ) -> None:
        self.target, self.planner, self.drafters = target, planner, planner.drafters
        target.model.prepare(tuple(sorted(self.drafters.reads)))
        self.cache = CacheManager(target.model, self.drafters.all, cache_bytes, fill)
        self.requests: list[RequestState] = []
        self.parking = Parking(planner.clock)
        self.stepping: list[RequestState] = []  # those that a failure of the current step concerns
        self._most_running = MAX_RUNNING  # fewer, after memory has run out
        self._preempting = False  # no request starts until one ends, or it would be preempted too
        self._arrivals: list[RequestState] = []
        self._version: Hashable = None
        self._observing_s = 0.0  # of the drafters, in this pass

    def submit(self, req: RequestState) -> None:
        req.submitted_at = self.planner.clock()
        self.requests.append(req)
        self._arrivals.append(req)
        if req.request.trace:
            req.trace.accounts = self.drafters.open_accounts(req.context)

    def cancel(self, req: RequestState) -> None:
        self._end(req)

    def _end(self, req: RequestState) -> Exception | None:
        """Frees all that a request holds, and returns a drafter's error if that must fail it."""
        failure = None
        if req in self.requests:
            self.requests.remove(req)
            self._preempting = False
            self._most_running = self._most_running + 1 if self.requests else MAX_RUNNING
            try:
                if req.sequence:
                    req.request.before_release(req.sequence)
            finally:
                try:
                    self._preempt(req)
                finally:
                    failure = self.drafters.close(req.context)
        return failure

    def recover(self, error: BaseException) -> list[RequestState]:
        """Cleans up after a step that raised, and returns the requests that must fail.

        If memory was short and others hold some, none fails, and fewer run at once from here on.
        """
        holders = sum(req.sequence is not None for req in self.requests)
        for req in self.stepping:
            self._preempt(req, reusable=False)  # the pass may have written half of its rows
        if is_out_of_memory(error) and (self.cache.clear() or holders > 1):
            self._most_running = max(1, holders // 2)
            return []
        return self.stepping

    def step(self) -> bool:
        """Runs a pass, and returns whether any request was ready for one."""
        planner = self.planner
        self._notice_changes()
        self.parking.resume_finished()
        decoding, prefilling = self._schedule()
        began, caught_up_s = planner.clock(), planner.catch_up_s
        self.stepping = [*decoding, *prefilling]
        prefill_rows = sum(prefilling.values())
        trees = dict(zip(decoding, planner.plan(decoding, prefill_rows), strict=True))
        batch = {req: _tree_rows(req, tree) for req, tree in trees.items()}
        batch |= {req: _prompt_rows(req, count) for req, count in prefilling.items()}
        if batch:
            rows, started = sum(len(entry.tokens) for entry in batch.values()), planner.clock()
            # A drafter's prefill is paid once, so it says nothing of the passes to come.
            drafting_s = started - began - (planner.catch_up_s - caught_up_s)
            self._run(batch, trees, _Pass(rows, prefill_rows, len(trees), drafting_s, started))
        self._show_early_drafts()
        # A lone request's drafters wait for its first token, and then for the planner.
        for req, count in prefilling.items() if self.requests[1:] else ():
            if req.sequence:
                planner.keep_up(req, count, sequences=min(len(self.requests), MAX_RUNNING))
        self.stepping = []
        # A drafter may also fail a request that is prefilling, parked or preempted.
        failures = self.drafters.failures
        failed = [req for req in self.requests if req.context in failures] if failures else ()
        for req in failed:
            if failure := self._end(req):
                req.tell(failure)
        return bool(batch or failed)

    def _notice_changes(self) -> None:
        """Empties the prefix cache if a caller who holds the model has changed it."""
        self.stepping, self._arrivals = self._arrivals, []
        if self.stepping and (version := self.target.model.version()) != self._version:
            self._version = version
            self.cache.target.invalidate()

    def _schedule(self) -> tuple[list[RequestState], dict[RequestState, int]]:
        """Preempts the newest requests until the others fit the cache, and schedules the pass."""
        self.stepping = allowed = self.requests[: min(self._most_running, MAX_RUNNING)]
        running = [req for req in self.requests[:MAX_RUNNING] if req.sequence]
        while running and (
            running[-1] not in allowed or (running[1:] and not self.cache.fits(running))
        ):
            self._preempt(running.pop())
            self._preempting = True
        reqs = running if self._preempting and running else allowed
        return schedule(reqs, self.cache, self.drafters.reusable)

    def _preempt(self, req: RequestState, reusable: bool = True) -> None:
        """Takes a request's KV cache away. If the request goes on, that is computed again."""
        self.parking.drop(req)
        if sequence := req.sequence:
            req.sequence = None
            self.cache.target.close(sequence, reusable)
        self.planner.release(req)
        self.drafters.release(req.context)

    def _run(
        self,
        batch: dict[RequestState, ForwardInput],
        trees: dict[RequestState, VerifyTree],
        this: _Pass,
    ) -> None:
        """Runs the target, and settles each request at once or when its function has returned."""
        layers = self.drafters.reads.union(*(req.request.hidden_state_layers for req in batch))
        outputs = self.target.model.forward(list(batch.values()), tuple(sorted(layers)))
        seconds, self._observing_s = self.planner.clock() - this.started, 0.0
        times = self._times(this, seconds)
        for (req, entry), output in zip(batch.items(), outputs, strict=True):
            # A prompt's last row is the root of a tree without draft tokens.
            tree = trees.get(req) or VerifyTree(Tree(entry.tokens[-1]))
            settle = partial(self._settle, req, entry, tree, output)
            if output.pending:
                self.parking.park(req, output.pending, partial(self._resume, req, this, settle))
            else:
                settle(*times)
        if not any(output.pending for output in outputs):
            # Drafters may look at every row, which on a GPU takes longer than computing it.
            self._learn_cost(this, seconds + self._observing_s)

    def _resume(
        self, req: RequestState, this: _Pass, settle: Callable[..., None], ended: float
    ) -> None:
        self.stepping = [req]
        self._learn_cost(this, seconds := ended - this.started)
        settle(*self._times(this, seconds))

    def _learn_cost(self, this: _Pass, seconds: float) -> None:
        self.planner.costs.record(this.rows, seconds, prefill=this.prefill_rows > 0)

    def _times(self, this: _Pass, seconds: float) -> tuple[float, float]:
        """Returns the seconds that the pass would have taken without drafts, and those it took."""
        costs, plain_rows = self.planner.costs, this.plain_rows
        plain_s = seconds if this.rows == plain_rows else costs.expected(plain_rows)
        return plain_s, this.drafting_s + seconds

    def _settle(
        self,
        req: RequestState,
        entry: ForwardInput,
        tree: VerifyTree,
        output: Output,
        plain_s: float,
        spent_s: float,
    ) -> None:
        """Takes one request's output: verifies its tree, or commits a chunk of its prompt."""
        try:
            output = output.result()
            if self.target.model.verifies_drafts:  # which a function's first result has just shown
                req.early_draft = []
            if entry.num_logits and req.remaining and not req.is_scoring:
                self._advance(req, tree, output, plain_s, spent_s)
            else:
                self._prefilled(req, len(entry.tokens), output)
        except Exception as error:  # a request's own processor or call fails that request alone
            self.cancel(req)
            req.tell(error)

    def _prefilled(self, req: RequestState, rows: int, output: Output) -> None:
        assert req.sequence
        was_scoring = req.is_scoring
        if was_scoring:
            req.score_prompt(self.target, output, len(req.sequence.tokens), rows)
        self._commit(req, output, list(range(rows)))
        is_read = not req.is_scoring if was_scoring else not req.num_uncomputed_tokens
        if is_read and not req.remaining:  # it has asked for no tokens
            req.finish_reason = "length"
            req.tell(self._end(req) or Event("", [], reply=req.reply(self.target)))

    def _show_early_drafts(self) -> None:
        """Shows what may come while a target that verifies no drafts is at work."""
        if not self.target.model.verifies_drafts and (reqs := self.parking.without_drafts()):
            for req, tokens in self.planner.early_drafts(reqs, self.parking.has_finished).items():
                if tokens:
                    req.early_draft = tokens
                    req.tell(Event(req.text.preview(tokens), list(tokens), draft=True))

    def _advance(
        self, req: RequestState, tree: VerifyTree, output: Output, plain_s: float, spent_s: float
    ) -> None:
        """Verifies a tree, commits the accepted path, and tells all who learn from it."""
        assert req.sequence
        started = self.planner.clock()
        path, events = self._verify(req, tree, output)
        # Plain decoding samples too, for each request of the pass. On a GPU that time shows.
        sampling_s = (self.planner.clock() - started) * len(self.stepping)
        before_root = len(req.sequence.pending) - len(tree.nodes)  # a prompt's last chunk has some
        self._commit(req, output, [*range(before_root), *(before_root + row for row in path)])
        if path:
            self._record(req, tree, path, plain_s * len(path) + sampling_s)
            self.planner.learn(req, tree, path, spent_s / max(plain_s, 1e-9))
            outcome = Outcome(tree.tokens, tree.parents, output.logits, path)
            started = self.planner.clock()
            self.drafters.observe(req.context, outcome)
            self._observing_s += self.planner.clock() - started
        if req.finish_reason or req.context in self.drafters.failures:
            if failure := self._end(req):  # which may come from `release`
                return req.tell(failure)
            events[-1] = replace(events[-1], reply=req.reply(self.target))
        for event in events:
            req.tell(event)

    def _verify(
        self, req: RequestState, tree: VerifyTree, output: Output
    ) -> tuple[list[int], list[Event]]:
        """Samples a token at the root, and repeats that at each child that holds the sampled token.

        The last token is the bonus token, or the recovered token if a draft token was rejected.
        Returns the rows that gave a token, and their events.
        """
        path, events, row = [], [], 0
        while True:
            events.append(event := req.emit(self.target, output, tree, row))
            path += [row] if event.token_ids else []
            if not (event.accepted and tree.children[row]):  # an early draft has no rows
                return path, events
            row = tree.children[row][event.token_ids[0]]

    def _commit(self, req: RequestState, output: Output, rows: list[int]) -> None:
        assert req.sequence
        start = len(req.sequence.tokens)
        req.sequence.commit(rows)
        if output.states and rows:
            states = {layer: table[rows] for layer, table in output.states.items()}
            self.drafters.read(req, start, states)
            req.request.watch(start, states)

    def _record(self, req: RequestState, tree: VerifyTree, path: list[int], plain_s: float) -> None:
        """Adds a pass to the request's statistics and its trace."""
        stats, elapsed = req.stats, self.planner.clock() - req.submitted_at
        stats.passes += 1
        if stats.passes == 1:
            stats.first_token_s = elapsed
        else:
            stats.decode_s = elapsed - stats.first_token_s
            req.plain_s += plain_s
            if self.target.model.verifies_drafts:
                stats.estimated_speedup = req.plain_s / max(stats.decode_s, 1e-9)
        # Draft tokens past the end of the reply were never put to the test.
        beyond = tree.children[path[-1]].get(req.context.tokens[-1])
        untested = 0 if beyond is None else tree.size_of(beyond)
        tested = len(tree.nodes) - 1 - untested
        stats.drafted += tested
        stats.accepted += len(path) - 1
        stats.rejected += tested - (len(path) - 1)
        if req.request.trace:
            parents = [parent - 1 for parent in tree.parents[1:]]
            req.trace.append(Pass(tree.tokens[1:], parents, req.context.tokens[-len(path) :]))
            req.trace.count_last_pass(tree, path, range(beyond or 0, (beyond or 0) + untested))


def _tree_rows(req: RequestState, tree: VerifyTree) -> ForwardInput:
    assert req.sequence
    if req.request.show_drafts and len(tree.nodes) > 1:
        best = tree.best_draft_tokens()
        req.tell(Event(req.text.preview(best), best, draft=True))
    return ForwardInput(req.sequence, tree.tokens, tree.parents, num_logits=len(tree.nodes))


def _prompt_rows(req: RequestState, count: int) -> ForwardInput:
    assert req.sequence
    start = len(req.sequence.tokens)
    tokens = req.context.tokens[start : start + count]
    logits = count if req.is_scoring else int(count == req.num_uncomputed_tokens)
    return ForwardInput.chain(req.sequence, tokens, logits)
