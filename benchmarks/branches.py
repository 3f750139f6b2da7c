"""The speed of `reason`, which decodes several branches of one prompt at once."""

import time

import numpy as np

from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table

_QUESTIONS = [
    "A shop sells pens at 3 for $2 and pads at $1.50 each. What do 12 pens and 5 pads cost?",
    "Mia reads 18 pages a day on weekdays and twice that at weekends. How many in 3 weeks?",
]


@defaults(max_tokens=128)
def branches(settings: Settings) -> Table:
    """Times eight replies as branches, one after another, and as a batch in transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    loaded, rest, seconds = settings.load(), settings.max_tokens - 1, np.zeros(3)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.bfloat16)
    together, apart = (loaded.with_draft(settings.draft) for _ in range(2))
    for question in _QUESTIONS:
        times = [time.perf_counter()]
        found = together.reason(question, max_tokens=settings.max_tokens).branches
        found = [branch for branch in found if len(branch.token_ids) > 1]  # else it ended at once
        starts = [together.encode(question) + branch.token_ids[:1] for branch in found]
        times.append(time.perf_counter())
        for start, branch in zip(starts, found, strict=True):
            reply = apart.generate(start, temperature=0, max_tokens=rest)
            assert reply.token_ids == branch.token_ids[1:]
        times.append(time.perf_counter())
        model.generate(torch.tensor(starts), max_new_tokens=rest, do_sample=False)
        seconds += np.diff([*times, time.perf_counter()]) / len(_QUESTIONS)
    labels = (
        "As branches of `reason`",
        "One after another, with the draft",
        "As one batch in transformers",
    )
    rows = dict(zip(labels, map(Figure, seconds), strict=True))
    return Table(rows, ("Seconds for eight replies", "Measured"))
