"""The operations that models are built from. They name their tensors, and hold no weights.

To add a row-wise operation, write its class here and its kernel in csrc/kernels/rowwise.h. For a
GPU it also needs a case in backends/triton/lowering.py and in backends/torch/evaluation.py, or else
a line in backends/triton/support.py that keeps its models away.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from forerun._native import STATE_STRIP

Kernel = tuple[str, list[float]]
Vectors = list[NDArray[np.float32]]
Rename = Callable[[str], str]  # gets the name of a module: a tensor's, less ".weight" or ".bias"


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, made of stored tensors that are stacked along their outputs."""

    parts: tuple[tuple[str, int], ...]  # each tensor's name, less ".weight", and its outputs
    inputs: int
    transposed: bool = False
    sensitive: bool = False  # embeddings and output layers, which never go below int8
    exact: bool = False  # an adapter's or a router's, which is small and stays f32
    experts: int = 0  # if it is a stack of one such matrix for each expert

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        step, stack = -1 if self.transposed else 1, (self.experts,) if self.experts else ()
        return {f"{name}.weight": (*stack, *(n, self.inputs)[::step]) for name, n in self.parts}

    def biases(self) -> dict[str, int]:
        return {f"{name}.bias": max(1, self.experts) * n for name, n in self.parts}

    def renamed(self, rename: Rename) -> "Matrix":
        return replace(self, parts=tuple((rename(name), outputs) for name, outputs in self.parts))


@dataclass(frozen=True)
class CacheSpec:
    """What an attention layer caches. Layers with equal specs share a page table."""

    kv_heads: int
    head_dim: int
    window: int  # the positions that a row sees, its own included; 0 is full attention


class Operation:
    """One step of a model. By default it has no weights, and the width of its first operand."""

    def kernel(self) -> Kernel:
        """Returns the name of the native operation, and the numbers that it takes."""
        return type(self).__name__.lower(), []

    def width(self, operands: list[int]) -> int:
        """Returns the width of the result, given those of the operands."""
        return operands[0]

    def matrices(self) -> tuple[Matrix, ...]:
        return ()

    def stored_vectors(self) -> dict[str, int]:
        """Returns the name and length of each vector that it needs from the checkpoint."""
        return {}

    def vectors(self, stored: Vectors) -> Vectors:
        """Turns those stored vectors into the ones that the kernel takes."""
        return stored

    def state_floats(self) -> tuple[int, int]:
        """Returns the size of its recurrent state, and of the record that replays a row."""
        return 0, 0

    def renamed(self, rename: Rename) -> "Operation":
        """Returns the same operation on other tensors."""
        return self


@dataclass(frozen=True)
class MatrixOperation(Operation):
    matrix: Matrix

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, matrix=self.matrix.renamed(rename))


@dataclass(frozen=True)
class Input(Operation):
    """Reads the vectors that come with a pass's rows."""

    size: int

    def width(self, operands: list[int]) -> int:
        return self.size


@dataclass(frozen=True)
class Lookup(Operation):
    """Reads each token's row of a large table, which stays in its file."""

    name: str
    entries: int
    size: int

    def kernel(self) -> Kernel:
        return "input", []

    def width(self, operands: list[int]) -> int:
        return self.size

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, name=rename(self.name))


@dataclass(frozen=True)
class Embed(MatrixOperation):
    by_position: bool = False

    def kernel(self) -> Kernel:
        return "embed", [self.by_position]

    def width(self, operands: list[int]) -> int:
        return self.matrix.inputs


@dataclass(frozen=True)
class Linear(MatrixOperation):
    bias: bool = False

    def width(self, operands: list[int]) -> int:
        return self.matrix.outputs

    def stored_vectors(self) -> dict[str, int]:
        return self.matrix.biases() if self.bias else {}

    def vectors(self, stored: Vectors) -> Vectors:
        return [np.concatenate(stored)] if stored else []


