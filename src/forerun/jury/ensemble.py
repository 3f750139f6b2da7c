"""Puts several models behind one Model interface, so that the loop still makes one pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from forerun.backends.model import Floats, ForwardInput, KVSequence, Layers, Model, Output
from forerun.formats.tensors import Tensor

# The models of an ensemble. Each gives the logits of one or more members, side by side, and comes
# with a function for each of those that returns the member alone, on the same weights.
Parts = list[tuple[Model, list[Callable[[], Model]]]]


@dataclass(frozen=True)
class EnsembleOutput(Output):
    members: list[Floats] = field(default_factory=list)  # each member's logits


class _Sequences(KVSequence):
    def __init__(self, parts: list[KVSequence]) -> None:
        super().__init__(list(parts[0].tokens))
        self.parts = parts

    def _commit(self, path: list[int]) -> None:
        for part in self.parts:
            part.fork_points = self.fork_points
            part.commit(path)

    def longest_fork(self, length: int) -> int:
        shorter = min(part.longest_fork(length) for part in self.parts)
        return length if shorter == length else self.longest_fork(shorter)

    def fork(self, length: int) -> "_Sequences":
        return _Sequences([part.fork(length) for part in self.parts])

    def pages(self) -> dict[Hashable, int]:
        return {page: size for part in self.parts for page, size in part.pages().items()}

    def release(self) -> None:
        for part in self.parts:
            part.release()


class EnsembleModel(Model):
    """Runs several models on the same tokens and returns each one's logits.

    Hidden states, and the logits that drafters see, come from the first.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts = models = [model for model, _ in parts]
        self._counts = [len(own) for _, own in parts]
        self.members = [alone for _, own in parts for alone in own]
        self.copy_properties(models[0])
        self.vocab_size = min(m.vocab_size for m in models)  # they may be padded differently
        self.context_length = min(m.context_length for m in models)
        self.bytes_per_token = sum(m.bytes_per_token for m in models)
        self.takes_trees = all(m.takes_trees for m in models)
        self.verifies_drafts = all(m.verifies_drafts for m in models)
        self.shares_prefixes = all(m.shares_prefixes for m in models)
        if not self.shares_prefixes:  # such a member must prefill a prompt in one piece
            self.prefill_rows = max(m.prefill_rows for m in models)
        self.backend = " and ".join(dict.fromkeys(m.backend for m in models))

    def new_sequence(self) -> KVSequence:
        return _Sequences([part.new_sequence() for part in self.parts])

    def cache_bytes(self, tokens: int) -> int:
        return sum(part.cache_bytes(tokens) for part in self.parts)

    def version(self) -> Hashable:
        return tuple(part.version() for part in self.parts)

    def tables(self) -> tuple[Tensor, Tensor]:
        return self.parts[0].tables()

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        by_part = []
        for index, part in enumerate(self.parts):
            own = [replace(rows, sequence=_part(rows, index)) for rows in batch]
            by_part.append(part.forward(own, () if index else hidden_state_layers))
        results: list[Output] = []
        for outputs in zip(*by_part, strict=True):
            members = [
                logits[:, : self.vocab_size]
                for count, output in zip(self._counts, outputs, strict=True)
                for logits in np.split(output.logits, count, axis=1)
            ]
            results.append(EnsembleOutput(members[0], outputs[0].states, members=members))
        return results


def _part(rows: ForwardInput, index: int) -> KVSequence:
    assert isinstance(rows.sequence, _Sequences)
    return rows.sequence.parts[index]
