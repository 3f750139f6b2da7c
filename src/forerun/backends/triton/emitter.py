"""Adds the launches of each kernel, with its grid and tiles."""

from typing import Any

import torch
from triton import cdiv, next_power_of_2

from forerun.backends.triton import tiles
from forerun.backends.triton.kernels import attention, matmul, rowwise
from forerun.backends.triton.kernels.common import INTERPRETED
from forerun.backends.triton.kernels.table import MAX_ROWS
from forerun.backends.triton.launches import Launch, View
from forerun.models import operations as op

Sizes = tuple[tuple[int, ...], dict[str, Any]]
_FAR_PROGRAMS = 256  # more would mostly start only to find no tile


class Emitter:
    def __init__(self, table: torch.Tensor, cache_groups: int, hopper: bool) -> None:
        self.launches: list[Launch] = []
        self.rows_per_tile = int(MAX_ROWS)  # the most that every attention layer can take
        self._table, self._groups, self._hopper = table, cache_groups, hopper

    def embed(self, matrix: torch.Tensor, out: View, by_position: bool) -> None:
        self._over_rows(rowwise.embed, out, matrix=matrix, by_position=by_position)

    def elementwise(
        self,
        kind: str,
        out: View,
        logit_rows_only: bool,
        x: View,
        y: View | None = None,
        factor: float = 1.0,
        vectors: list[torch.Tensor] | None = None,
    ) -> None:
        weight, bias = vectors or (None, None)
        operands = {"x": x, "y": y, "weight": weight, "bias": bias, "factor": float(factor)}
        self._over_rows(
            rowwise.elementwise, out, kind=kind, logit_rows_only=int(logit_rows_only), **operands
        )

    def norm(
        self,
        norm: op.Norm,
        vectors: list[torch.Tensor],
        out: View,
        logit_rows_only: bool,
        x: View,
        added: tuple[View, float, View] | None = None,
    ) -> None:
        """`added` has a view to add to x first, its factor, and the view that gets the sum."""
        y, factor, total = added or (None, 1.0, None)
        runs, padded = out.width // norm.size, next_power_of_2(norm.size)
        tile = tiles.rows_in_tile(padded, 512)
        arguments: dict[str, Any] = {
            "x": x,
            "y": y,
            "total": total,
            "out": out,
            "factor": float(factor),
        }
        arguments |= {"weight": vectors[0], "bias": vectors[1] if norm.bias else None}
        arguments |= {"epsilon": float(norm.epsilon), "size": norm.size, "runs": runs}
        arguments |= {"center": norm.center, "logit_rows_only": int(logit_rows_only)}
        arguments |= {"tile_runs": tile, "levels": padded.bit_length() - 1}
        warps = max(4, min(16, padded // 256))
        self._add(
            rowwise.norm, arguments, lambda rows: ((cdiv(rows * runs, tile),), {"num_warps": warps})
        )

    def matmul(
        self,
        matrix: torch.Tensor,
        bias: torch.Tensor | None,
        out: View,
        logit_rows_only: bool,
        x: View,
        activation: str | None = None,
    ) -> None:
        outputs, inputs = matrix.shape

        def sizes(rows: int) -> Sizes:
            tile = tiles.matmul_tile(rows, matrix.dtype, self._hopper)
            return (cdiv(outputs, tile.outputs), out.buffer.parts, cdiv(rows, tile.most_rows)), {
                "row_tiles": cdiv(min(rows, tile.most_rows), tile.rows),
                "tile_rows": tile.rows,
                "tile_outputs": tile.outputs,
                "tile_inputs": tile.inputs,
                "num_stages": tile.stages,
                "num_warps": tile.warps,
            }

        arguments = {"x": x, "matrix": matrix, "bias": bias, "out": out, "activation": activation}
        arguments |= {"outputs": outputs, "inputs": inputs, "logit_rows_only": int(logit_rows_only)}
        arguments |= {"part_inputs": tiles.part_inputs(outputs, inputs)}
        self._add(matmul.matmul, arguments, sizes)

    def attend(
        self,
        attend: op.Attend,
        rope: tuple[torch.Tensor | None, float],  # its frequencies and scale
        out: View,
        entropies: View,
        logit_rows_only: bool,
        operands: list[View],
    ) -> None:
        spec, dtype = attend.spec, out.buffer.dtype
        heads, kv_heads, dim = entropies.width, spec.kv_heads, spec.head_dim
        tile = tiles.attention_tile(heads, kv_heads, dim, dtype, self._hopper)
        self.rows_per_tile = min(self.rows_per_tile, tile.queries // (heads // kv_heads))
        query = View.new(out.width, dtype)
        layer: dict[str, Any] = {"first_head": attend.layer * 2 * kv_heads, "group": attend.group}
        layer |= {"groups": self._groups, "heads": heads, "kv_heads": kv_heads, "dim": dim}
        layer |= {"tile_dim": tile.dim}

        rotated = tiles.rows_in_tile(tile.dim, 256)
        own: dict[str, Any] = dict(zip(("query", "key", "value"), operands, strict=True))
        own |= {"frequencies": rope[0], "rope_scale": float(rope[1]), "out": query}
        self._add(
            attention.rotate_and_cache,
            layer | own | {"tile_heads": rotated},
            lambda rows: ((cdiv(rows * heads, rotated),), {}),
        )

        layer |= {"query": query, "scale": float(attend.scale), "window": spec.window}
        layer |= {"splits": tile.splits, "tile_keys": tile.keys}
        layer |= {"logit_rows_only": int(logit_rows_only)}
        layer |= {"mixed": View.new(heads * tile.splits * dim, torch.float32)}
        layer |= {"sums": View.new(heads * tile.splits * 4, torch.float32)}
        at_once = 1 if INTERPRETED else cdiv(_FAR_PROGRAMS, kv_heads * tile.splits)
        self._add(
            attention.attend_far,
            layer | {"tile_queries": tile.queries},
            lambda rows: (
                (kv_heads, tile.splits, at_once * rows // tiles.BUCKETS[0]),
                {"num_warps": tile.far_warps, "num_stages": 1},
            ),
        )
        merged = tiles.rows_in_tile(tile.dim, 64)
        self._add(
            attention.attend_near,
            layer | {"out": out, "entropies": entropies, "tile_heads": merged},
            lambda rows: ((cdiv(rows * heads, merged),), {"num_warps": tile.near_warps}),
        )

    def _over_rows(self, kernel: Any, out: View, **arguments: Any) -> None:
        columns = min(1024, next_power_of_2(out.width))
        tile = min(tiles.rows_in_tile(columns, 1024), int(MAX_ROWS))
        arguments |= {"out": out, "width": out.width, "tile_rows": tile, "tile_columns": columns}
        self._add(kernel, arguments, lambda n: ((cdiv(n, tile), cdiv(out.width, columns)), {}))

    def _add(self, kernel: Any, arguments: dict[str, Any], sizes: Any) -> None:
        self.launches.append(Launch(kernel, {"table": self._table, **arguments}, sizes))
