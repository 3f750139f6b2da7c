"""Every place where a benchmark reaches into a running engine."""

import math
import time

from forerun import LLM
from forerun._native import PAGE_SLOTS, Format
from forerun.api.llm import service_of
from forerun.backends.model import Model
from forerun.backends.native.model import NativeGraph
from forerun.engine.loop import Engine
from forerun.engine.request import RequestState
from forerun.models.operations import Linear


def idle_engine(llm: LLM) -> Engine:
    service_of(llm).worker.wait()
    return service_of(llm).engine


def submit(llm: LLM, prompt, options: dict) -> RequestState:
    """Queues a request without waking the engine's thread. The caller steps the engine."""
    request = service_of(llm).request(prompt, options)
    idle_engine(llm).submit(state := RequestState(request, lambda event: None, llm.context_length))
    return state


def take_turns(llms: list[LLM], prompts: list, options: dict) -> list[float]:
    """Returns each engine's seconds for these prompts as one batch. The engines take turns pass by
    pass, since the machine's drift would otherwise hide a difference of a few percent."""
    engines, seconds = [idle_engine(llm) for llm in llms], [0.0] * len(llms)
    states = [[submit(llm, prompt, options) for prompt in prompts] for llm in llms]

    def progress(index):
        own = states[index]
        return sum(s.stats.tokens for s in own), -sum(s.num_uncomputed_tokens for s in own)

    while running := [index for index, engine in enumerate(engines) if engine.requests]:
        behind = min(running, key=progress)
        started = time.perf_counter()
        engines[behind].step()
        seconds[behind] += time.perf_counter() - started
    assert all(
        [s.context.tokens for s in own] == [s.context.tokens for s in states[0]] for own in states
    )
    return seconds


def python_stages(engine: Engine) -> dict[str, tuple[object, str]]:
    """The methods that `breakdown` times, by their row's label."""
    return {
        "Planning, lookup and choosing draft tokens": (engine.planner, "plan"),
        "Sampling, stop rules and detokenizing": (engine, "_verify"),
        "Committing tokens and other Python": (engine, "step"),
    }


def cache_prompts(llm: LLM, prompts: list) -> None:
    """Has the target and any draft model cache the prompts, so that only decoding is left."""
    (engine := idle_engine(llm)).cache.target.idle_bytes = math.inf
    for prompt in prompts:
        context = submit(llm, prompt, {"max_tokens": 1}).context
        for index, drafter in enumerate(engine.drafters.all):
            if not drafter.reads and (backlog := engine.drafters.backlog(index, context)) > 1:
                engine.drafters.catch_up(index, context, backlog - 1)
    while engine.requests:
        engine.step()


def forget_prompts(llm: LLM) -> None:
    """Empties the prefix caches. A new `cache_salt` would also undo what the planner has learnt."""
    idle_engine(llm).cache.clear()


def catch_up_seconds(llm: LLM) -> float:
    """Returns the time that the drafters have spent on prefill so far."""
    return idle_engine(llm).planner.catch_up_s


def models_of(llm: LLM) -> list[Model]:
    """Returns the target, and then any draft models."""
    return [cache.model for cache in idle_engine(llm).cache._caches]


def products_per_row(model: NativeGraph) -> tuple[int, Format]:
    """Returns the multiply-adds of a row's matmuls, and the format that most weights have."""
    operations = (step.operation for step in model._programs[()].graph.steps)
    products = sum(op.matrix.outputs * op.matrix.inputs for op in operations if type(op) is Linear)
    return products, Format[model._weights.format]


def attended_bytes(model: NativeGraph, tokens: int) -> float:
    """Returns the bytes of KV cache that a row reads after this many tokens."""
    slots = {pool: min(tokens, pool.window or tokens) for pool in model.pools}
    return sum(count * pool.page_bytes / PAGE_SLOTS for pool, count in slots.items())


def leaked_pages(llm: LLM) -> int:
    """Empties the prefix cache, and counts the KV cache pages that are still held."""
    (engine := idle_engine(llm)).cache.clear()
    return sum(len(pool.holders) for pool in engine.target.model.pools)
