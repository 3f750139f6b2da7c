"""Several models behind one Model interface: each gets every pass, and they roll back together."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from forerun.backends.model import ForwardInput, KVSequence, Model, Output
from forerun.formats.tensors import Tensor


class _Sequences(KVSequence):
    def __init__(self, parts: list[KVSequence]) -> None:
        super().__init__(list(parts[0].tokens))
        self.parts = parts

    def _commit(self, path: list[int]) -> None:
        for part in self.parts:
            part.commit(path)

    def fork(self, length: int) -> "_Sequences":
        return _Sequences([part.fork(length) for part in self.parts])

    def release(self) -> None:
        for part in self.parts:
            part.release()


class EnsembleModel(Model):
    """To drafters it looks like its first member."""

    def __init__(self, parts: list[Model]) -> None:
        self.parts = parts
        self.take_after(parts[0])
        self.members = sum(part.members for part in parts)
        self.vocab_size = min(part.vocab_size for part in parts)  # they may be padded differently
        self.context_length = min(part.context_length for part in parts)
        self.bytes_per_token = sum(part.bytes_per_token for part in parts)
        self.takes_trees = all(part.takes_trees for part in parts)
        self.verifies_drafts = all(part.verifies_drafts for part in parts)
        self.shares_prefixes = all(part.shares_prefixes for part in parts)
        if not self.shares_prefixes:  # such a member must read a prompt in one piece
            self.prefill_rows = max(part.prefill_rows for part in parts)
        self.backend = " and ".join(dict.fromkeys(part.backend for part in parts))

    def new_sequence(self) -> KVSequence:
        return _Sequences([part.new_sequence() for part in self.parts])

    def version(self) -> Hashable:
        return tuple(part.version() for part in self.parts)

    def member(self, index: int) -> Model:
        part, within = [(part, n) for part in self.parts for n in range(part.members)][index]
        return part.member(within)

    def tables(self) -> tuple[Tensor, Tensor]:
        return self.parts[0].tables()

    def _forward(
        self, batch: list[ForwardInput], hidden_state_layers: tuple[int, ...]
    ) -> list[Output]:
        by_part = []
        for index, part in enumerate(self.parts):
            own = [replace(rows, sequence=_part(rows, index)) for rows in batch]
            by_part.append(part.forward(own, () if index else hidden_state_layers))
        results = []
        for outputs in zip(*by_part, strict=True):
            members = [
                logits[:, : self.vocab_size]
                for part, output in zip(self.parts, outputs, strict=True)
                for logits in np.split(output.logits, part.members, axis=1)
            ]
            results.append(Output(members[0], outputs[0].states, members=members))
        return results


def _part(rows: ForwardInput, index: int) -> KVSequence:
    assert isinstance(rows.sequence, _Sequences)
    return rows.sequence.parts[index]
