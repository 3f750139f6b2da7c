"""The table of integers that describes a pass. Kernels read it, so a CUDA graph never changes.

It has four counts, a record for each row, a record for each tile, and then a heap of lists. Rows
that need logits come first, and so do their tiles. A tile is a run of one sequence's rows that
read the same far keys.
"""

import triton
import triton.language as tl

MAX_ROWS = tl.constexpr(128)

# The counts are of all rows, of those that need logits, and the same of tiles.
ROW_COUNTS, TILE_COUNTS = tl.constexpr(0), tl.constexpr(2)

ROWS, ROW_FIELDS = tl.constexpr(4), tl.constexpr(6)
TOKEN, POSITION, SLOT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
IN_PLACE = tl.constexpr(3)  # the positions below this lie in the slots of the same number
PATH = tl.constexpr(4)  # where the heap lists the slots of the later positions
PAGES = tl.constexpr(5)  # where it lists the pages' addresses, as [page, group of layers]

TILES, TILE_FIELDS = tl.constexpr(4 + 128 * 6), tl.constexpr(4)
FIRST_ROW, ROW_COUNT = tl.constexpr(0), tl.constexpr(1)
DEEPEST_ROW, LOWEST_POSITION = tl.constexpr(2), tl.constexpr(3)

HEAP = tl.constexpr(4 + 128 * 10)


@triton.jit
def count_rows(table: tl.tensor, logit_rows_only: tl.constexpr) -> tl.tensor:
    return tl.load(table + ROW_COUNTS + logit_rows_only).to(tl.int32)


@triton.jit
def row_field(table: tl.tensor, rows: tl.tensor, field: tl.constexpr) -> tl.tensor:
    """Rows past the count hold an earlier pass's values, so callers must mask what those give."""
    return tl.load(table + ROWS + tl.minimum(rows, MAX_ROWS - 1) * ROW_FIELDS + field).to(tl.int32)


@triton.jit
def tile_field(table: tl.tensor, tile: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(table + TILES + tile * TILE_FIELDS + field).to(tl.int32)
