"""Loads the members that the `jurors` option names. Adapters share their base model's weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from forerun.backends.native.model import NativeModel
from forerun.backends.placement import Placement, fitting
from forerun.backends.source import Source, read_member
from forerun.common.errors import ForerunError
from forerun.formats.lora import Adapter
from forerun.jury.ensemble import EnsembleModel, Parts
from forerun.jury.graph import members_graph
from forerun.jury.target import MAX_MEMBERS, Jury, Rule
from forerun.models.decoder import decoder_graph


@dataclass
class AdapterGroup:
    """Members that share one copy of a base model's weights."""

    base: Source
    adapters: list[Adapter | None]  # None is the base itself

    def open(self, placement: Placement, weights: str) -> Parts:
        if placement.device is None:
            build, machine = partial(members_graph, self.adapters), placement.machine
            one = NativeModel(self.base, weights, machine, "--weights", build, self.adapters)
            alone = (partial(decoder_graph, adapter=adapter) for adapter in self.adapters)
            return [(one, [partial(one.with_graph, graph) for graph in alone])]
        from forerun.backends.torch.adapted import AdaptedModel

        base: Any = placement.open(replace(self.base, adapter=None), weights, "--weights")
        with fitting(self.base.name, placement.device):
            models = [AdaptedModel(base, self.base.name, a) if a else base for a in self.adapters]
        return [(model, [partial(models.__getitem__, i)]) for i, model in enumerate(models)]


def load_jury(
    first: Source, jurors: Sequence[Any], placement: Placement, weights: str, rule: Rule
) -> Jury:
    if len(jurors) >= MAX_MEMBERS:
        raise ForerunError(f"a jury has at most {MAX_MEMBERS} members")
    groups = [AdapterGroup(first, [first.adapter])]
    members = [read_member(juror, "each juror") for juror in jurors]
    for source in (member for member in members if isinstance(member, Source)):
        _require_same_vocabulary(first, source)
        same = (b for b in groups if source.checkpoint and b.base.checkpoint == source.checkpoint)
        if group := next(same, None):
            group.adapters.append(None)
        else:
            groups.append(AdapterGroup(source, [None]))
    for adapter in (member for member in members if isinstance(member, Adapter)):
        if not (group := next((b for b in groups if adapter.is_for(b.base.name)), None)):
            raise ForerunError(
                f"the adapter {adapter.name} was made for {adapter.base:.100}, "
                f"not for {first.name}: "
                "if they are the same model, correct base_model_name_or_path in its config"
            )
        group.adapters.append(adapter)

    for group in groups:
        placement.check(group.base, weights, "--weights")
    parts: Parts = []
    names: list[str] = []
    for group in groups:
        parts += group.open(placement, weights)
        for name in ((adapter or group.base).name for adapter in group.adapters):
            names.append(f"{name} ({len(names) + 1})" if name in names else name)
    return Jury(EnsembleModel(parts), names, rule)


def _require_same_vocabulary(first: Source, other: Source) -> None:
    if first.tokenizer and other.tokenizer:
        same = first.tokenizer.vocabulary() == other.tokenizer.vocabulary()
    else:
        same = first.config.get("vocab_size") == other.config.get("vocab_size")
    if not same:
        raise ForerunError(
            f"{other.name} and {first.name} have different vocabularies: a jury needs one"
        )
