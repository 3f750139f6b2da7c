"""Turns a graph into kernel launches. Small steps are fused, since each launch costs microseconds.

Fusing never changes a bit: a fused kernel rounds wherever the separate ones would.
"""

from collections import defaultdict

import torch
from triton import cdiv

from forerun.backends.torch.logits import CANDIDATES
from forerun.backends.triton import tiles
from forerun.backends.triton.emitter import Emitter
from forerun.backends.triton.launches import View, allocate
from forerun.backends.triton.weights import Weights
from forerun.models import operations as op
from forerun.models.graph import Graph, Step, Value

_F32 = torch.float32


class Lowering:
    """Holds a graph's launches, and the views of its input and outputs."""

    def __init__(self, graph: Graph, weights: Weights, table: torch.Tensor, hopper: bool) -> None:
        self._graph, self._weights = graph, weights
        self._emit = Emitter(table, len(graph.cache_layers), hopper)
        self._views: dict[int, View] = {}  # by step
        self._entropies: dict[int, View] = {}  # an attention step's further columns
        self._ropes: dict[int, op.Rope] = {}  # left for attention's first kernel to apply
        self._readers = defaultdict[int, list[Step]](list)
        for step in graph.steps:
            for source in {value.step for value in step.operands}:
                self._readers[source].append(step)
        self._shown = {value.step for value in graph.outputs}
        self.input: View | None = None
        self.logits = View.new(graph.logits.width, _F32, 1, CANDIDATES) if graph.logits else None

        for step in graph.steps:
            if step.result.step not in self._views:  # or it was fused with an earlier one
                self._views[step.result.step] = self._lower(step)
        if graph.logits and self.logits and (view := self._view(graph.logits)) != self.logits:
            self._emit.elementwise("copy", self.logits, True, view)
        self.states = {layer: self._as(_F32, value) for layer, value in graph.states.items()}
        self.launches, self.rows_per_tile = self._emit.launches, self._emit.rows_per_tile
        kept = (self.input, self.logits, *self.states.values())
        allocate(self.launches, filter(None, kept), table.device)

    def _lower(self, step: Step) -> View:
        operation, result, emit = step.operation, step.result, self._emit
        x, narrow = [self._view(value) for value in step.operands], result.logit_rows_only
        match operation:
            case op.Input():
                self.input = self.input or View.new(result.width, _F32)
                return self.input
            case op.SelectLogitRows():  # those rows come first, so later steps just stop sooner
                if rope := self._ropes.get(step.operands[0].step):
                    self._ropes[result.step] = rope
                return x[0]
            case op.Rope():
                self._ropes[result.step] = operation
                return x[0]
            case op.Linear():
                return self._linear(operation, step)
            case op.Attend():
                return self._attend(operation, step, x)
            case op.Add(scale) if normed := self._norm_of(result):
                norm, total = normed.operation, View.new(result.width, _F32)
                assert isinstance(norm, op.Norm)
                out = self._views[normed.result.step] = self._new(normed.result)
                emit.norm(
                    norm, self._weights.vectors(norm), out, narrow, x[0], (x[1], scale, total)
                )
                return total
        out = self._new(result)
        match operation:
            case op.Embed(matrix, by_position):
                emit.embed(self._weights.matrices[matrix], out, by_position)
            case op.Norm():
                emit.norm(operation, self._weights.vectors(operation), out, narrow, x[0])
            case op.Affine():
                vectors = self._weights.vectors(operation)
                emit.elementwise("affine", out, narrow, x[0], vectors=vectors)
            case op.Activate(kind):
                emit.elementwise(kind, out, narrow, x[0], x[1] if x[1:] else None)
            case op.Add(scale):
                emit.elementwise("add", out, narrow, x[0], x[1], scale)
            case op.Scale(factor):
                emit.elementwise("scale", out, narrow, x[0], factor=factor)
            case op.Concatenate():
                for index, part in enumerate(x):
                    place = out.columns(sum(each.width for each in x[:index]), part.width)
                    emit.elementwise("copy", place, narrow, part)
            case _:
                raise NotImplementedError(f"{operation} has no Triton kernel")
        return out

    def _linear(self, linear: op.Linear, step: Step) -> View:
        matrix, result = self._weights.matrices[linear.matrix], step.result
        bias = self._weights.vectors(linear)[0] if linear.bias else None
        x, activation = self._as(matrix.dtype, step.operands[0]), None
        if (parts := cdiv(x.width, tiles.part_inputs(result.width, x.width))) > 1:
            out = View.new(result.width, _F32, parts)
        elif gated := self._gating_of(result):
            out = self._views[gated.result.step] = self._new(gated.result)
            activation = gated.operation.kernel()[0]
        else:
            out = self._new(result)
        self._emit.matmul(matrix, bias, out, result.logit_rows_only, x, activation)
        return out

    def _attend(self, attend: op.Attend, step: Step, operands: list[View]) -> View:
        rope, key_rope = (self._ropes.get(value.step) for value in step.operands[:2])
        assert rope == key_rope
        assert not rope or 2 * len(rope.frequencies) == attend.spec.head_dim
        turns = (self._weights.vectors(rope)[0], rope.scale) if rope else (None, 1.0)
        out = View.new(operands[0].width, self._weights.dtype)
        entropies = View.new(out.width // attend.spec.head_dim, _F32)
        self._entropies[step.result.step] = entropies
        self._emit.attend(attend, turns, out, entropies, step.result.logit_rows_only, operands)
        return out

    def _norm_of(self, total: Value) -> Step | None:
        """Returns a step that normalises the whole of this sum."""
        readers = (step for step in self._readers[total.step] if step.operands == (total,))
        return next((step for step in readers if isinstance(step.operation, op.Norm)), None)

    def _gating_of(self, product: Value) -> Step | None:
        """Returns the only reader of a matmul's result, if it gates one half by the other."""
        readers, halves = self._readers[product.step], product.split(*[product.width // 2] * 2)
        if len(readers) != 1 or product.step in self._shown:
            return None
        gates = isinstance(readers[0].operation, op.Activate) and [*readers[0].operands] == halves
        return readers[0] if gates else None

    def _view(self, value: Value) -> View:
        view = self._views[value.step]
        if value.offset >= view.width:
            return self._entropies[value.step]
        return view.columns(value.offset, value.width)

    def _new(self, result: Value) -> View:
        """Returns a result's view. It is f32, unless only matmuls of another type read it."""
        if self.logits and result == self._graph.logits:
            return self.logits
        wanted = self._types_read(result.step)
        return View.new(result.width, wanted.pop() if len(wanted) == 1 else _F32)

    def _types_read(self, source: int) -> set[torch.dtype]:
        types = {_F32} if source in self._shown else set()
        for step in self._readers[source]:
            if isinstance(step.operation, op.SelectLogitRows):
                types |= self._types_read(step.result.step)
            elif isinstance(step.operation, op.Linear):
                types.add(self._weights.matrices[step.operation.matrix].dtype)
            else:
                types.add(_F32)
        return types

    def _as(self, dtype: torch.dtype, value: Value) -> View:
        """Returns a value in one part of this type, which may take a copy."""
        view = self._view(value)
        if (view.buffer.dtype, view.buffer.parts) == (dtype, 1):
            return view
        out = View.new(view.width, dtype)
        self._emit.elementwise("copy", out, value.logit_rows_only, view)
        return out
