"""Times a model's passes directly, without an engine."""

import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass

from forerun.backends.model import ForwardInput, Model


@dataclass(frozen=True)
class PassTimes:
    prefill_s: float  # per token of the context
    by_rows: dict[int, float]  # median seconds


def time_passes(model: Model, sizes: Iterable[int], context: int, repeats: int = 3) -> PassTimes:
    samples: dict[int, list[float]] = {rows: [] for rows in sizes}
    context = max(1, min(context, model.context_length - max(samples, default=0)))
    sequence = model.new_sequence()

    def timed(rows: int, num_logits: int) -> float:
        tokens = [(len(sequence.tokens) + row) % model.vocab_size for row in range(rows)]
        started = time.perf_counter()
        model.forward([ForwardInput.chain(sequence, tokens, num_logits)])[0].result()
        return time.perf_counter() - started

    try:
        prefill_s = 0.0
        while rows := min(model.prefill_rows, context - len(sequence.tokens)):
            prefill_s += timed(rows, 0)
            sequence.commit(list(range(rows)))
        for _ in range(repeats):
            for rows, seconds in samples.items():
                seconds.append(timed(rows, rows))
                sequence.commit([])
    finally:
        sequence.release()
    return PassTimes(prefill_s / context, {n: statistics.median(s) for n, s in samples.items()})
