"""Eight requests in one batch. The prompts are cached first, so only decoding is timed."""

import time

import numpy as np

from benchmarks.internals import cache_prompts, take_turns
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from benchmarks.worker import Clock


@defaults(max_tokens=64)
def batching(settings: Settings) -> Table:
    """Compares eight requests at once with one at a time, and with eight that have no draft."""
    loaded, batches, seconds = settings.load(), settings.batches(), np.zeros(2)
    prompts = [prompt for batch in batches for prompt in batch]
    # The batch runs between the two halves of the single requests, which cancels a steady drift.
    first, batched, second = (
        _decode(settings, loaded, part, concurrency)
        for part, concurrency in ((prompts[::2], 1), (prompts, 8), (prompts[1::2], 1))
    )
    one, eight = np.divide(*(first + second)), np.divide(*batched)
    llms = [loaded.with_draft(draft) for draft in ("none", settings.draft)]
    for batch in batches:
        for llm in llms:
            cache_prompts(llm, batch)
        seconds += take_turns(llms, batch, settings.greedy)
    rows = {
        "One at a time, tokens/s": Figure(one),
        "Eight at once, tokens/s": Figure(eight),
        "Eight at once, relative to one at a time": eight / one,
        "Eight at once, relative to eight with no draft": seconds[0] / seconds[1],
    }
    return Table(rows)


@defaults(max_tokens=64)
def batching_peer(settings: Settings) -> Table:
    """Compares a batch of eight requests with the same batch in transformers."""
    prompts = settings.batches()[0]
    ours = np.divide(*_decode(settings, settings.load(), prompts, 8))
    bf16, f32 = (_transformers(settings.model, prompts, dtype) for dtype in ("bfloat16", "float32"))
    rows = {
        "Forerun, tokens/s": Figure(ours),
        "transformers in bf16, tokens/s": Figure(bf16),
        "transformers in f32, tokens/s": Figure(f32),
        "Forerun, relative to the faster type": Figure(ours / max(bf16, f32)),
    }
    return Table(rows)


def _decode(settings: Settings, loaded, prompts: list, concurrency: int) -> np.ndarray:
    """Returns the tokens and the seconds, on a fresh engine."""
    cache_prompts(llm := loaded.with_draft(settings.draft), prompts)
    started = time.perf_counter()
    replies = llm.generate_many(prompts, concurrency=concurrency, **settings.greedy)
    return np.array([sum(reply.stats.tokens for reply in replies), time.perf_counter() - started])


def _transformers(name: str, prompts: list, dtype: str) -> float:
    """Returns tokens/s. Every step costs the same, so twelve are enough."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = AutoTokenizer.from_pretrained(name, padding_side="left").apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model.generate(**inputs, do_sample=False, max_new_tokens=12, streamer=(clock := Clock()))
    times = clock.token_times
    return len(prompts) * (len(times) - 1) / (times[-1] - times[0])
