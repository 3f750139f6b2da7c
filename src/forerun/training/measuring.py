"""Times a trained head against plain decoding, and against what `auto` would use without it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from forerun.api.loading import Loaded
from forerun.api.workload import Case
from forerun.bench.bench import PLAIN, run_cases, summarize

_REPLY_TOKENS = 64
_LEAST_PROMPTS = 4  # however long they take, since `auto` goes by the result
_NOISE = 0.05  # of a speed-up from a few short replies


@dataclass(frozen=True)
class Speeds:
    tokens_per_pass: float  # of the head by itself
    speedup: float  # with lookup, as it is used
    rival_speedup: float  # of `auto` without this head, or 0 if that was not timed

    @property
    def is_fastest(self) -> bool:
        return self.speedup >= (1 - _NOISE) * self.rival_speedup


def measure(
    target: Loaded, head: Path, with_rival: bool, prompts: Iterable[list[int]], seconds: float
) -> Speeds:
    drafts = {PLAIN: "none", "alone": head, "head": [head, "lookup"]}
    drafts |= {"rival": "auto"} if with_rival else {}
    engines = {name: target.with_draft(draft) for name, draft in drafts.items()}
    cases = [Case("held out", prompt) for prompt in prompts]
    deadline, done = time.monotonic() + seconds, count(1)

    def has_time() -> bool:
        return (with_rival and next(done) < _LEAST_PROMPTS) or time.monotonic() < deadline

    replies = run_cases(engines, cases, {"max_tokens": _REPLY_TOKENS}, has_time=has_time)
    results = summarize(cases[: len(replies[PLAIN])], replies).overall
    rival_speedup = results["rival"].speedup if with_rival else 0.0
    return Speeds(results["alone"].tokens_per_pass, results["head"].speedup, rival_speedup)
