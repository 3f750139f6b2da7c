"""Compares plain and speculative decoding. The engines take turns, so drift affects all alike."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forerun.api.llm import LLM
from forerun.api.workload import Case
from forerun.bench.drafters import DrafterResult, drafter_results
from forerun.common.errors import ForerunError
from forerun.engine.events import Pass, Reply
from forerun.sampling.options import prompt_options

PLAIN = "plain"
DEFAULTS = {"max_tokens": 96, "temperature": 0, "seed": 0}

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Result:
    """One engine's figures. Decoding starts after the first token, and speed-ups are over plain."""

    tokens: int
    tokens_per_s: float
    speedup: float
    request_s: float
    request_speedup: float
    tokens_per_pass: float
    same_text: bool
    acceptance_by_depth: list[float]
    drafters: dict[str, DrafterResult] = field(default_factory=dict)  # by name


@dataclass(frozen=True)
class Report:
    """The results of each engine, overall and by task. Plain decoding comes first."""

    overall: dict[str, Result]
    tasks: dict[str, dict[str, Result]]


def run_cases(
    engines: Mapping[str, LLM],
    cases: Sequence[Case],
    options: Mapping[str, Any],
    progress: Progress = lambda done, total: None,
    has_time: Callable[[], bool] = lambda: True,
) -> dict[str, list[Reply]]:
    """Returns each engine's replies. Once time is up, it leaves out the cases that remain."""
    names = list(engines)
    for number, case in enumerate(cases, 1):  # a bad prompt should not waste the run before it
        try:
            engines[names[0]].encode(case.prompt, **prompt_options(options))
        except ForerunError as error:
            raise ForerunError(f"prompt {number}: {error}") from None
    replies: dict[str, list[Reply]] = {name: [] for name in names}
    for index, case in enumerate(cases):
        for step in range(len(names)):
            progress(index * len(names) + step, len(cases) * len(names))
            name = names[(index + step) % len(names)]  # none always goes first
            reply = engines[name].generate(case.prompt, trace=True, **{**DEFAULTS, **options})
            replies[name].append(reply)
        if not has_time():
            break
    return replies


def summarize(cases: Sequence[Case], replies: Mapping[str, list[Reply]]) -> Report:
    def results(indices: Sequence[int]) -> dict[str, Result]:
        plain = [replies[PLAIN][i] for i in indices]
        return {name: _result([own[i] for i in indices], plain) for name, own in replies.items()}

    tasks: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        tasks.setdefault(case.task, []).append(index)
    return Report(results(range(len(cases))), {task: results(at) for task, at in tasks.items()})


def decode_speed(replies: Sequence[Reply]) -> float:
    seconds = sum(reply.stats.decode_s for reply in replies)
    return sum(max(0, reply.stats.tokens - 1) for reply in replies) / seconds if seconds else 0.0


def acceptance_by_depth(passes: Iterable[Pass]) -> list[float]:
    """Returns the acceptance rate at each depth, among passes that verified a draft there."""
    tried: Counter[int] = Counter()
    accepted: Counter[int] = Counter()
    for step in passes:
        nodes = {key: i for i, key in enumerate(zip(step.parents, step.draft, strict=True))}
        node = -1
        for depth, token in enumerate(step.kept):
            if node not in step.parents:
                break
            tried[depth] += 1
            accepted[depth] += (node, token) in nodes
            node = nodes.get((node, token), -2)
    return [accepted[depth] / tried[depth] for depth in range(len(tried))]


def _result(replies: list[Reply], plain: list[Reply]) -> Result:
    def request_seconds(of: list[Reply]) -> float:
        return sum(reply.stats.first_token_s + reply.stats.decode_s for reply in of)

    tokens = sum(reply.stats.tokens for reply in replies)
    return Result(
        tokens=tokens,
        tokens_per_s=decode_speed(replies),
        speedup=decode_speed(replies) / decode_speed(plain) if decode_speed(plain) else 1.0,
        request_s=request_seconds(replies),
        request_speedup=request_seconds(plain) / max(request_seconds(replies), 1e-9),
        tokens_per_pass=tokens / max(1, sum(reply.stats.passes for reply in replies)),
        same_text=[r.token_ids for r in replies] == [r.token_ids for r in plain],
        acceptance_by_depth=acceptance_by_depth(p for r in replies for p in r.trace or ()),
        drafters=drafter_results(replies),
    )
