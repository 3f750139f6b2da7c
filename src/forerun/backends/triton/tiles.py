"""The sizes of the kernels' tiles. None is tuned at run time, since that could change a sum.

They were chosen on an H100. All fit the 99 KB of shared memory that the smallest supported GPUs
give a program.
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
    rows: int = 32
    most_rows: int = 128  # of a program
    warps: int = 4


_MATMUL_TILES = {
    16: MatmulTile(64, 128, 4),
    32: MatmulTile(64, 128, 4),
    64: MatmulTile(64, 64, 5),
    128: MatmulTile(64, 64, 4),
}


def matmul_tile(bucket: int, dtype: torch.dtype, hopper: bool) -> MatmulTile:
    if INTERPRETED:  # where a step sums its inputs at once, so their number shapes the sum
        return MatmulTile(128, 128, 1, rows=16)
    if dtype == torch.float32:  # where it does too, so every bucket has the same
        return MatmulTile(64, 16, 5, most_rows=64)
    if bucket > 64 and not hopper:  # where the operands pass through registers
        return MatmulTile(64, 32, 6, warps=8)
    return _MATMUL_TILES[bucket]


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
    far_warps: int = 4
    near_warps: int = 1  # as few as hold the keys, since sums across warps are slow


def attention_tile(
    heads: int, kv_heads: int, dim: int, dtype: torch.dtype, hopper: bool
) -> AttentionTile:
    padded, sharing = max(16, next_power_of_2(dim)), next_power_of_2(heads // kv_heads)
    if INTERPRETED:
        return AttentionTile(max(64, sharing), 32, padded, splits=2)
    # A program's keys and values pass through its registers, so wider heads get smaller tiles.
    if dtype == torch.float32:
        queries, keys, warps = 16, max(16, min(64, 4096 // padded)), 8
    elif padded <= 64:
        queries, keys, warps = 32, 128, 4
    elif padded == 128:  # Hopper's matrix instruction reads keys from shared memory
        queries, keys, warps = (64, 64, 4) if hopper else (32, 64, 8)
    else:
        queries, keys, warps = 16, 32, 8
    splits = max(2, min(16, 256 // next_power_of_2(kv_heads)))
    near_warps = max(1, padded * dtype.itemsize // 128)
    return AttentionTile(max(queries, sharing), keys, padded, splits, warps, near_warps)
