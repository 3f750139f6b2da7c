"""What drafting costs where it cannot help."""

import os
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np

from benchmarks import random_model
from benchmarks.internals import take_turns
from benchmarks.settings import Settings
from benchmarks.table import Table


def overhead(settings: Settings) -> Table:
    """Measures the worst task's speed against plain decoding, in cases where drafts rarely pay."""
    loaded, small = settings.load(), settings.load(model=settings.draft_model)
    useless = random_model.useless_draft(settings)
    rows = {
        "A draft model with random weights": _worst_task(settings, loaded, useless),
        "Temperature 1.5": _worst_task(settings, loaded, settings.draft, temperature=1.5),
        "The small model as the target": _worst_task(settings, small, "auto"),
        "16 requests at once": _worst_batch(settings, loaded),
        "Slowdown when another process takes one core": _slowdown(settings, loaded),
    }
    return Table(rows, ("Case", "Measured"))


def _worst_task(settings: Settings, loaded, draft, **options) -> float:
    llms = [loaded.with_draft(choice) for choice in ("none", draft)]
    seconds = defaultdict(lambda: np.zeros(2))
    for case in settings.cases():
        seconds[case.task] += take_turns(llms, [case.prompt], settings.greedy | options)
    return min(plain / drafted for plain, drafted in seconds.values())


def _worst_batch(settings: Settings, loaded) -> float:
    """Each request has its own seed, and shares no prefix with the others."""
    llms, ratios = [loaded.with_draft(choice) for choice in ("none", settings.draft)], []
    options = {"concurrency": 16, "temperature": 0.7, "max_tokens": settings.scaled(48)}
    for prompt in {case.task: case.prompt for case in settings.cases()}.values():
        batch = [{"prompt": f"{seed}. {prompt[-300:]}", "seed": seed} for seed in range(16)]
        plain, drafted = (_seconds(llm, batch, options) for llm in llms)
        ratios.append(plain / drafted)
    return min(ratios)


def _slowdown(settings: Settings, loaded) -> float:
    work = settings.prompts()[::3], settings.greedy | {"concurrency": 1}
    first, second = (loaded.with_draft(settings.draft) for _ in range(2))
    free = _seconds(first, *work)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, {max(os.sched_getaffinity(0))})
            return _seconds(second, *work) / free
        finally:
            rival.kill()


def _seconds(llm, prompts: list, options: dict) -> float:
    started = time.perf_counter()
    llm.generate_many(prompts, **options)
    return time.perf_counter() - started
