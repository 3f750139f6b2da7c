"""Each kernel as a share of the nearer of the processor's two limits: memory and arithmetic."""

from itertools import count

import numpy as np

from benchmarks.settings import Settings, from_tests
from benchmarks.table import Figure, Table
from forerun import _native
from forerun._native import Cache, CacheType, Format, Program, View, Work
from forerun.backends.model import pages_for
from forerun.backends.native.machine import Machine
from forerun.backends.native.weights import filled

_ROWS = 1, 8, 128
_FORMATS = "f32", "f16", "bf16", "int8", "int4", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"
_WIDTH, _HEAD_DIM = 2048, 64  # as in the default model
_MEGABYTES = 300  # that a pass reads, which is far more than the processor's caches hold


def roofline(settings: Settings) -> Table:
    """Measures each format's matmul, and attention, against the limit that is nearer."""
    machine, rows, bandwidths = Machine.detect(settings.threads), {}, []
    size = settings.scaled(_MEGABYTES) << 20
    kernels = [(f"Matmul, {name}", name, _matmuls, name) for name in _FORMATS]
    kernels += [(f"Attention, {kind.name} cache", "f32", _attention, kind) for kind in CacheType]
    for label, arithmetic, build, kind in kernels:
        seconds, read, products = build(machine, kind, size, settings.scaled(8000))
        # A shared machine drifts, so the limits are measured again beside each kernel.
        bandwidths.append(_native.read_bandwidth(machine.pool))
        peak = _native.peak_arithmetic(machine.kernels, Format[arithmetic], machine.pool)
        rows[label] = [Figure(peak / 1e9, ".0f")]
        for n in _ROWS:
            limits = {"memory": read / bandwidths[-1], "arithmetic": n * products / peak}
            nearer = max(limits, key=limits.get)
            taken = min(seconds(n) for _ in range(9))  # as the limits are the best of several
            rows[label].append(f"{limits[nearer] / taken:.0%} of {nearer}")
    columns = [f"{n} row{'s' * (n > 1)}" for n in _ROWS]
    note = f"Memory is read at {min(bandwidths) / 1e9:.0f} to {max(bandwidths) / 1e9:.0f} GB/s."
    return Table(rows, ("Kernel", "Peak, billion multiply-adds/s", *columns), [note])


def _timer(program: Program, work: Work, width: int, pages: list, context: int = 0):
    def seconds(rows: int) -> float:
        segment = pages, context, list(range(-1, rows - 1)), [0] * rows, 0
        before, values = program.seconds(work), np.random.default_rng(0).normal(size=(rows, width))
        program.run([segment], [np.float32(values)])
        return program.seconds(work) - before

    return seconds


def _matmuls(machine: Machine, name: str, size: int, context: int):
    """Returns a timer for a number of rows, the bytes that are read, and one row's products."""
    random, program = np.random.default_rng(0), Program(machine.kernels, machine.pool, [])
    if name.islower():
        values = random.normal(size=(_WIDTH, _WIDTH)).astype(np.float32)
    else:
        values = from_tests("gguf_files.py", "random_blocks")(name, _WIDTH, _WIDTH, random, 0.02)
    x, y = (View(program.add_register(_WIDTH, False), 0, _WIDTH) for _ in range(2))
    program.add("input", x)
    for matrices in count(1):
        matrix = filled(machine.kernels, name, (_WIDTH, _WIDTH), lambda: [(0, values)])
        program.add("linear", y, [x], matrices=[matrix])
        if matrices * matrix.bytes >= size:
            timer = _timer(program, Work.matmul, _WIDTH, [])
            return timer, matrices * matrix.bytes, matrices * _WIDTH**2


def _attention(machine: Machine, kind: CacheType, size: int, context: int):
    heads = _WIDTH // _HEAD_DIM
    slot_bytes = Cache(1, heads, _HEAD_DIM, 0, kind).page_bytes / _native.PAGE_SLOTS
    layers = min(int(size / slot_bytes / context) + 1, 16)
    cache = Cache(layers, heads, _HEAD_DIM, 0, kind)
    pages = [cache.allocate() for _ in range(pages_for(context + max(_ROWS)))]
    for page in pages:
        cache.fill(page, 0x30)
    program = Program(machine.kernels, machine.pool, [cache])
    x, y = (View(program.add_register(_WIDTH, False), 0, _WIDTH) for _ in range(2))
    program.add("input", x)
    for layer in range(layers):
        program.add("attend", y, [x] * 3, [0, layer, 0.125])
    timer = _timer(program, Work.attention, _WIDTH, [pages], context)
    return timer, layers * context * slot_bytes, layers * context * 2 * _WIDTH
