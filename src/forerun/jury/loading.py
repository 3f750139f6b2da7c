"""Loads the members that the `jurors` option names. Adapters share their base model's weights."""

import re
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

_GGUF_ENDING = re.compile(r"(?i)([-.](UD-)?(I?Q\d\w*|B?F\d\d|MXFP4))?(-\d{5}-of-\d{5})?\.gguf$")


@dataclass
class AdapterGroup:
    """Members that share one copy of a base model's weights."""

    base: Source
    adapters: list[Adapter | None]  # None is the base itself

    def placed(self, placement: Placement) -> Placement:
        """Returns where the group runs. A GGUF file runs natively, wherever the others do."""
        return replace(placement, device=None) if self.base.gguf else placement

    def open(self, placement: Placement, weights: str) -> Parts:
        if placement.device is None:
            build, machine = partial(members_graph, self.adapters), placement.machine
            one = NativeModel(
                self.base, weights, placement.cache_type, machine, "--weights", build, self.adapters
            )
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
        if group := next((b for b in groups if _has_same_files(b.base, source)), None):
            group.adapters.append(None)
        else:
            groups.append(AdapterGroup(source, [None]))
    for adapter in (member for member in members if isinstance(member, Adapter)):
        if not (
            group := next((b for b in groups if any(map(adapter.is_for, _names(b.base)))), None)
        ):
            raise ForerunError(
                f"the adapter {adapter.name} was made for {adapter.base:.100}, "
                f"not for {first.name}: "
                "if they are the same model, correct base_model_name_or_path in its config"
            )
        group.adapters.append(adapter)

    for group in groups:
        group.placed(placement).check(group.base, weights, "--weights")
    parts: Parts = []
    names: list[str] = []
    for group in groups:
        parts += group.open(group.placed(placement), weights)
        for name in ((adapter or group.base).name for adapter in group.adapters):
            names.append(f"{name} ({len(names) + 1})" if name in names else name)
    return Jury(EnsembleModel(parts), names, rule)


def _has_same_files(one: Source, other: Source) -> bool:
    if one.gguf and other.gguf:
        return one.gguf.paths[0].samefile(other.gguf.paths[0])
    return bool(one.checkpoint) and one.checkpoint == other.checkpoint


def _names(base: Source) -> list[str]:
    """Returns the names by which an adapter may know its base, which for a GGUF file are those of
    the checkpoint that it was converted from."""
    if not base.gguf:
        return [base.name]
    stated = base.gguf.metadata.get("general.name")
    spelt = [re.sub(r"[\s\0]", "-", stated[:50])] if isinstance(stated, str) else []
    return [_GGUF_ENDING.sub("", base.gguf.paths[0].name), *spelt]


def _require_same_vocabulary(first: Source, other: Source) -> None:
    if first.tokenizer and other.tokenizer:
        same = first.tokenizer.vocabulary() == other.tokenizer.vocabulary()
    else:
        same = first.config.get("vocab_size") == other.config.get("vocab_size")
    if not same:
        raise ForerunError(
            f"{other.name} and {first.name} have different vocabularies: a jury needs one"
        )
