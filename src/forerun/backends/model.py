"""The Model interface, which is all that the engine and the drafters know of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.common.errors import ForerunError
from forerun.formats.tensors import Tensor
from forerun.models.graph import ATTENTION as ATTENTION
from forerun.models.graph import FINAL as FINAL

Floats = NDArray[np.float32]


class KVSequence(ABC):
    """One text's cache: the kept tokens, then a tree of pending rows.

    Pending rows are numbered in the order they were appended, over any number of passes. Each has
    an earlier one as its parent, or -1 if it follows the kept tokens.
    """

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.pending: list[int] = []
        self.parents: list[int] = []

    def commit(self, path: list[int]) -> None:
        """Keeps these pending rows, each a child of the one before, and drops the others."""
        if [self.parents[row] for row in path] != [-1, *path][:-1]:
            raise ValueError(f"rows {path} are not a path from the kept tokens")
        self._commit(path)
        self.tokens += [self.pending[row] for row in path]
        self.pending, self.parents = [], []

    @abstractmethod
    def _commit(self, path: list[int]) -> None: ...

    @abstractmethod
    def fork(self, length: int) -> "KVSequence":
        """An independent sequence with the first `length` kept tokens."""

    @abstractmethod
    def release(self) -> None:
        """Frees the cache. The sequence must not be used again."""


@dataclass(frozen=True)
class ForwardInput:
    """What a pass appends to one sequence."""

    sequence: KVSequence
    tokens: list[int]
    parents: list[int]  # among the sequence's pending rows, these included
    num_logits: int  # how many of the last rows need logits
    vectors: Floats | None = None  # a row each, for a model that takes more than tokens

    @classmethod
    def chain(cls, sequence: KVSequence, tokens: list[int], num_logits: int) -> "ForwardInput":
        first = len(sequence.pending)
        return cls(sequence, tokens, list(range(first - 1, first + len(tokens) - 1)), num_logits)


@dataclass(frozen=True)
class Output:
    logits: Floats  # [wanted rows, vocabulary]
    states: Mapping[int, Floats] = field(default_factory=dict)  # by tap: [rows, width]
    failure: Exception | None = None  # of this sequence alone
    members: list[Floats] = field(default_factory=list)  # a jury's: each member's logits


def probe_tokens(vocab_size: int) -> list[int]:
    """A short text from all over the vocabulary, for trying a model out."""
    return [vocab_size * seventh // 7 for seventh in range(1, 7)]


def split_outputs(
    batch: list[ForwardInput], logits: Floats, states: Mapping[int, Floats]
) -> list[Output]:
    """From tables that hold all sequences' rows end to end."""
    outputs, row, num_logits = [], 0, 0
    for rows in batch:
        own = {layer_id: table[row : row + len(rows.tokens)] for layer_id, table in states.items()}
        outputs.append(Output(logits[num_logits : num_logits + rows.num_logits], own))
        row, num_logits = row + len(rows.tokens), num_logits + rows.num_logits
    return outputs


class Model(ABC):
    vocab_size: int
    context_length: int
    bytes_per_token: int  # of cache
    backend: str  # for people: what runs the model
    weights: str
    hidden_size = layers = 0  # of the hidden states, if it shows them
    members = 1  # if there are several, their logits come side by side
    verifies_drafts = True
    takes_trees = True  # or only chains
    shares_prefixes = True
    page_tokens = 1  # the cache grows by this many at a time
    prefill_rows = 128  # enough to hide the reading of the weights, few enough to interrupt
    busy_rows = 16  # enough to keep the processor busy

    @abstractmethod
    def new_sequence(self) -> KVSequence: ...

    def forward(
        self, batch: list[ForwardInput], hidden_state_layers: tuple[int, ...] = ()
    ) -> list[Output]:
        """Appends the rows, at most one entry per sequence, in one pass.

        A tap asks for hidden states: i for those that enter layer i, FINAL or ATTENTION.
        """
        outputs = self._forward(batch, hidden_state_layers)
        for rows in batch:
            rows.sequence.pending += rows.tokens
            rows.sequence.parents += rows.parents
        return outputs

    def prefill(self, sequence: KVSequence, tokens: list[int]) -> None:
        """Appends and keeps tokens whose logits nobody needs."""
        for at in range(0, len(tokens), self.prefill_rows):
            chunk = tokens[at : at + self.prefill_rows]
            self.forward([ForwardInput.chain(sequence, chunk, num_logits=0)])
            sequence.commit(list(range(len(chunk))))

    def apply(self, tokens: list[int], vectors: Floats) -> Output:
        """For a model that keeps no cache: each row by itself."""
        sequence = self.new_sequence()
        try:
            return self.forward(
                [ForwardInput(sequence, tokens, [-1] * len(tokens), len(tokens), vectors)]
            )[0]
        finally:
            sequence.release()

    def check_hidden_state_layers(self, hidden_state_layers: tuple[int, ...], reader: str) -> None:
        for layer_id in hidden_state_layers:
            if not (self.layers and layer_id in (FINAL, *range(self.layers))):
                raise ForerunError(
                    f"{reader} reads hidden state {layer_id!r:.20}, "
                    f"but the target shows {self.layers} layers"
                )

    def version(self) -> Hashable:
        """Changes when the model does. Only one that the caller still holds can."""
        return None

    def member(self, index: int) -> "Model":
        """That member alone, on the same weights."""
        return self

    def take_after(self, other: "Model") -> None:
        self.vocab_size, self.context_length = other.vocab_size, other.context_length
        self.hidden_size, self.layers, self.weights = other.hidden_size, other.layers, other.weights
        self.backend, self.bytes_per_token = other.backend, other.bytes_per_token
        self.takes_trees, self.prefill_rows = other.takes_trees, other.prefill_rows
        self.busy_rows, self.page_tokens = other.busy_rows, other.page_tokens
        self.verifies_drafts, self.shares_prefixes = other.verifies_drafts, other.shares_prefixes

    def tables(self) -> tuple[Tensor, Tensor]:
        """The embedding and output matrices, of a model that shows its hidden states."""
        raise NotImplementedError

    @abstractmethod
    def _forward(
        self, batch: list[ForwardInput], hidden_state_layers: tuple[int, ...]
    ) -> list[Output]: ...
