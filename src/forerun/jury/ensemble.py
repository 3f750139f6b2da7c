"""Puts several models behind one Model interface, so that the loop still makes one pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

from forerun.backends.function import FunctionModel, StackedOutput
from forerun.backends.logits import Logits
from forerun.backends.model import (
    NO_LOGITS,
    ForwardInput,
    KVSequence,
    Layers,
    Model,
    Output,
    Pending,
)
from forerun.common.errors import ForerunError
from forerun.formats.tensors import Tensor


@dataclass(frozen=True)
class Member:
    name: str
    alone: Callable[[], Model] | None = None  # returns it as a model, on the same weights
    width: int = 0  # of its logits, where others' stand beside them


Parts = list[tuple[Model, list[Member]]]  # each model gives its members' logits side by side


@dataclass(frozen=True)
class EnsembleOutput(Output):
    members: dict[str, Logits] = field(default_factory=dict)  # each member's logits


def logits_by_name(members: list[Member], output: Output) -> dict[str, Logits]:
    if isinstance(output, StackedOutput):
        return {f"{members[0].name}[{index}]": own for index, own in enumerate(output.stack)}
    starts = [0, *accumulate(member.width for member in members[:-1])]
    spans = zip(members, starts, [*starts[1:], None], strict=True)
    return {member.name: output.logits[:, start:stop] for member, start, stop in spans}


class _Sequences(KVSequence):
    def __init__(self, parts: list[KVSequence]) -> None:
        super().__init__(list(parts[0].tokens))
        self.parts = parts

    def _commit(self, path: list[int]) -> None:
        for part in self.parts:
            part.fork_points = self.fork_points
            part.commit(path)

    def narrow(self) -> None:
        super().narrow()
        for part in self.parts:
            part.narrow()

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
        self._members = [members for _, members in parts]
        self.copy_properties(models[0])
        self._update_properties()
        self.context_length = min(m.context_length for m in models)
        self.longest_context = min(m.longest_context for m in models)
        self.sparsity = None if models[1:] else models[0].sparsity  # a hydra is one model
        self.bytes_per_token = sum(m.bytes_per_token for m in models)
        self.takes_trees = all(m.takes_trees for m in models)
        self.shares_prefixes = all(m.shares_prefixes for m in models)
        if not self.shares_prefixes:  # such a member must prefill a prompt in one piece
            self.prefill_rows = max(m.prefill_rows for m in models)
        self.backend = " and ".join(dict.fromkeys(m.backend for m in models))

    def new_sequence(self) -> KVSequence:
        return _Sequences([part.new_sequence() for part in self.parts])

    def cache_bytes(self, tokens: int) -> int:
        return sum(part.cache_bytes(tokens) for part in self.parts)

    def limit_spare_pages(self, room: float) -> float:
        for part in self.parts:
            room = part.limit_spare_pages(room)
        return room

    def prepare(self, hidden_state_layers: Layers) -> None:
        self.parts[0].prepare(hidden_state_layers)

    def version(self) -> Hashable:
        return tuple(part.version() for part in self.parts)

    def tables(self) -> tuple[Tensor, Tensor]:
        return self.parts[0].tables()

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        by_part = []
        for index, part in enumerate(self.parts):
            own = [replace(rows, sequence=_part(rows, index)) for rows in batch]
            for entry, rows in zip(own, batch, strict=True):
                entry.sequence.snapshot_points = rows.sequence.snapshot_points
            by_part.append(part.forward(own, () if index else hidden_state_layers))
        self.experts_read = self.parts[0].experts_read
        return list(map(self._joined, zip(*by_part, strict=True)))

    def _joined(self, outputs: tuple[Output, ...]) -> Output:
        if calls := [call for each in outputs if each.pending for call in each.pending.calls]:
            return Output(NO_LOGITS, pending=Pending(calls, partial(self._finished, outputs)))
        members: dict[str, Logits] = {}
        for own, output in zip(self._members, outputs, strict=True):
            for name, logits in logits_by_name(own, output).items():
                if members.setdefault(name, logits) is not logits:  # or it would lose its vote
                    raise ForerunError(f"two members of the jury are called {name}: rename one")
        first = next(iter(members.values()))[:, : self.vocab_size]
        return EnsembleOutput(first, outputs[0].states, members=members)

    def _finished(self, outputs: tuple[Output, ...]) -> Output:
        outputs = tuple(output.result() for output in outputs)
        self._update_properties()
        return self._joined(outputs)

    def _update_properties(self) -> None:
        """Sets the properties that, for a function, are known only once it has returned."""
        models = [m for m in self.parts if not isinstance(m, FunctionModel)] or self.parts
        # Members may be padded differently, or have tokens that others lack.
        widths = [member.width for own in self._members for member in own if member.width]
        self.vocab_size = min(widths + [model.vocab_size for model in models])
        self.verifies_drafts = all(model.verifies_drafts for model in self.parts)


def _part(rows: ForwardInput, index: int) -> KVSequence:
    assert isinstance(rows.sequence, _Sequences)
    return rows.sequence.parts[index]
