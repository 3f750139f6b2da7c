"""A model as a list of operations. It holds no weights, so it can be sized before a download."""

from collections import Counter
from dataclasses import dataclass, field, replace

from forerun.models.operations import CacheSpec, Experts, Lookup, Matrix, Operation, SelectLogitRows

FINAL = -1  # the hidden state after the last layer and its norm, which the output layer reads
ATTENTION = -2  # the entropy of the last layer's attention, in bits, per head
FINAL_WITH_LOGITS = -3  # FINAL for the rows that have logits, and zeros for the others


@dataclass(frozen=True)
class Value:
    """Some columns of one step's result, for all rows of a pass or for those that need logits."""

    step: int
    width: int
    logit_rows_only: bool = False
    offset: int = 0

    def split(self, *widths: int) -> list["Value"]:
        starts = [self.offset + sum(widths[:i]) for i in range(len(widths))]
        return [replace(self, offset=at, width=n) for at, n in zip(starts, widths, strict=True)]


@dataclass(frozen=True)
class Step:
    operation: Operation
    operands: tuple[Value, ...]
    result: Value


@dataclass
class Graph:
    """The steps of one forward pass, which give logits and any hidden states that are asked for."""

    steps: list[Step] = field(default_factory=list)
    cache_layers: Counter[CacheSpec] = field(default_factory=Counter)
    logits: Value | None = None
    states: dict[int, Value] = field(default_factory=dict)

    def apply(self, operation: Operation, *operands: Value) -> Value:
        width = operation.width([operand.width for operand in operands])
        narrow = any(x.logit_rows_only for x in operands) or isinstance(operation, SelectLogitRows)
        self.steps.append(Step(operation, operands, Value(len(self.steps), width, narrow)))
        return self.steps[-1].result

    def add_cache_layer(self, spec: CacheSpec) -> tuple[int, int]:
        """Returns the index of the layer's group, and its index within that group."""
        self.cache_layers[spec] += 1
        return self.last_cache_layer(spec)

    def last_cache_layer(self, spec: CacheSpec) -> tuple[int, int]:
        return list(self.cache_layers).index(spec), self.cache_layers[spec] - 1

    @property
    def state_floats(self) -> tuple[int, int]:
        """The size of all recurrent layers' state, and of one row's record."""
        sizes = [step.operation.state_floats() for step in self.steps]
        return sum(state for state, _ in sizes), sum(record for _, record in sizes)

    @property
    def outputs(self) -> list[Value]:
        return [*([self.logits] if self.logits else []), *self.states.values()]

    @property
    def matrices(self) -> list[Matrix]:
        """Lists each matrix once: a tied embedding is also the output layer's matrix."""
        return list({matrix: None for step in self.steps for matrix in step.operation.matrices()})

    @property
    def experts(self) -> list[Experts]:
        return [step.operation for step in self.steps if isinstance(step.operation, Experts)]

    @property
    def active_parameters(self) -> int:
        """Counts the matrices' weights, but only as many experts as a row chooses."""
        chosen = {matrix: layer.chosen for layer in self.experts for matrix in layer.stacks}
        return sum(each.outputs * each.inputs * chosen.get(each, 1) for each in self.matrices)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for step in self.steps:
            shapes |= {name: (size,) for name, size in step.operation.stored_vectors().items()}
            if isinstance(table := step.operation, Lookup):
                shapes[f"{table.name}.weight"] = table.entries, table.size
        for matrix in self.matrices:
            shapes |= matrix.stored_shapes()
        return shapes


def matrices_of(graphs: list[Graph]) -> list[Matrix]:
    """Lists once each matrix that any of these graphs reads."""
    return list(dict.fromkeys(matrix for graph in graphs for matrix in graph.matrices))
