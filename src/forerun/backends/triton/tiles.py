"""The sizes of the kernels' tiles. None is tuned at run time, since that could change a sum.

All fit the 99 KB of shared memory that the smallest supported GPUs give a program.
"""

from dataclasses import dataclass

import torch
from triton import cdiv, next_power_of_2

from forerun.backends.triton.kernels.common import INTERPRETED

BUCKETS = (16, 32, 64, 128)  # the rows of each CUDA graph

_PROGRAMS = 192  # enough to keep the memory of a large GPU busy
_LEAST_PART, _MOST_PARTS = 512, 8
_PART_STEP = 128  # a multiple of every tile's inputs


@dataclass(frozen=True)
class MatmulTile:
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    rows: int = 32


_MATMUL_TILES = {
    16: MatmulTile(64, 128, 4),
    32: MatmulTile(64, 128, 4),
    64: MatmulTile(64, 64, 5),
    128: MatmulTile(64, 64, 4),
}


def matmul_tile(bucket: int, dtype: torch.dtype) -> MatmulTile:
    if INTERPRETED:  # where a step sums its inputs at once, so their number shapes the sum
        return MatmulTile(128, 128, 1, rows=16)
    # In f32 too, so every bucket has the same.
    return MatmulTile(64, 16, 5) if dtype == torch.float32 else _MATMUL_TILES[bucket]


def part_inputs(outputs: int, inputs: int) -> int:
    """Returns how many inputs each part of a matmul sums. Few outputs alone make few programs."""
    parts = 1
    while cdiv(outputs, 64) * parts < _PROGRAMS and parts < _MOST_PARTS:
        if inputs < 2 * parts * _LEAST_PART:
            break
        parts *= 2
    return int(cdiv(inputs, parts * _PART_STEP) * _PART_STEP)


def rows_in_tile(width: int, values: int) -> int:
    """Returns how many rows of this width make about this many values. The interpreter's time
    goes by programs and not by values, so it gets far more."""
    return max(1, min(256, values * (64 if INTERPRETED else 1) // int(next_power_of_2(width))))


@dataclass(frozen=True)
class AttentionTile:
    queries: int  # rows times the heads that share a key
    keys: int
    dim: int
    splits: int
    warps: int
    near: tuple[int, int] = (128, 4)


def attention_tile(heads: int, kv_heads: int, dim: int, dtype: torch.dtype) -> AttentionTile:
    padded, sharing = max(16, next_power_of_2(dim)), next_power_of_2(heads // kv_heads)
    if INTERPRETED:
        return AttentionTile(max(64, sharing), 32, padded, splits=2, warps=4)
    row_bytes = padded * dtype.itemsize
    queries, keys = 32 if row_bytes <= 256 else 16, max(16, min(64, 16384 // row_bytes))
    splits = max(2, min(16, 256 // next_power_of_2(kv_heads)))
    return AttentionTile(max(queries, sharing), keys, padded, splits, 8 if row_bytes > 128 else 4)
