"""Times a trained head against plain decoding, and against what `auto` would use without it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from forerun.api.loading import Loaded
from forerun.common.errors import ForerunError
from forerun.engine.events import Reply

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
    """The engines take turns, prompt by prompt, until the time is over."""
    engines = [target.with_draft(draft) for draft in ("none", head, [head, "lookup"])]
    try:
        engines += [target.with_draft([rival, "lookup"])] if rival else []
    except ForerunError:  # `auto` would pass it over too
        rival = None
    replies: list[list[Reply]] = [[] for _ in engines]
    for prompt in prompts:
        for llm, own in zip(engines, replies, strict=True):
            own.append(llm.generate(prompt, temperature=0, max_tokens=_REPLY_TOKENS))
        if not has_time():
            break
    plain_s, _, head_s, *rival_s = (sum(r.stats.decode_s for r in own) or 1e-9 for own in replies)
    alone = [reply.stats for reply in replies[1]]
    per_pass = sum(stats.tokens for stats in alone) / sum(stats.passes for stats in alone)
    return Speeds(per_pass, plain_s / head_s, rival, plain_s / rival_s[0] if rival else 0.0)
