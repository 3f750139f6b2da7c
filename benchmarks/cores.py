"""The native back end on few and on many cores. It needs no download, so it suits any machine."""

import os
import statistics
from collections import defaultdict
from unittest.mock import patch

from benchmarks import acceptance, random_gguf, random_model
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from forerun import _native
from forerun.api.loading import load_target
from forerun.backends.native.machine import default_kernels
from forerun.backends.resources import usable_cores
from forerun.bench.passes import time_passes

_ROWS = 1, 8, 16, 32
_TOKEN = 7  # a bias makes it the whole reply, so that the replay knows the right token


@defaults(max_tokens=32)
def cores(settings: Settings) -> Table:
    """Times the two best sets of kernels on two cores and on all, with random weights."""
    shapes = [random_model.SMOLLM2_1_7B, random_model.SMOLLM2_135M]
    shapes = shapes if settings.scale >= 1 else [random_model.TINY] * 2
    target, draft = (
        random_model.write(settings.work_file(random_model.name_for(s)), s) for s in shapes
    )
    sets, intel = _native.instruction_sets(), _native.is_intel()
    best = default_kernels(sets, intel)
    compared = best, default_kernels([name for name in sets if name != best] or sets, intel)
    rows = {}
    for file in (target, random_gguf.write(target.with_suffix(".gguf"), shapes[0])):
        for threads in sorted({2, settings.threads or usable_cores()}):
            engines = {name: _engine(name, threads, file, draft) for name in compared}
            samples = defaultdict(list)
            for recorded in acceptance.read()[: settings.scaled(3)]:
                for name, engine in engines.items():
                    samples[name].append(_measure(*engine, recorded, settings))
            for name, own in samples.items():
                *ms, prefill, decoding = map(statistics.median, zip(*own, strict=True))
                label = f"{engines[name][0].weights}: {name}, {threads} threads"
                rows[label] = [*map(Figure, ms), Figure(prefill, ",.0f"), Figure(decoding)]
            del engines, engine  # before the next are loaded
    passes = [f"{n} row{'s' * (n > 1)}, ms" for n in _ROWS]
    columns = "Kernels", *passes, "Prefill, tokens/s", "Decoding, tokens/s"
    return Table(rows, columns, grouped=True)


def _engine(kernels: str, threads: int, file, draft_folder):
    with patch.dict(os.environ, FORERUN_KERNELS=kernels):
        target = load_target(file, threads=threads, backend="native")
    source, replies = target.source.of(draft_folder, "draft"), {}
    draft = target.placement.open(source, "int4", "--draft-weights")
    return target.model, target.with_draft(acceptance.ReplayDrafter(draft, replies)), replies


def _measure(model, llm, replies, recorded, settings: Settings) -> list[float]:
    timed = time_passes(model, _ROWS, settings.scaled(256), repeats=1)
    prompt, length = (len(replies) + 1,) * 8, min(settings.max_tokens, len(recorded.ranks))
    replies[prompt] = [_TOKEN] * length, recorded
    options = settings.greedy | {"max_tokens": length, "logit_bias": {_TOKEN: 100}}
    stats = llm.generate(list(prompt), **options).stats
    milliseconds = (1e3 * timed.by_rows[n] for n in _ROWS)
    return [*milliseconds, 1 / timed.prefill_s, (stats.tokens - 1) / stats.decode_s]
