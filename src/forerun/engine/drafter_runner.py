"""Makes every call to a drafter, from a request's start to its release."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from traceback import walk_tb
from typing import Any

from forerun.backends.model import Floats
from forerun.common.errors import DrafterError, log
from forerun.common.forks import forks_allowed
from forerun.common.tracebacks import summary, traceback_of, users_traceback
from forerun.engine.accounting import Account
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter, Outcome
from forerun.engine.request import RequestState

_Call = Callable[[Drafter], Any]


class DrafterRunner:
    """Runs the drafters, each known by its index. One that raises is dropped for that request.

    If `strict`, the request also gets an entry in `failures`, for the engine to end it with.
    """

    def __init__(
        self,
        drafters: Sequence[Drafter],
        names: Sequence[str] = (),
        strict: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.all, self._strict, self._clock = drafters, strict, clock
        self._names = names or [drafter.name for drafter in drafters]
        self._is_ours = [type(drafter).__module__.startswith("forerun.") for drafter in drafters]
        self.failures: dict[Context, DrafterError] = {}
        self._accounts: dict[Context, list[Account]] = {}
        self.reads = {layer for drafter in drafters for layer in drafter.reads}
        self._serving: dict[tuple[int, Context], bool] = {}
        self._warned: set[tuple[int, Hashable]] = set()

    def open_accounts(self, context: Context) -> list[Account]:
        """Starts to count and time the calls for this request."""
        return self._accounts.setdefault(context, [Account(name) for name in self._names])

    def close(self, context: Context) -> DrafterError | None:
        """Forgets a request that has ended and been released, and returns its failure."""
        self._accounts.pop(context, None)
        return self.failures.pop(context, None)

    def serves(self, index: int, context: Context) -> bool:
        if (index, context) not in self._serving:
            if self._may_see(index, context):
                applies = self._call(
                    index, "applies_to", context, lambda d: bool(d.applies_to(context))
                )
            else:
                applies, problem = False, "might carry one scope's text to another"
                self._warn(index, problem, "set its `scoped` if it cannot")
            self._serving[index, context] = bool(applies)
        return self._serving[index, context]

    def serving(self, context: Context) -> list[int]:
        return [index for index in range(len(self.all)) if self.serves(index, context)]

    def reusable(self, req: RequestState) -> int:
        """Returns how many prompt tokens may come from the prefix cache.

        Cached tokens give no hidden states, so whatever needs those lowers the limit.
        """
        context, readers = req.context, self._readers(req)
        limits = [
            self._call(i, "reusable", context, lambda d: d.reusable(context)) for i in readers
        ]
        limits += [req.request.max_cached_tokens, len(context.tokens)]
        return max(0, min(limit for limit in limits if isinstance(limit, int)))

    def read(self, req: RequestState, start: int, states: Mapping[int, Floats]) -> None:
        for index in self._readers(req):
            self._call(index, "read", req.context, lambda d: d.read(req.context, start, states))

    def backlog(self, index: int, context: Context) -> int:
        if not self.serves(index, context):
            return 0
        return self._call(index, "backlog", context, lambda d: int(d.backlog(context))) or 0

    def is_promising(self, context: Context) -> bool:
        asked = self._overriding("is_promising", context)
        return any(
            self._call(i, "is_promising", context, lambda d: d.is_promising(context)) for i in asked
        )

    def catch_up(self, index: int, context: Context, tokens: int) -> None:
        self._call(index, "catch_up", context, lambda d: d.catch_up(context, tokens))

    def propose(self, index: int, drafts: Sequence[Draft]) -> None:
        """Asks for all drafts at once, and after a failure for each alone, to find the culprit."""
        contexts = [draft.context for draft in drafts]
        try:
            self._run(index, "propose", contexts, lambda d: d.propose(list(drafts)))
            return
        except (Exception, SystemExit) as raised:
            error = raised  # a retry in here would have it in its own traceback
        for draft in drafts if drafts[1:] else ():
            self.propose(index, [draft])
        if not drafts[1:] or all(self.serves(index, context) for context in contexts):
            self._fall_back(index, contexts, error)
        del error  # its traceback holds this frame

    def observe(self, context: Context, outcome: Outcome) -> None:
        for index in self._overriding("observe", context):
            self._call(index, "observe", context, lambda d: d.observe(context, outcome))

    def release(self, context: Context) -> None:
        for index in range(len(self.all)):
            if self._may_see(index, context):
                self._call(index, "release", context, lambda d: d.release(context))
            self._serving.pop((index, context), None)

    def _overriding(self, name: str, context: Context) -> list[int]:
        """Returns the drafters that serve this request and have their own method of this name.

        A call that does nothing still takes time, since a pass has emptied the CPU's caches.
        """
        idle = getattr(Drafter, name)
        own = (
            i
            for i, d in enumerate(self.all)
            if getattr(getattr(d, name), "__func__", None) is not idle
        )
        return [index for index in own if self.serves(index, context)]

    def _readers(self, req: RequestState) -> list[int]:
        drafts = req.request.options.max_draft_tokens > 0
        return [index for index in self.serving(req.context) if self.all[index].reads and drafts]

    def _may_see(self, index: int, context: Context) -> bool:
        return self.all[index].scoped or not context.scope

    def _call(self, index: int, method: str, context: Context, call: _Call) -> Any:
        """Returns the call's result, or None if it raised."""
        try:
            return self._run(index, method, (context,), call)
        except (Exception, SystemExit) as error:
            self._fall_back(index, [context], error)
            return None

    def _run(self, index: int, method: str, contexts: Sequence[Context], call: _Call) -> Any:
        started = self._clock() if self._accounts else None
        try:
            if self._is_ours[index]:
                return call(self.all[index])
            with forks_allowed():
                return call(self.all[index])
        finally:
            if started is not None:
                seconds = self._clock() - started
                for context in contexts:
                    if accounts := self._accounts.get(context):
                        accounts[index].add_call(method, seconds / len(contexts))

    def _fall_back(self, index: int, contexts: list[Context], error: BaseException) -> None:
        """Deals with an error. Several contexts mean that none of them causes it alone."""
        is_users = getattr(self.all[index], "calls_users_code", not self._is_ours[index])
        frames = users_traceback(error) if is_users else ""
        detail = f"{summary(error)}\n{frames}".rstrip()
        if self._strict:
            self._fail(index, contexts, error, frames or traceback_of(error))
        elif len(contexts) == 1:
            self._serving[index, contexts[0]] = False
            self._warn(index, "failed", detail)
        elif self._is_new(index, "failed on several"):
            name = self._names[index]
            log.warning(f"{name} failed on several drafts at once, but on none alone: {detail}")

    def _fail(self, index: int, contexts: list[Context], error: BaseException, frames: str) -> None:
        # Clients get this line, and a drafter's arguments may hold a secret.
        problem = f"the drafter {self._names[index].partition('(')[0].strip()} failed"
        for context in contexts:
            self._serving[index, context] = False
            failure = DrafterError(f"{problem}: {summary(error)}")
            failure.__cause__ = error
            self.failures.setdefault(context, failure)
        # A batch or a server passes on only the error's one line.
        places = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
        if self._is_new(index, (type(error), *places[-1:])):
            log.error(f"{problem}:\n{frames}")

    def _warn(self, index: int, problem: str, detail: str) -> None:
        if self._is_new(index, problem):
            log.warning(f"going on without {self._names[index]}, which {problem}: {detail}")

    def _is_new(self, index: int, problem: Hashable) -> bool:
        is_new = (index, problem) not in self._warned
        self._warned.add((index, problem))
        return is_new
