"""How close the kernels come to the processor's limits."""

import os
import statistics
from functools import partial
from unittest.mock import patch

from benchmarks.internals import forget_prompts, products_per_row
from benchmarks.processes import interleave
from benchmarks.race import SPEEDS, Speeds
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from benchmarks.trial import WARM_UP
from forerun import _native
from forerun.backends.model import ForwardInput
from forerun.backends.native.machine import Machine
from forerun.bench.passes import time_passes

BANDWIDTH = "Share of the memory bandwidth that plain decoding uses"
ROWS = "time of a pass of {} rows, relative to one row"
PEAK = "share of the peak arithmetic that prefill's matmuls reach"


def kernels(settings: Settings) -> Table:
    """Measures a model's passes against the processor's limits, and those of any --files too."""
    rows = {}
    for model in (settings.model, *settings.files):
        loaded = settings.load(model=model)
        rows |= {f"{loaded.model.weights}: {k}": v for k, v in _passes(settings, loaded).items()}
    return Table(rows, grouped=True)


def _passes(settings: Settings, loaded) -> dict:
    prompts = settings.prompts("chat") * settings.scaled(3)
    times = time_passes(loaded.model, (1, 8, 16), context=256, repeats=settings.scaled(15)).by_rows
    return {
        **{ROWS.format(n): times[n] / times[1] for n in (8, 16)},
        BANDWIDTH.lower(): bandwidth_share(loaded, prompts),
        PEAK: _peak_share(loaded, settings.scaled(7)),
    }


def _peak_share(loaded, repeats: int) -> Figure:
    """The clock's speed drifts, so the peak is measured again after each pass."""
    model, machine, shares = loaded.model, loaded.placement.machine, []
    rows, (products, kind) = model.prefill_rows, products_per_row(model)
    for _ in range(repeats):
        sequence, before = model.new_sequence(), model.seconds(_native.Work.matmul)
        model.forward([ForwardInput.chain(sequence, list(range(rows)), rows)])
        sequence.release()
        rate = rows * products / (model.seconds(_native.Work.matmul) - before)
        shares.append(rate / _native.peak_arithmetic(machine.kernels, kind, machine.pool))
    return Figure(statistics.median(shares), ".0%")


@defaults(per_task=5)
def kernel_sets(settings: Settings) -> Table:
    """Compares the default kernels with each set that FORERUN_KERNELS can force."""
    default = Machine.detect().kernels
    sets = [name for name in _native.instruction_sets() if name != "portable" or name == default]
    llms, model = {}, settings.files[0] if settings.files else settings.model
    for name in sets:
        with patch.dict(os.environ, FORERUN_KERNELS=name):
            llms[name] = (loaded := settings.load(model=model)).with_draft(settings.draft)
        llms[name].generate(WARM_UP, max_tokens=8)

    def generate(llm, prompt):
        forget_prompts(llm)
        return vars(llm.generate(prompt, **settings.greedy).stats)

    runs = interleave({n: partial(generate, llm) for n, llm in llms.items()}, settings.prompts())
    speeds = {name: Speeds.of(own, runs[default]) for name, own in runs.items()}
    rows = {
        f"{loaded.model.weights}: {name}{' (the default)' * (name == default)}": [
            str(len(runs[name])),
            *own,
            speeds[default].seconds / own.seconds,
        ]
        for name, own in speeds.items()
    }
    return Table(
        rows, ("Kernels", "Prompts", *SPEEDS, "Times as fast as the default"), grouped=True
    )


def bandwidth_share(loaded, prompts: list, unread_bytes: float = 0) -> Figure:
    """A shared machine's bandwidth drifts, so it is measured again after each reply."""
    llm, shares = loaded.with_draft("none"), []
    for prompt in prompts:
        stats = llm.generate(prompt, temperature=0, max_tokens=16).stats
        read = (loaded.model.weight_bytes - unread_bytes) * (stats.tokens - 1)
        bandwidth = _native.read_bandwidth(loaded.placement.machine.pool)
        shares += [read / stats.decode_s / bandwidth] if read else []
    return Figure(statistics.median(shares), ".0%")
