"""Functions that wait, as calls to a remote model do."""

import asyncio
import time

import numpy as np

import forerun
from benchmarks.settings import Settings
from benchmarks.table import Figure, Table

_CALL_S = 0.1


def functions(settings: Settings) -> Table:
    """Times thirty prompts to a function that waits 100 ms a call, at concurrency 1 and 6."""
    prompts, wait_s = (
        [f"{n}:" for n in range(settings.scaled(30))],
        _CALL_S * min(settings.scale, 1),
    )

    def text(tokens):  # replies of several lengths, so that the calls do not fall into step
        return "" if tokens.text.endswith(".") else " word" * (1 + tokens[-2] % 7) + "."

    def plain(tokens):
        time.sleep(wait_s)
        return text(tokens)

    async def awaiting(tokens):
        return await asyncio.sleep(wait_s, text(tokens))

    def logits(tokens):  # each byte is followed by the next
        time.sleep(wait_s)
        return 20 * np.eye(257)[(np.array(tokens) + 1) % 128]

    def drafter(tokens):
        time.sleep(wait_s / 2)
        return [(tokens[-1] + step) % 128 for step in range(1, 9)]

    cases = {
        "A plain target that gives text": (plain, "none", 64),
        "An async target that gives text": (awaiting, "none", 64),
        "A target that gives logits, with a drafter that waits 50 ms": (logits, drafter, 12),
    }
    rows = {}
    for label, (target, draft, limit) in cases.items():
        seconds = []
        for concurrency in (1, 6):
            llm, started = forerun.load(target, "bytes", draft=draft), time.perf_counter()
            llm.generate_many(prompts, concurrency=concurrency, max_tokens=limit, temperature=0)
            seconds.append(time.perf_counter() - started)
        rows[label] = [*map(Figure, seconds), seconds[1] / seconds[0]]
    return Table(rows, ("Function", "Seconds at 1", "Seconds at 6", "Share of the time"))
