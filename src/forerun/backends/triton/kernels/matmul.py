"""Multiplies a pass's rows by a matrix, reading each weight once.

The weights are the left operand, since Hopper's matrix instruction needs 64 rows there and few on
the right. More rows of a pass repeat the same instruction, so they cannot change a row's bits.
"""

import triton
import triton.language as tl

from forerun.backends.triton.kernels.common import activate, dot, let_next_start, wait_for_previous
from forerun.backends.triton.kernels.table import MAX_ROWS, count_rows


@triton.jit
def matmul(
    table: tl.tensor,
    x: tl.tensor,  # of the matrix's type
    x_layout: tl.constexpr,
    matrix: tl.tensor,  # [outputs, inputs]
    bias: tl.tensor,  # optional
    out: tl.tensor,
    out_layout: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    part_inputs: tl.constexpr,  # each part sums this many, and the next kernel adds the parts
    activation: tl.constexpr,  # if given, the result is activation(first half) * second half
    logit_rows_only: tl.constexpr,
    row_tiles: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    let_next_start(overlap)
    tile, part = tl.program_id(0), tl.program_id(1)
    first_rows = tl.program_id(2) * row_tiles * tile_rows + tl.arange(0, tile_rows)
    if activation is None:
        width: tl.constexpr = outputs
        columns = tile * tile_outputs + tl.arange(0, tile_outputs)
        own = tl.minimum(columns, width - 1)
    else:  # the halves take turns, so that both factors of a column end up in one program
        width: tl.constexpr = outputs // 2
        columns = tile * (tile_outputs // 2) + tl.arange(0, tile_outputs // 2)
        turns = tl.arange(0, tile_outputs)
        own = tl.minimum(tile * (tile_outputs // 2) + turns // 2, width - 1) + turns % 2 * width
    weights = matrix + own.to(tl.int64)[:, None] * inputs
    count = count_rows(table, logit_rows_only)
    wait_for_previous(overlap)
    if count == 0:
        return

    sums = ()
    for _ in tl.static_range(row_tiles):
        sums += (tl.zeros((tile_outputs, tile_rows), tl.float32),)
    for step in range(part_inputs // tile_inputs):
        at = part * part_inputs + step * tile_inputs + tl.arange(0, tile_inputs)
        inside = (at < inputs) | (inputs % part_inputs == 0)
        block = tl.load(weights + at[None, :], inside[None, :], other=0.0)
        updated = ()
        for index in tl.static_range(row_tiles):
            rows = (first_rows + index * tile_rows)[None, :]
            mask = (rows < count) & inside[:, None]
            values = tl.load(x + rows * x_layout[0] + at[:, None], mask, other=0.0)
            updated += (dot(block, values, sums[index]),)
        sums = updated

    for index in tl.static_range(row_tiles):
        result = tl.trans(sums[index])
        if bias is not None:
            result += tl.where(part == 0, tl.load(bias + own), 0.0)[None, :]
        if activation is not None:
            gate, up = tl.split(tl.reshape(result, (tile_rows, tile_outputs // 2, 2)))
            result = activate(gate, activation) * up
        stored = (first_rows + index * tile_rows)[:, None]
        places = out + (part * MAX_ROWS + stored) * out_layout[0] + columns[None, :]
        tl.store(places, result, (stored < count) & (columns < width)[None, :])
