"""Turns the `jurors` option into one model. Adapters sit with their base, and share its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun.backends.model import Model
from forerun.backends.placement import Placement
from forerun.backends.source import Source, read_member
from forerun.common.errors import ForerunError
from forerun.formats.lora import Adapter
from forerun.jury.ensemble import EnsembleModel
from forerun.jury.target import MAX_MEMBERS


@dataclass
class AdapterGroup:
    base: Source
    adapters: list[Adapter | None]  # None is the base itself


def load_jury(
    first: Source, jurors: Sequence[Any], placement: Placement, weights: str
) -> tuple[Model, list[str]]:
    """Also returns the members' names, in the order of their logits."""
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
    parts = [
        part
        for group in groups
        for part in placement.open_members(group.base, group.adapters, weights, "--weights")
    ]
    names: list[str] = []
    for group in groups:
        for name in ((adapter or group.base).name for adapter in group.adapters):
            names.append(f"{name} ({len(names) + 1})" if name in names else name)
    return EnsembleModel(parts), names


def _require_same_vocabulary(first: Source, other: Source) -> None:
    if first.tokenizer and other.tokenizer:
        same = first.tokenizer.vocabulary() == other.tokenizer.vocabulary()
    else:
        same = first.config.get("vocab_size") == other.config.get("vocab_size")
    if not same:
        raise ForerunError(
            f"{other.name} and {first.name} have different vocabularies: a jury needs one"
        )
