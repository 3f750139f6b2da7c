"""Where the time of a decoding pass goes, on the standard workload."""

import argparse
import time
from collections import Counter

import workload
from workload import TARGET, TOKENS

from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.drafters.model import ModelDrafter


class Timers:
    """A timed call's seconds leave out those of the timed calls inside it."""

    def __init__(self):
        self.seconds, self.calls, self.running, self._inner = Counter(), Counter(), False, 0.0

    def wrap(self, owner, method, name):
        original = getattr(owner, method)

        def timed(*arguments):
            outer, self._inner, started = self._inner, 0.0, time.perf_counter()
            result = original(*arguments)
            seconds = time.perf_counter() - started
            if self.running:
                self.seconds[name] += seconds - self._inner
                self.calls[name] += 1
            self._inner = outer + seconds
            return result

        setattr(owner, method, timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    workload.add_arguments(parser)
    cases = workload.standard_cases(parser.parse_args())
    service = service_of(load_target(TARGET).with_draft("auto"))
    engine, timers, totals = service.engine, Timers(), Counter()
    drafters = (drafter_stats.drafter for drafter_stats in engine.planner.all_drafter_stats)
    draft = next(drafter.model for drafter in drafters if isinstance(drafter, ModelDrafter))
    models = {"target": engine.target.model, "draft": draft}
    for name, model in models.items():
        timers.wrap(model, "forward", f"The {name}: products and norms")
    timers.wrap(engine.planner, "plan", "Python: the planner, lookup, and guesses from logits")
    timers.wrap(engine, "_verify", "Sampling, stop rules and text")
    timers.wrap(engine, "step", "Python: keeping the path, learning, and the rest")

    for case in cases:
        request = service.request(case.prompt, {"temperature": 0, "max_tokens": TOKENS})
        engine.submit(req := service.request_state(request, lambda event: None))
        while not req.stats.passes:
            engine.step()
        before = {name: model.attention_seconds for name, model in models.items()}
        timers.running = True
        while not req.finish_reason:
            engine.step()
        timers.running = False
        for name, model in models.items():
            attention = model.attention_seconds - before[name]
            timers.seconds[f"The {name}: products and norms"] -= attention
            timers.seconds[f"The {name}: attention"] += attention
        totals.update(tokens=req.stats.tokens - 1, draft_tokens=req.stats.drafted)

    passes, steps = (timers.calls[f"The {name}: products and norms"] for name in models)
    total = timers.seconds.total()
    print(
        f"{totals['tokens'] / total:.1f} tokens/s. A pass has {1 + totals['guesses'] / passes:.1f} "
        f"rows, {steps / passes:.1f} draft steps and {totals['tokens'] / passes:.2f} tokens."
    )
    for name, seconds in timers.seconds.most_common():
        print(f"| {name} | {seconds / passes * 1e3:.1f} | {seconds / total:.1%} |")


if __name__ == "__main__":
    main()
