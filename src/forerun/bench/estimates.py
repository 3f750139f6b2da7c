"""Predicts the speed-up of a target and its drafters, by modelling drafts as chains.

Costs are in plain passes of the target. A measured tree counts as the chain that has as many draft
tokens and yields as many tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from forerun.api.llm import service_of
from forerun.api.loading import Name, load
from forerun.api.workload import BUILT_IN, Case, read_cases
from forerun.bench.bench import Progress, run_cases
from forerun.bench.passes import time_passes
from forerun.common.errors import ForerunError
from forerun.common.validation import real_number, whole_number
from forerun.drafters.model import ModelDrafter

MAX_CHAIN = 16

_TIMED_ROWS = (1, 2, 3, 4, 6, 8, 10, 12, MAX_CHAIN + 1)
_TIMED_CONTEXT = 1024
_SAMPLE_PROMPTS = 12
_SAMPLE_TOKENS = 480  # in all
_USUAL_PREFILL_COST = 0.07  # per token, on a CPU


@dataclass(frozen=True)
class Estimate:
    speedup: float  # of decoding, at the best draft size
    request_speedup: float  # with the prefill included
    draft_tokens: int  # the best draft size; 0 if drafting does not pay
    tokens_per_pass: float
    acceptance: float
    draft_cost: float
    speedups: list[float]  # for each draft size from 0


@dataclass(frozen=True)
class _Inputs:
    acceptance: float
    draft_cost: float
    pass_costs: Sequence[float]  # by number of draft tokens
    prefill_cost: float
    draft_prefill_cost: float


def estimate(
    model: Name | None = None,
    *,
    acceptance: float | None = None,
    draft_cost: float | None = None,
    row_cost: float | None = None,
    prompt_tokens: int = 128,
    reply_tokens: int = 96,
    prompts: Name | None = None,
    temperature: float = 0.0,
    progress: Progress = lambda done, total: None,
    **model_options: Any,
) -> Estimate:
    """Predicts the speed-up and the best draft size. A short run measures what is not given.

    With `acceptance`, `draft_cost` and no model, nothing runs. `row_cost` is the time to verify one
    more draft token, as a fraction of a plain pass.
    """
    whole_number("prompt_tokens", prompt_tokens, 1, 10**9)
    whole_number("reply_tokens", reply_tokens, 1, 10**9)
    given: dict[str, Any] = {}
    if acceptance is not None:
        given["acceptance"] = real_number("acceptance", acceptance, 0, 1)
    if draft_cost is not None:
        given["draft_cost"] = real_number("draft_cost", draft_cost, 0, 1000)
    if row_cost is not None:
        row_cost = real_number("row_cost", row_cost, 0, 1000)
        given["pass_costs"] = [1 + row_cost * draft_tokens for draft_tokens in range(MAX_CHAIN + 1)]
    if model is not None:
        model_options["model"] = model
    if acceptance is None or draft_cost is None or model_options:
        cases = BUILT_IN if prompts is None else read_cases(Path(prompts))
        options = {"temperature": real_number("temperature", temperature, 0, 100)}
        inputs = _measure(model_options, cases, options, prompt_tokens, reply_tokens, progress)
    else:
        flat = [1.0] * (MAX_CHAIN + 1)
        inputs = _Inputs(0, 0, flat, _USUAL_PREFILL_COST, _USUAL_PREFILL_COST * draft_cost)
    return _predict(replace(inputs, **given), prompt_tokens, reply_tokens)


def _predict(inputs: _Inputs, prompt_tokens: int, reply_tokens: int) -> Estimate:
    decoded = reply_tokens - 1  # the first token comes from the prefill
    times = [_decode_time(inputs, size, decoded) for size in range(MAX_CHAIN + 1)]
    best = times.index(min(times))
    speedups = [decoded / time if decoded else 1.0 for time in times]
    prefill = max(1.0, prompt_tokens * inputs.prefill_cost)
    draft_prefill = prompt_tokens * inputs.draft_prefill_cost if best else 0.0
    return Estimate(
        speedup=speedups[best],
        request_speedup=(prefill + decoded) / (prefill + draft_prefill + times[best]),
        draft_tokens=best,
        tokens_per_pass=_chain_yield(inputs.acceptance, best),
        acceptance=inputs.acceptance,
        draft_cost=inputs.draft_cost,
        speedups=speedups,
    )


def _decode_time(inputs: _Inputs, size: int, tokens: int) -> float:
    """Returns the expected time to decode `tokens`. Chains near the end are cut short."""
    times, rate = [0.0], inputs.acceptance
    for left in range(1, min(tokens, 512) + 1):
        chain = min(size, left - 1)
        time = inputs.pass_costs[chain] + chain * inputs.draft_cost
        for accepted in range(chain + 1):
            probability = rate**accepted * (1 - rate if accepted < chain else 1)
            time += probability * times[left - 1 - accepted]
        times.append(time)
    return times[-1] * max(1.0, tokens / 512)


def _chain_yield(acceptance: float, draft_tokens: float) -> float:
    if acceptance == 1:
        return draft_tokens + 1
    return float((1 - acceptance ** (draft_tokens + 1)) / (1 - acceptance))


def _measure(
    model_options: dict[str, Any],
    cases: Sequence[Case],
    options: dict[str, Any],
    prompt_tokens: int,
    reply_tokens: int,
    progress: Progress,
) -> _Inputs:
    llm = load(**model_options)
    engine = service_of(llm).engine
    drafters = engine.drafters.all
    if not drafters:
        raise ForerunError("with draft none there is nothing to estimate")
    context = min(prompt_tokens + reply_tokens // 2, _TIMED_CONTEXT)
    target = time_passes(engine.target.model, _TIMED_ROWS, context)
    plain_s = target.by_rows[1]
    draft_prefill_s = sum(
        time_passes(d.model, (), context).prefill_s for d in drafters if isinstance(d, ModelDrafter)
    )

    def pass_cost(draft_tokens: int) -> float:
        seconds = np.maximum.accumulate(list(target.by_rows.values()))
        beyond = max(1.0, (draft_tokens + 1) / _TIMED_ROWS[-1])
        return float(np.interp(draft_tokens + 1, _TIMED_ROWS, seconds)) * beyond / plain_s

    sample = cases[:: -(-len(cases) // _SAMPLE_PROMPTS)]
    options["max_tokens"] = min(max(reply_tokens, 16), max(_SAMPLE_TOKENS // len(sample), 16))
    replies = run_cases({"": llm}, sample, options, progress)[""]
    passes = [step for reply in replies for step in (reply.trace or [])[1:]]
    draft_tokens = sum(len(step.draft) for step in passes)
    acceptance, draft_cost = 0.0, 0.0
    if draft_tokens:
        # Passes without draft tokens count too, since the planner also chooses when to draft.
        mean_yield = sum(len(step.kept) for step in passes) / len(passes)
        rates = np.linspace(0, 1, 1001).tolist()
        yields = [_chain_yield(rate, max(1.0, draft_tokens / len(passes))) for rate in rates]
        acceptance = float(np.interp(mean_yield, yields, rates))
        decode_s = sum(reply.stats.decode_s for reply in replies)
        spent = (decode_s - engine.planner.catch_up_s) / plain_s  # the prefill is counted apart
        spent -= sum(pass_cost(len(step.draft)) for step in passes)
        draft_cost = max(0.0, spent) / max(draft_tokens, len(passes))
    costs = [pass_cost(size) for size in range(MAX_CHAIN + 1)]
    return _Inputs(
        acceptance, draft_cost, costs, target.prefill_s / plain_s, draft_prefill_s / plain_s
    )
