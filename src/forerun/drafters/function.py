"""Drafts with the user's function, which gets the tokens so far and returns ids or text.

The function runs on another thread, and is waited for only as long as the planner says. If it is
late, the reply goes on, and what is left of its draft by then is still used.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from forerun.backends.callables import Call, Caller, Tokens, name_of
from forerun.common.errors import log
from forerun.common.forks import forks_allowed
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter
from forerun.sampling.options import MAX_DRAFT_TOKENS
from forerun.tokenizer.tokenizer import Tokenizer

_CONFIDENCE = 0.7  # the planner learns the real figure
_LONGEST_WAIT_S = 10  # where the text depends on the draft, so that timing must not
# A late call that computes takes the target's cores, unseen by the planner. So a pause of this many
# times its length follows.
_PAUSE = 30


@dataclass
class _Asked:
    call: Call
    length: int  # of the text that it was given
    late: bool = True


class FunctionDrafter(Drafter):
    scoped = True  # it is told of no other request
    calls_users_code = True  # so an error shows its traceback

    def __init__(
        self,
        function: Callable[[Tokens], Any],
        tokenizer: Tokenizer | None,
        caller: Caller,
        shares_cores: bool = True,
    ) -> None:
        """`shares_cores` says that the target computes on this machine."""
        self._function, self._tokenizer, self._caller = function, tokenizer, caller
        self._shares_cores = shares_cores
        self._asked: dict[Context, _Asked | None] = {}  # each running request's last call
        self._running: list[Call] = []
        self._last: _Asked | None = None
        self._warned = False

    @property
    def name(self) -> str:
        return name_of(self._function)

    def propose(self, drafts: list[Draft]) -> None:
        drafts, last = [draft for draft in drafts if 0 in draft.frontier], self._last
        started = [(draft, asked) for draft in drafts if (asked := self._ask(draft, last))]
        usual_s = last.call.seconds if last else 0.0
        for draft, asked in started:
            if usual_s <= draft.patience_s:
                left_s = min(draft.patience_s, _LONGEST_WAIT_S) - asked.call.seconds
                with forks_allowed():
                    wait([asked.call], max(left_s, 0))
            asked.late = not asked.call.done()
        for draft in drafts:
            asked, node = self._asked[draft.context], 0
            if asked and asked.late and draft.patience_s == math.inf:
                raise TimeoutError(f"it gave no draft within {_LONGEST_WAIT_S} seconds")
            for token in self._unused(asked, draft.context) if asked else ():
                node = draft.add(node, token, _CONFIDENCE)

    def release(self, context: Context) -> None:
        if (asked := self._asked.pop(context, None)) and not asked.call.cancel():
            asked.call.result()  # a late call may have raised since the last look

    def _ask(self, draft: Draft, last: _Asked | None) -> _Asked | None:
        """Returns the call to wait for, if any. It starts none while the request's last one will
        do, or the function has enough to do."""
        context = draft.context
        if asked := self._asked.setdefault(context, None):
            if asked.length == len(context.tokens):  # as after another request's failure
                return asked if draft.patience_s == math.inf else None
            if not asked.call.done() or (asked.late and self._unused(asked, context)):
                return None
            self._asked[context] = None
        # Calls that have outlived their requests count too, so no more run than requests do.
        self._running = [call for call in self._running if call.has_thread]
        is_busy = len(self._running) >= len(self._asked) or (last and self._pauses_after(last))
        if is_busy and draft.patience_s < math.inf:
            if not self._warned and any(call.seconds > _LONGEST_WAIT_S for call in self._running):
                self._warned = True
                log.warning(f"going on without {self.name} until a call of it that hangs returns")
            return None
        read = partial(self._ids, list(context.tokens))  # a generator's work is done there
        call = self._caller.start(self._function, Tokens(context.tokens, self._tokenizer), read)
        self._running.append(call)
        self._asked[context] = self._last = _Asked(call, len(context.tokens))
        return self._last

    def _pauses_after(self, asked: _Asked) -> bool:
        call = asked.call
        computed = self._shares_cores and asked.late and call.cpu_s > call.seconds / 4
        return computed and time.perf_counter() < call.started_at + _PAUSE * call.seconds

    def _unused(self, asked: _Asked, context: Context) -> list[int]:
        """Returns the draft tokens that go beyond the text, if the others have all come true."""
        tokens: list[int] = asked.call.result() if asked.call.done() else []
        since = context.tokens[asked.length :]
        return tokens[len(since) :] if tokens[: len(since)] == since else []

    def _ids(self, tokens: list[int], proposal: Any) -> list[int]:
        if isinstance(proposal, str):
            if self._tokenizer is None:
                raise ValueError("it returned text, but there is no tokenizer")
            proposal = self._tokenizer.encode_after(tokens, proposal[: 100 * MAX_DRAFT_TOKENS])
        return [] if proposal is None else list(islice(proposal, MAX_DRAFT_TOKENS))