@dataclass(frozen=True)
class ClusteredLinear(MatrixOperation):
    """Computes some clusters of consecutive outputs, and gives the others -inf. The second operand
    has a value for each cluster, which is -inf for those others."""

    cluster_size: int

    def kernel(self) -> Kernel:
        return "clustered_linear", [self.cluster_size]

    def width(self, operands: list[int]) -> int:
        return self.matrix.outputs


@dataclass(frozen=True)
class Norm(Operation):
    """Normalises each run of `size` columns: with LayerNorm if it centres, and else RMSNorm."""

    name: str | None  # None has no weight
    size: int
    epsilon: float
    center: bool = False
    bias: bool = False
    offset: float = 0.0  # added to the stored weight

    def kernel(self) -> Kernel:
        return "layer_norm" if self.center else "rms_norm", [self.epsilon]

    def stored_vectors(self) -> dict[str, int]:
        parts = ("weight", "bias")[: 1 + self.bias] if self.name else ()
        return {f"{self.name}.{part}": self.size for part in parts}

    def vectors(self, stored: Vectors) -> Vectors:
        weight, *bias = stored or [np.ones(self.size, np.float32)]
        return [weight + np.float32(self.offset) if self.offset else weight, *bias]

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, name=self.name and rename(self.name))


@dataclass(frozen=True)
class Affine(Operation):
    """Multiplies each column by its weight, and adds its bias."""

    name: str
    size: int

    def stored_vectors(self) -> dict[str, int]:
        return {f"{self.name}.{part}": self.size for part in ("weight", "bias")}

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, name=rename(self.name))


@dataclass(frozen=True)
class StoredScale(Operation):
    """Multiplies all `size` columns by one stored number."""

    name: str
    size: int

    def kernel(self) -> Kernel:
        return "affine", []

    def stored_vectors(self) -> dict[str, int]:
        return {f"{self.name}.weight": 1}

    def vectors(self, stored: Vectors) -> Vectors:
        return [stored[0].repeat(self.size), np.zeros(self.size, np.float32)]

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, name=rename(self.name))


@dataclass(frozen=True)
class Rope(Operation):
    """Rotary position embedding: turns pair i of each head by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    scale: float = 1.0
    unturned: int = 0  # the dimensions at the end of each head that stay as they are
    # The scale grows by the share growth * ln(1 + floor(position / period)).
    growth: float = 0.0
    period: int = 1

    def kernel(self) -> Kernel:
        return "rope", [self.scale, self.unturned, self.growth, self.period]

    def vectors(self, stored: Vectors) -> Vectors:
        return [np.array(self.frequencies, np.float32)]


@dataclass(frozen=True)
class Attend(Operation):
    """Caches any second and third operands as keys and values, and attends with the first."""

    spec: CacheSpec
    group: int  # the index of the spec among the graph's
    layer: int  # among the layers that have this spec
    scale: float
    entropies: bool = False  # adds a column per head
    # The module that has a sink for each head, and the number of heads. A sink is one more score in
    # the softmax, with no value.
    sinks: tuple[str, int] | None = None
    causal: bool = True  # or a sequence's new rows see each other. Only the native back end can.

    def kernel(self) -> Kernel:
        return "attend", [self.group, self.layer, self.scale, not self.causal]

    def width(self, operands: list[int]) -> int:
        return operands[0] + self.entropies * operands[0] // self.spec.head_dim

    def stored_vectors(self) -> dict[str, int]:
        return {f"{self.sinks[0]}.sinks": self.sinks[1]} if self.sinks else {}

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, sinks=self.sinks and (rename(self.sinks[0]), self.sinks[1]))


@dataclass(frozen=True)
class Convolve(Operation):
    """A causal convolution of each channel by itself, over a row's ancestors."""

    name: str
    channels: int
    taps: int

    def stored_vectors(self) -> dict[str, int]:
        return {f"{self.name}.weight": self.channels * self.taps}

    def vectors(self, stored: Vectors) -> Vectors:
        return [stored[0].reshape(self.channels, self.taps).T.ravel()]

    def state_floats(self) -> tuple[int, int]:
        return (self.taps - 1) * self.channels, self.channels

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, name=rename(self.name))


