"""Runs one native operation by itself."""

from forerun import _native
from forerun._native import Cache, CacheType, Program, ThreadPool, View

SETS = _native.instruction_sets()
POOL = ThreadPool(2)


def _run(kernels, widths, add, tokens, inputs):
    cache = Cache(1, 1, 2, 0, CacheType.f32)
    program = Program(kernels, POOL, [cache])
    views = [View(program.add_register(width, False), 0, width) for width in widths]
    add(program, *views)
    program.add("output", views[-1])
    pages = [cache.allocate(), cache.allocate()]
    return program.run([([pages], 0, list(range(-1, len(tokens) - 1)), tokens, 0)], inputs)[0]


def multiply(kernels, matrix, rows):
    def add(program, x, y):
        program.add("input", x)
        program.add("linear", y, [x], matrices=[matrix])

    return _run(kernels, (rows.shape[1], matrix.outputs), add, [0] * len(rows), [rows])


def look_up(kernels, matrix, inputs):
    """Returns all of the matrix's weights, as an embedding reads them."""

    def add(program, y):
        program.add("embed", y, numbers=[0], matrices=[matrix])

    return _run(kernels, (inputs,), add, list(range(matrix.outputs)), [])
