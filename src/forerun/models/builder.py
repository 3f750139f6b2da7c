"""Adds norms and matmuls to a graph in a model's own way, with a LoRA adapter's updates."""

from collections.abc import Mapping, Sequence

from forerun.formats.adapting import Adapted
from forerun.formats.lora import Update
from forerun.formats.tensors import Tensor
from forerun.models import operations as op
from forerun.models.config import ModelConfig
from forerun.models.graph import Graph, Value


def update_tensors(adapted: Adapted) -> dict[str, Tensor]:
    """Returns the tensors of an adapter's updates, under the names that the graph has for them."""
    tensors: dict[str, Tensor] = {}
    for name, update in adapted.updates.items():
        gain, offset = adapted.gains.get(name, (None, None))
        parts = {"down.weight": update.down, "up.weight": update.up, "up.bias": update.bias}
        parts |= {"gain.weight": gain, "gain.bias": offset}
        tensors |= {f"{name}.lora_{part}": tensor for part, tensor in parts.items() if tensor}
    return tensors


class Builder:
    def __init__(
        self, config: ModelConfig, graph: Graph, updates: Mapping[str, Update] | None = None
    ) -> None:
        self.config, self.graph, self._updates = config, graph, updates or {}

    def select(self, x: Value) -> Value:
        """Drops the rows that need no logits."""
        return x if x.logit_rows_only else self.graph.apply(op.SelectLogitRows(), x)

    def scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.graph.apply(op.Scale(factor), x)

    def table(self, name: str, entries: int) -> op.Matrix:
        return op.Matrix(((name, entries),), self.config.hidden_size, sensitive=True)

    def norm(self, x: Value, name: str | None, prefix: str = "", size: int | None = None) -> Value:
        """Adds the norm of this name, or nothing if there is no name."""
        if name is None:
            return x
        config, full = self.config, self.config.layer_norm
        settings = config.norm_epsilon, full, full, config.norm_offset
        return self.graph.apply(op.Norm(prefix + name, size or x.width, *settings), x)

    def linear(
        self, x: Value, names: Sequence[str], widths: Sequence[int], bias: bool, exact: bool = False
    ) -> Value:
        stored_widths = widths if len(names) > 1 else [sum(widths)]
        parts = tuple(zip(names, stored_widths, strict=True))
        matrix = op.Matrix(parts, x.width, self.config.transposed, exact=exact)
        y = self.graph.apply(op.Linear(matrix, bias), x)
        if not any(name in self._updates for name in names):
            return y
        pieces = zip(y.split(*stored_widths), names, strict=True)
        return self.graph.apply(op.Concatenate(), *(self._updated(x, *piece) for piece in pieces))

    def _updated(self, x: Value, y: Value, name: str) -> Value:
        """Adds the adapter's update to y, which is the named matmul's result for x."""
        if not (update := self._updates.get(name)):
            return y
        parts = ("down", update.down.shape[0], False), ("up", y.width, bool(update.bias))
        for part, outputs, bias in parts:
            matrix = op.Matrix(((f"{name}.lora_{part}", outputs),), x.width, exact=True)
            x = self.graph.apply(op.Linear(matrix, bias), x)
        y = self.graph.apply(op.Add(update.scale), y, x)
        if update.magnitude:
            return self.graph.apply(op.Affine(f"{name}.lora_gain", y.width), y)
        return y
