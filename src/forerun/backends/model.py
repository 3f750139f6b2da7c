"""The Model interface, which is all that the engine knows of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forerun._native import PAGE_SLOTS as PAGE_SLOTS
from forerun.backends.logits import Floats as Floats
from forerun.backends.logits import Logits
from forerun.common.errors import ForerunError
from forerun.formats.tensors import Tensor
from forerun.models.graph import ATTENTION as ATTENTION
from forerun.models.graph import FINAL as FINAL
from forerun.models.graph import FINAL_WITH_LOGITS as FINAL_WITH_LOGITS

Layers = tuple[int, ...]  # hidden states: i for those that enter layer i, or FINAL and its like


# A sequence frees no page that a fork within this many tokens of its end would need, since a chat
# template may write the end of a reply differently in the next turn.
FORK_SLACK = 32


class KVSequence(ABC):
    """One text's KV cache: the committed tokens, followed by a tree of pending rows.

    Pending rows are numbered in the order they were appended, over any number of passes. Each has
    an earlier one as its parent, or -1 if it follows the committed tokens.

    A chain of rows without logits at their start is a prompt's. Recurrent layers take such rows in
    at once, so a sequence that does not commit them all can only be forked or released.
    """

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.pending: list[int] = []
        self.parents: list[int] = []
        # Spans of prefix lengths, shortest to longest, that stay forkable behind a sliding window.
        self.fork_points: list[tuple[int, int]] = []
        # Prefix lengths at which recurrent layers must keep a snapshot of their state.
        self.snapshot_points: set[int] = set()

    def commit(self, path: list[int]) -> None:
        """Commits these pending rows, each a child of the one before, and drops the others."""
        if [self.parents[row] for row in path] != [-1, *path][:-1]:
            raise ValueError(f"rows {path} are not a path from the committed tokens")
        self._commit(path)
        self.tokens += [self.pending[row] for row in path]
        self.pending, self.parents = [], []

    def longest_fork(self, length: int) -> int:
        """Returns the length of the longest prefix, up to this one, that `fork` can restore."""
        return length

    def narrow(self) -> None:
        """Frees what it holds only in case a later text branches off at an unknown place."""
        spans = self.fork_points
        self.fork_points = [(max(first, last - FORK_SLACK), last) for first, last in spans]
        if not self.pending:
            self.commit([])

    @abstractmethod
    def fork(self, length: int) -> "KVSequence":
        """Returns an independent sequence with the first `length` committed tokens."""

    @abstractmethod
    def pages(self) -> dict[Hashable, int]:
        """Returns the bytes of each page that it holds. A shared page has one key everywhere."""

    @abstractmethod
    def release(self) -> None:
        """Frees the cache. The sequence must not be used again."""

    @abstractmethod
    def _commit(self, path: list[int]) -> None: ...


@dataclass(frozen=True)
class ForwardInput:
    """The rows that a pass appends to one sequence."""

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
    """What a pass gives for one sequence."""

    logits: Logits  # [num_logits, vocabulary]
    states: Mapping[int, Floats] = field(default_factory=dict)  # by layer: [rows, hidden size]
    pending: "Pending | None" = None  # set in place of the rest, while a function works on it

    def result(self) -> "Output":
        """Returns the finished output, or raises the failure of this sequence alone."""
        if self.pending is None:
            return self
        wait(self.pending.calls)
        return self.pending.output()


@dataclass(frozen=True)
class Pending:
    calls: list[Future[Any]]
    output: Callable[[], Output]  # once they are done


@dataclass(frozen=True)
class Sparsity:
    """How the weights that a pass reads depend on its rows, in a mixture of experts."""

    chosen: float  # the share of all experts that one row reads
    weight: float  # the share of one row's bytes that those are


NO_LOGITS = np.zeros((0, 0), np.float32)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


def probe_tokens(vocab_size: int) -> list[int]:
    """Returns a few tokens from all over the vocabulary, for trying a model out."""
    return [vocab_size * seventh // 7 for seventh in range(1, 7)]


def split_outputs(
    batch: list[ForwardInput], logits: Logits, states: Mapping[int, Floats]
) -> list[Output]:
    """Cuts tables that hold all sequences' rows end to end into an output per sequence."""
    outputs, row, logit_row = [], 0, 0
    for rows in batch:
        own = {layer: table[row : row + len(rows.tokens)] for layer, table in states.items()}
        outputs.append(Output(logits[logit_row : logit_row + rows.num_logits], own))
        row, logit_row = row + len(rows.tokens), logit_row + rows.num_logits
    return outputs


