"""Where the time of a decoding pass goes."""

import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

from benchmarks.internals import idle_engine, python_stages, submit
from benchmarks.settings import Settings
from benchmarks.table import Figure, Table
from forerun._native import Work


class _Timers:
    """Adds up seconds by label. A call's seconds leave out those of the timed calls inside it."""

    def __init__(self, target):
        self.seconds, self.calls, self._target, self._inner = Counter(), Counter(), target, 0.0

    def timed(self, label, function):
        def call(*arguments):
            outer, self._inner, started = self._inner, 0.0, time.perf_counter()
            result = function(*arguments)
            seconds = time.perf_counter() - started
            self.seconds[label] += seconds - self._inner
            self._inner = outer + seconds
            return result

        return call

    def timed_forward(self, forward):
        def call(model, *arguments):
            name = "Target" if model is self._target else "Draft"
            before = model.seconds(Work.attention)
            result = self.timed(f"{name}: matmuls and norms", forward)(model, *arguments)
            attention = model.seconds(Work.attention) - before
            self.seconds[f"{name}: matmuls and norms"] -= attention
            self.seconds[f"{name}: attention"] += attention
            self.calls[name] += 1
            return result

        return call


def breakdown(settings: Settings) -> Table:
    """Splits the time of a decoding pass among the target, the draft model and Python."""
    loaded, tokens, drafted = settings.load(), 0, 0
    llm, timers, kind = loaded.with_draft(settings.draft), _Timers(loaded.model), type(loaded.model)
    engine = idle_engine(llm)
    for prompt in settings.prompts():
        state = submit(llm, prompt, settings.greedy)
        while not state.stats.passes:  # prefill is not timed
            engine.step()
        with ExitStack() as stack:
            stack.enter_context(patch.object(kind, "forward", timers.timed_forward(kind.forward)))
            for label, (owner, method) in python_stages(engine).items():
                timed = timers.timed(label, getattr(owner, method))
                stack.enter_context(patch.object(owner, method, timed))
            while not state.finish_reason:
                engine.step()
        tokens, drafted = tokens + state.stats.tokens - 1, drafted + state.stats.drafted
    passes, total = timers.calls["Target"], timers.seconds.total()
    rows = {
        "Decoding, tokens/s": Figure(tokens / total),
        "Rows per pass": Figure(1 + drafted / passes),
        "Draft model steps per pass": Figure(timers.calls["Draft"] / passes),
        "Tokens per pass": tokens / passes,
    }
    for label, seconds in timers.seconds.most_common():
        rows[label] = f"{seconds / passes * 1e3:.1f} ms, {seconds / total:.1%}"
    return Table(rows)
