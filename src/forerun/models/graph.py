"""A network as a list of operations that name their tensors. It holds no weights, so a model can be
sized before it is downloaded."""

from dataclasses import dataclass, field, replace

from forerun.models.rope import Rope

FINAL = -1  # the hidden state after the last layer and its norm, which the output layer reads
ATTENTION = -2  # the entropy of the last layer's attention, in bits, per head


@dataclass(frozen=True)
class Value:
    """Some columns of one step's result, which has a row for each row of the pass, or only for the
    rows whose logits are wanted."""

    step: int
    width: int
    logit_rows_only: bool = False
    offset: int = 0

    def split(self, *widths: int) -> list["Value"]:
        starts = [self.offset + sum(widths[:i]) for i in range(len(widths))]
        return [replace(self, offset=at, width=n) for at, n in zip(starts, widths, strict=True)]


@dataclass(frozen=True)
class Matrix:
    """Stored tensors, stacked along their outputs."""

    parts: tuple[tuple[str, int], ...]  # each tensor's name, less ".weight", and its outputs
    inputs: int
    transposed: bool = False
    sensitive: bool = False  # embeddings and output layers, which never go below int8
    exact: bool = False  # an adapter's, which is small and stays f32

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)


@dataclass(frozen=True)
class Input:
    """The vectors that come with a pass's rows."""

    width: int


@dataclass(frozen=True)
class Embed:
    table: Matrix
    by_position: bool = False


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: bool


@dataclass(frozen=True)
class Norm:
    name: str | None  # None has no weight
    group: int  # each run of this many columns is normalised by itself
    epsilon: float
    center: bool
    bias: bool


@dataclass(frozen=True)
class Attend:
    layer: int
    window: int
    scale: float
    entropies: bool = False  # adds a column per head


@dataclass(frozen=True)
class Activate:
    """The first operand, activated, times the second if there is one."""

    kind: str


@dataclass(frozen=True)
class Add:
    scale: float = 1.0  # of the second operand


@dataclass(frozen=True)
class Concatenate:
    pass


@dataclass(frozen=True)
class SelectLogitRows:
    pass


Operation = (
    Input | Embed | Linear | Norm | Rope | Attend | Activate | Add | Concatenate | SelectLogitRows
)


@dataclass(frozen=True)
class Step:
    operation: Operation
    operands: tuple[Value, ...]
    result: Value


@dataclass
class Graph:
    """Its outputs are the wanted rows' logits, and any hidden states that it shows."""

    kv_heads: int = 1
    head_dim: int = 1
    steps: list[Step] = field(default_factory=list)
    cache_layers: int = 0
    logits: Value | None = None
    states: dict[int, Value] = field(default_factory=dict)

    def apply(self, operation: Operation, *operands: Value) -> Value:
        match operation:
            case Input(width):
                pass
            case Embed(table):
                width = table.inputs
            case Linear(matrix):
                width = matrix.outputs
            case Attend(entropies=True):
                width = operands[0].width + operands[0].width // self.head_dim
            case Concatenate():
                width = sum(operand.width for operand in operands)
            case _:
                width = operands[0].width
        narrow = isinstance(operation, SelectLogitRows) or any(
            x.logit_rows_only for x in operands[:1]
        )
        self.cache_layers += isinstance(operation, Attend)
        self.steps.append(Step(operation, operands, Value(len(self.steps), width, narrow)))
        return self.steps[-1].result

    @property
    def outputs(self) -> list[Value]:
        return [*([self.logits] if self.logits else []), *self.states.values()]

    @property
    def matrices(self) -> list[Matrix]:
        """Each one once: a tied embedding is the output layer's matrix."""
        operations = [step.operation for step in self.steps]
        tables = [op.table for op in operations if isinstance(op, Embed)]
        products = [op.matrix for op in operations if isinstance(op, Linear)]
        return list(dict.fromkeys(tables + products))

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for step in self.steps:
            match step.operation:
                case Embed(matrix) | Linear(matrix):
                    shapes |= {f"{name}.weight": (n, matrix.inputs) for name, n in matrix.parts}
                    if isinstance(step.operation, Linear) and step.operation.bias:
                        shapes |= {f"{name}.bias": (n,) for name, n in matrix.parts}
                case Norm(str(name), group, bias=bias):
                    shapes |= {
                        f"{name}.{part}": (group,) for part in ("weight", "bias")[: 1 + bias]
                    }
        return shapes
