"""How close the kernels come to the processor's limits."""

import statistics

from benchmarks.settings import Settings
from benchmarks.table import Figure, Table
from forerun import _native
from forerun.bench.passes import time_passes

BANDWIDTH = "Share of the memory bandwidth that plain decoding uses"


def kernels(settings: Settings) -> Table:
    """Measures the cost of extra rows in a pass, and how much memory bandwidth decoding uses."""
    loaded, prompts = settings.load(), settings.prompts("chat") * settings.scaled(3)
    times = time_passes(loaded.model, (1, 8, 16), context=256, repeats=settings.scaled(15)).by_rows
    rows = {
        f"Time of a pass of {n} rows, relative to one row": times[n] / times[1] for n in (8, 16)
    }
    return Table(rows | {BANDWIDTH: bandwidth_share(loaded, prompts)})


def bandwidth_share(loaded, prompts: list, unread_bytes: float = 0) -> Figure:
    """A shared machine's bandwidth drifts, so it is measured again after each reply."""
    llm, shares = loaded.with_draft("none"), []
    for prompt in prompts:
        stats = llm.generate(prompt, temperature=0, max_tokens=16).stats
        read = (loaded.model.weight_bytes - unread_bytes) * (stats.tokens - 1)
        bandwidth = _native.read_bandwidth(loaded.placement.machine.pool)
        shares += [read / stats.decode_s / bandwidth] if read else []
    return Figure(statistics.median(shares), ".0%")
