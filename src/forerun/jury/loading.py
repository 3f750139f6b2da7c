"""Turns the `jurors` option into one model. Adapters sit with their base, and share its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun.backends.model import Model
from forerun.backends.placement import Placement
from forerun.backends.source import Source, read_member
from forerun.common.errors import ForerunError
from forerun.formats.lora import Adapter
from forerun.jury.ensemble import Panel
from forerun.jury.target import MAX_MEMBERS


@dataclass
class _Bench:
    base: Source
    adapters: list[Adapter | None]  # None is the base itself


def seat(
    first: Source, jurors: Sequence[Any], placement: Placement, weights: str
) -> tuple[Model, list[str]]:
    """Also returns the members' names, in the order of their logits."""
    if len(jurors) >= MAX_MEMBERS:
        raise ForerunError(f"a jury has at most {MAX_MEMBERS} members")
    benches = [_Bench(first, [first.adapter])]
    members = [read_member(juror, "each juror") for juror in jurors]
    for source in (member for member in members if isinstance(member, Source)):
        _require_same_vocabulary(first, source)
        same = (b for b in benches if source.checkpoint and b.base.checkpoint == source.checkpoint)
        if bench := next(same, None):
            bench.adapters.append(None)
        else:
            benches.append(_Bench(source, [None]))
    for adapter in (member for member in members if isinstance(member, Adapter)):
        if not (bench := next((b for b in benches if adapter.is_for(b.base.name)), None)):
            raise ForerunError(
                f"the adapter {adapter.name} was made for {adapter.base:.100}, "
                f"not for {first.name}: "
                "if they are the same model, correct base_model_name_or_path in its config"
            )
        bench.adapters.append(adapter)

    for bench in benches:
        placement.check(bench.base, weights, "--weights")
    parts = [
        part
        for bench in benches
        for part in placement.open_members(bench.base, bench.adapters, weights, "--weights")
    ]
    names: list[str] = []
    for bench in benches:
        for name in ((adapter or bench.base).name for adapter in bench.adapters):
            names.append(f"{name} ({len(names) + 1})" if name in names else name)
    return Panel(parts), names


def _require_same_vocabulary(first: Source, other: Source) -> None:
    if first.tokenizer and other.tokenizer:
        same = first.tokenizer.vocabulary() == other.tokenizer.vocabulary()
    else:
        same = first.config.get("vocab_size") == other.config.get("vocab_size")
    if not same:
        raise ForerunError(
            f"{other.name} and {first.name} have different vocabularies: a jury needs one"
        )
