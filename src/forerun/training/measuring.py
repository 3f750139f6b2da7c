"""Times a trained head against plain decoding, and against what `auto` would use without it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from forerun.api.loading import Loaded
from forerun.api.workload import Case
from forerun.bench.bench import PLAIN, run_cases, summarize
from forerun.common.errors import ForerunError

_REPLY_TOKENS = 64
_NOISE = 0.05  # of a speed-up from a few short replies


@dataclass(frozen=True)
class Speeds:
    tokens_per_pass: float  # of the head by itself
    speedup: float  # with lookup, as it is used
    rival: str | None  # the draft that `auto` has without this head
    rival_speedup: float

    @property
    def is_fastest(self) -> bool:
        return self.speedup >= (1 - _NOISE) * self.rival_speedup


def measure(
    target: Loaded,
    head: Path,
    rival: str | None,
    prompts: Iterable[list[int]],
    has_time: Callable[[], bool],
) -> Speeds:
    drafts = {PLAIN: "none", "alone": head, "head": [head, "lookup"]}
    engines = {name: target.with_draft(draft) for name, draft in drafts.items()}
    try:
        engines |= {"rival": target.with_draft([rival, "lookup"])} if rival else {}
    except ForerunError:  # `auto` would pass it over too
        rival = None
    cases = [Case("held out", prompt) for prompt in prompts]
    replies = run_cases(engines, cases, {"max_tokens": _REPLY_TOKENS}, has_time=has_time)
    results = summarize(cases[: len(replies[PLAIN])], replies).overall
    rival_speedup = results["rival"].speedup if rival else 0.0
    return Speeds(results["alone"].tokens_per_pass, results["head"].speedup, rival, rival_speedup)
