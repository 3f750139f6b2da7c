"""What several kernels do alike."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from forerun.backends.triton.kernels.table import MAX_ROWS

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def let_next_start(overlap: tl.constexpr) -> None:
    """From Hopper on, the next kernel may start now, and get as far as its `wait_for_previous`."""
    if overlap:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(overlap: tl.constexpr) -> None:
    """Every program must call this, and before that may read only the weights and the table."""
    if overlap:
        gdc_wait()


@triton.jit
def load_value(
    base: tl.tensor, layout: tl.constexpr, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Loads activations as f32. A matmul may have left them in parts, which are summed here.

    `layout` is the stride of a row and the number of parts.
    """
    pointers = base + rows * layout[0] + columns
    total = tl.load(pointers, mask, other=0.0).to(tl.float32)
    parts: tl.constexpr = layout[1]
    for part in tl.static_range(1, parts):
        total += tl.load(pointers + part * MAX_ROWS * layout[0], mask, other=0.0)
    return total


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # whose own product goes through BLAS, which rounds each row differently
        products = a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :]
        return total + tl.sum(products, 1)
    else:
        # For f32, three products of its halves keep nearly all its bits.
        return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def activate(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "silu":
        y = x / (1 + tl.exp(-x))
    elif kind == "gelu_tanh":
        y = x / (1 + tl.exp(-1.595769122 * (x + 0.044715 * x * x * x)))
    elif kind == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.707106781))
    else:
        tl.static_assert(kind == "relu")
        y = tl.where(x < 0, 0.0, x)
    return y