@dataclass(frozen=True)
class Decay(Operation):
    """Gives each head's exp(rate * softplus(x + bias)), the share of its state that it keeps."""

    rate: str
    bias: str
    heads: int

    def stored_vectors(self) -> dict[str, int]:
        return {f"{name}.weight": self.heads for name in (self.rate, self.bias)}

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, rate=rename(self.rate), bias=rename(self.bias))


@dataclass(frozen=True)
class Scan(Operation):
    """The gated delta rule, on queries, keys, values, and each value head's decay and strength."""

    heads: int  # of values
    key_dim: int
    value_dim: int
    tiled: bool  # see DeltaNetConfig

    def kernel(self) -> Kernel:
        return "scan", [self.key_dim, self.tiled]

    def width(self, operands: list[int]) -> int:
        return operands[2]

    def state_floats(self) -> tuple[int, int]:
        padded = self.value_dim + -self.value_dim % STATE_STRIP
        return self.heads * self.key_dim * padded, self.heads * (self.key_dim + self.value_dim + 2)


@dataclass(frozen=True)
class Activate(Operation):
    """Applies an activation to the first operand, and multiplies by the second if there is one."""

    kind: str
    numbers: tuple[float, ...] = ()

    def kernel(self) -> Kernel:
        return self.kind, list(self.numbers)


@dataclass(frozen=True)
class Route(Operation):
    """Turns a router's logits into a weight for each chosen expert, and -inf for the others."""

    count: int
    chosen: int
    renormalise: bool = True  # the chosen experts' weights add up to 1, before they are scaled
    sigmoid: bool = False
    factor: float = 1.0
    scales: str | None = None  # by expert
    bias: str | None = None  # added to the sigmoids, only for choosing

    def kernel(self) -> Kernel:
        return "sigmoid_route" if self.sigmoid else "softmax_route", [self.chosen, self.renormalise]

    def stored_vectors(self) -> dict[str, int]:
        return {f"{name}.weight": self.count for name in (self.scales, self.bias) if name}

    def vectors(self, stored: Vectors) -> Vectors:
        scales = stored[0] if self.scales else np.ones(self.count, np.float32)
        bias = stored[-1] if self.bias else np.zeros(self.count, np.float32)
        return [scales * np.float32(self.factor), bias]

    def renamed(self, rename: Rename) -> Operation:
        scales, bias = (name and rename(name) for name in (self.scales, self.bias))
        return replace(self, scales=scales, bias=bias)


@dataclass(frozen=True)
class Experts(Operation):
    """Runs the first operand through gated MLPs, and adds them up with the weights of a Route."""

    stacks: tuple[Matrix, ...]  # the gates, the ups and the downs
    activation: Activate
    bias: bool
    chosen: int  # by each row

    def kernel(self) -> Kernel:
        name, numbers = self.activation.kernel()
        return f"experts_{name}", numbers

    def matrices(self) -> tuple[Matrix, ...]:
        return self.stacks

    def stored_vectors(self) -> dict[str, int]:
        return {name: n for each in self.stacks if self.bias for name, n in each.biases().items()}

    def renamed(self, rename: Rename) -> Operation:
        return replace(self, stacks=tuple(each.renamed(rename) for each in self.stacks))


@dataclass(frozen=True)
class Add(Operation):
    scale: float = 1.0  # of the second operand

    def kernel(self) -> Kernel:
        return "add", [self.scale]


@dataclass(frozen=True)
class Scale(Operation):
    factor: float

    def kernel(self) -> Kernel:
        return "scale", [self.factor]


@dataclass(frozen=True)
class Repeat(Operation):
    """Widens a single column."""

    size: int

    def width(self, operands: list[int]) -> int:
        return self.size


@dataclass(frozen=True)
class Concatenate(Operation):
    def kernel(self) -> Kernel:
        return "copy", []

    def width(self, operands: list[int]) -> int:
        return sum(operands)


@dataclass(frozen=True)
class SelectLogitRows(Concatenate):
    """Drops the rows that need no logits, so that later steps do not compute them."""
