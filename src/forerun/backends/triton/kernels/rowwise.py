"""The kernels that work on each row by itself."""

import triton
import triton.language as tl

from forerun.backends.triton.kernels.common import (
    activate,
    let_next_start,
    load_value,
    wait_for_previous,
)
from forerun.backends.triton.kernels.table import POSITION, TOKEN, count_rows, row_field


@triton.jit
def embed(
    table: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    out_layout: tl.constexpr,
    width: tl.constexpr,
    by_position: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    let_next_start(overlap)
    rows = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None]
    columns = (tl.program_id(1) * tile_columns + tl.arange(0, tile_columns))[None, :]
    mask = (rows < count_rows(table, 0)) & (columns < width)
    entries = row_field(table, rows, POSITION if by_position else TOKEN).to(tl.int64)
    values = tl.load(matrix + entries * width + columns, mask).to(tl.float32)
    wait_for_previous(overlap)
    tl.store(out + rows * out_layout[0] + columns, values, mask)


@triton.jit
def elementwise(
    table: tl.tensor,
    x: tl.tensor,
    x_layout: tl.constexpr,
    y: tl.tensor,  # optional
    y_layout: tl.constexpr,
    weight: tl.tensor,  # this and the bias are for "affine"
    bias: tl.tensor,
    out: tl.tensor,
    out_layout: tl.constexpr,
    factor: float,
    kind: tl.constexpr,
    width: tl.constexpr,
    logit_rows_only: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    let_next_start(overlap)
    rows = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None]
    columns = (tl.program_id(1) * tile_columns + tl.arange(0, tile_columns))[None, :]
    mask = (rows < count_rows(table, logit_rows_only)) & (columns < width)
    wait_for_previous(overlap)
    result = load_value(x, x_layout, rows, columns, mask)
    if kind == "add":
        result += load_value(y, y_layout, rows, columns, mask) * factor
    elif kind == "scale":
        result *= factor
    elif kind == "affine":
        result *= tl.load(weight + columns, columns < width)
        result += tl.load(bias + columns, columns < width)
    elif kind != "copy":
        result = activate(result, kind)
        if y is not None:
            result *= load_value(y, y_layout, rows, columns, mask)
    tl.store(out + rows * out_layout[0] + columns, result, mask)


@triton.jit
def _pairwise_sum(x: tl.tensor, levels: tl.constexpr) -> tl.tensor:
    """Sums each row. `tl.sum` would choose its order by how the kernel's other tensors lie in
    registers, and so by what is fused with it."""
    for _ in tl.static_range(levels):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def norm(
    table: tl.tensor,
    x: tl.tensor,
    x_layout: tl.constexpr,
    y: tl.tensor,  # if given, it normalises x + factor * y, and also writes that to `total`
    y_layout: tl.constexpr,
    total: tl.tensor,
    total_layout: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,  # optional
    out: tl.tensor,
    out_layout: tl.constexpr,
    factor: float,
    epsilon: float,
    size: tl.constexpr,
    runs: tl.constexpr,  # of `size` columns, in a row
    center: tl.constexpr,
    logit_rows_only: tl.constexpr,
    tile_runs: tl.constexpr,
    levels: tl.constexpr,  # `size` is at most 2 to this power
    overlap: tl.constexpr,
) -> None:
    let_next_start(overlap)
    run = (tl.program_id(0) * tile_runs + tl.arange(0, tile_runs))[:, None]
    within = tl.arange(0, 1 << levels)[None, :]
    rows, columns = run // runs, run % runs * size + within
    mask = (rows < count_rows(table, logit_rows_only)) & (within < size)
    gains = tl.load(weight + within, within < size)
    wait_for_previous(overlap)
    values = load_value(x, x_layout, rows, columns, mask)
    if y is not None:
        values += load_value(y, y_layout, rows, columns, mask) * factor
        tl.store(total + rows * total_layout[0] + columns, values, mask)
    if center:
        values = tl.where(mask, values - _pairwise_sum(values, levels) / size, 0.0)
    values *= tl.rsqrt(_pairwise_sum(values * values, levels) / size + epsilon)
    values *= gains
    if bias is not None:
        values += tl.load(bias + within, within < size)
    tl.store(out + rows * out_layout[0] + columns, values, mask)