class Model(ABC):
    """Runs forward passes over sequences. Each back end implements this."""

    vocab_size: int
    context_length: int
    bytes_per_token: int  # of KV cache, in all layers
    backend: str  # for people: what runs the model
    weights: str
    hidden_size = layers = 0  # of the hidden states, if it shows them
    logit_scale, logit_cap = 1.0, 0.0  # what follows its output matrix. A cap of 0 is none.
    longest_context = 0  # that it could be loaded with, if the back end knows
    sparsity: Sparsity | None = None
    experts_read = 0.0  # by the last pass, as a share of all
    verifies_drafts = True
    takes_trees = True  # or only chains
    shares_prefixes = True
    prefill_rows = 128  # enough to hide the reading of the weights, few enough to interrupt
    busy_rows = 16  # enough to keep the processor busy

    @abstractmethod
    def new_sequence(self) -> KVSequence: ...

    def forward(self, batch: list[ForwardInput], hidden_state_layers: Layers = ()) -> list[Output]:
        """Appends the rows, at most one entry per sequence, in one pass."""
        outputs = self._forward(batch, hidden_state_layers)
        for rows in batch:
            rows.sequence.pending += rows.tokens
            rows.sequence.parents += rows.parents
        return outputs

    def prefill(self, sequence: KVSequence, tokens: list[int]) -> None:
        """Appends and commits tokens whose logits nobody needs."""
        for at in range(0, len(tokens), self.prefill_rows):
            chunk = tokens[at : at + self.prefill_rows]
            self.forward([ForwardInput.chain(sequence, chunk, num_logits=0)])
            sequence.commit(list(range(len(chunk))))

    def apply(self, tokens: list[int], vectors: Floats) -> Output:
        """Runs each row by itself, through a model that has no cache."""
        rows = ForwardInput(self.new_sequence(), tokens, [-1] * len(tokens), len(tokens), vectors)
        try:
            return self.forward([rows])[0]
        finally:
            rows.sequence.release()

    def cache_bytes(self, tokens: int) -> int:
        """Returns about how many bytes of KV cache a sequence of this many tokens needs."""
        return tokens * self.bytes_per_token

    def limit_spare_pages(self, room: float) -> float:
        """Keeps freed pages for reuse only within these bytes, and returns the bytes left."""
        return room

    def check_hidden_state_layers(self, layers: Layers, reader: str) -> None:
        for layer in layers:
            if not (self.layers and layer in (FINAL, *range(self.layers))):
                raise ForerunError(
                    f"{reader} reads hidden state {layer!r:.20}, "
                    f"but the target shows {self.layers} layers"
                )

    def prepare(self, hidden_state_layers: Layers) -> None:  # noqa: B027
        """Does ahead of time whatever the first pass that shows these states would have to."""

    def version(self) -> Hashable:
        """Returns a value that changes when the caller changes a model that it still holds."""
        return None

    def copy_properties(self, other: "Model") -> None:
        self.vocab_size, self.context_length = other.vocab_size, other.context_length
        self.hidden_size, self.layers, self.weights = other.hidden_size, other.layers, other.weights
        self.backend, self.bytes_per_token = other.backend, other.bytes_per_token
        self.takes_trees, self.verifies_drafts = other.takes_trees, other.verifies_drafts
        self.prefill_rows, self.busy_rows = other.prefill_rows, other.busy_rows
        self.shares_prefixes, self.logit_scale = other.shares_prefixes, other.logit_scale
        self.logit_cap = other.logit_cap

    def tables(self) -> tuple[Tensor, Tensor]:
        """Returns the embedding and output matrices of a model that shows its hidden states."""
        raise NotImplementedError

    @abstractmethod
    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]: ...
