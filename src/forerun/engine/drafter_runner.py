"""Makes every call to a drafter, from a request's start to its release."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from forerun.backends.model import Floats
from forerun.common.errors import first_line, log
from forerun.common.forks import forks_allowed
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter, Outcome
from forerun.engine.request import RequestState


class DrafterRunner:
    """Runs the drafters, each known by its index. One that raises is dropped for that request."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self.all = drafters
        self.reads = {layer for drafter in drafters for layer in drafter.reads}
        self._serving: dict[tuple[int, Context], bool] = {}
        self._warned: set[tuple[int, str]] = set()

    def serves(self, index: int, context: Context) -> bool:
        if (index, context) not in self._serving:
            if self._may_see(index, context):
                applies = self._call(index, [context], lambda d: bool(d.applies_to(context)))
            else:
                applies, problem = False, "might carry one scope's text to another"
                self._warn(index, problem, "set its `scoped` if it cannot")
            self._serving[index, context] = bool(applies)
        return self._serving[index, context]

    def serving(self, context: Context) -> list[int]:
        return [index for index in range(len(self.all)) if self.serves(index, context)]

    def reusable(self, req: RequestState) -> int:
        """Returns how many prompt tokens may come from the prefix cache.

        Cached tokens give no hidden states, so a drafter or watcher that needs them lowers the
        limit.
        """
        context, readers = req.context, self._readers(req)
        limits = [self._call(i, [context], lambda d: d.reusable(context)) for i in readers]
        limits += [req.request.max_cached_tokens, len(context.tokens)]
        return max(0, min(limit for limit in limits if isinstance(limit, int)))

    def read(self, req: RequestState, start: int, states: Mapping[int, Floats]) -> None:
        for index in self._readers(req):
            self._call(index, [req.context], lambda d: d.read(req.context, start, states))

    def backlog(self, index: int, context: Context) -> int:
        if not self.serves(index, context):
            return 0
        return self._call(index, [context], lambda d: int(d.backlog(context))) or 0

    def is_promising(self, context: Context) -> bool:
        asked = self._overriding("is_promising", context)
        return any(self._call(i, [context], lambda d: d.is_promising(context)) for i in asked)

    def catch_up(self, index: int, context: Context, tokens: int) -> None:
        self._call(index, [context], lambda d: d.catch_up(context, tokens))

    def propose(self, index: int, drafts: Sequence[Draft]) -> None:
        """Asks for all drafts at once, and after a failure for each alone, to find the culprit."""
        contexts = [draft.context for draft in drafts]
        failed = self._call(index, contexts, lambda d: [d.propose(list(drafts))]) is None
        for draft in drafts if failed and drafts[1:] else ():
            self.propose(index, [draft])

    def observe(self, context: Context, outcome: Outcome) -> None:
        for index in self._overriding("observe", context):
            self._call(index, [context], lambda d: d.observe(context, outcome))

    def release(self, context: Context) -> None:
        for index in range(len(self.all)):
            if self._may_see(index, context):
                self._call(index, [context], lambda d: d.release(context))
            self._serving.pop((index, context), None)

    def _overriding(self, name: str, context: Context) -> list[int]:
        """A call that does nothing still takes time, since a pass has emptied the CPU's caches."""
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

    def _call(self, index: int, contexts: list[Context], call: Callable[[Drafter], Any]) -> Any:
        """Returns the call's result, or None if it raised."""
        ours = type(self.all[index]).__module__.startswith("forerun.")
        try:
            with nullcontext() if ours else forks_allowed():
                return call(self.all[index])
        except (Exception, SystemExit) as error:
            self._fall_back(index, contexts, error)
            return None

    def _fall_back(self, index: int, contexts: list[Context], error: BaseException) -> None:
        if len(contexts) == 1:
            self._serving[index, contexts[0]] = False
            self._warn(index, "failed", f"{type(error).__name__}: {first_line(error)}")

    def _warn(self, index: int, problem: str, detail: str) -> None:
        if (index, problem) not in self._warned:
            self._warned.add((index, problem))
            log.warning(f"going on without {self.all[index].name}, which {problem}: {detail}")
