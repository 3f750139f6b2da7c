"""Loads the members that the `jurors` option names, so that they share what they have in common."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from forerun.backends.blueprint import Blueprint
from forerun.backends.callables import name_of
from forerun.backends.model import Model
from forerun.backends.placement import Placement, fitting
from forerun.backends.source import Source, is_function, read_member
from forerun.common.errors import ForerunError
from forerun.drafters.own import require_whole_model
from forerun.formats.lora import Adapter
from forerun.formats.tensors import same_values
from forerun.jury.ensemble import EnsembleModel, Member, Parts
from forerun.jury.hydra import Hydra
from forerun.jury.target import MAX_MEMBERS, Jury, Rule
from forerun.models.options import text_config
from forerun.tokenizer.tokenizer import Tokenizer

_GGUF_ENDING = re.compile(r"(?i)([-.](UD-)?(I?Q\d\w*|B?F\d\d|MXFP4))?(-\d{5}-of-\d{5})?\.gguf$")

# What makes a member of its base: an adapter's files, the name of one of a loaded peft model's own
# adapters, or None for the base as it is.
_Change = Adapter | str | None
OpenFunction = Callable[..., Model]  # takes a function, and `least_width` as FunctionModel does


@dataclass(eq=False)
class AdapterGroup:
    """Members that share one base model."""

    base: Source
    changes: list[_Change] = field(default_factory=list)

    def name_of(self, change: _Change) -> str:
        return change if isinstance(change, str) else (change or self.base).name


def load_jury(
    first: Source,
    jurors: Sequence[Any],
    placement: Placement,
    weights: str,
    rule: Rule,
    open_function: OpenFunction,
) -> Jury:
    if len(jurors) >= MAX_MEMBERS + bool(first.loaded_adapters):
        raise ForerunError(f"a jury has at most {MAX_MEMBERS} members")
    groups = _groups(first, [juror for juror in jurors if not is_function(juror)])
    placed: dict[Placement, list[AdapterGroup]] = {}
    for group in groups:
        (own := placement.for_source(group.base)).check(group.base, weights, "--weights")
        placed.setdefault(own, []).append(group)
    parts: Parts = []
    for own, together in placed.items():
        parts += (_as_hydras if own.runs_graphs else _in_torch)(together, own, weights)
    width = min(parts[0][0].vocab_size, first.tokenizer.size if first.tokenizer else 1 << 62)
    functions = [juror for juror in jurors if is_function(juror)]
    return _jury(parts + _functions(functions, partial(open_function, least_width=width)), rule)


def jury_of_functions(functions: Sequence[Any], rule: Rule, open_function: OpenFunction) -> Jury:
    if not all(map(is_function, functions)):
        raise ForerunError("a model must be a jury's first member: give the function as a juror")
    return _jury(_functions(functions, open_function), rule)


def _functions(functions: Sequence[Any], open_function: OpenFunction) -> Parts:
    return [(open_function(function), [Member(name_of(function))]) for function in functions]


def _jury(parts: Parts, rule: Rule) -> Jury:
    members: list[Member] = []
    for _, own in parts:
        for index, member in enumerate(own):
            while any(member.name == other.name for other in members):
                member = own[index] = replace(member, name=f"{member.name} ({len(members) + 1})")
            members.append(member)
    return Jury(EnsembleModel(parts), members, rule)


def _groups(first: Source, jurors: list[Any]) -> list[AdapterGroup]:
    named = [j for j in jurors if isinstance(j, str) and j in first.loaded_adapters]
    own: list[_Change] = [first.adapter]
    if named:  # the model is its active adapter, which must not vote twice
        own = list(dict.fromkeys([first.active_adapter(), *named]))
    groups = [AdapterGroup(replace(first, adapter=None), own)]
    try:
        members = [read_member(juror, "each juror") for juror in jurors if juror not in named]
    except ForerunError as error:
        if not first.loaded_adapters:
            raise
        adapters = ", ".join(first.loaded_adapters)
        raise ForerunError(f"the model's adapters are {adapters:.300}, and {error}") from None
    for source in (member for member in members if isinstance(member, Source)):
        require_whole_model(source)
        _require_same_vocabulary(first, source)
        source = source.for_context(first.config.implied.get("context_length"))
        if not (group := next((g for g in groups if _has_same_files(g.base, source)), None)):
            groups.append(group := AdapterGroup(source))
        group.changes.append(None)
    for adapter in (member for member in members if isinstance(member, Adapter)):
        fitting_groups = (g for g in groups if any(map(adapter.is_for, _names(g.base))))
        if not (group := next(fitting_groups, None)):
            raise ForerunError(
                f"the adapter {adapter.name} was made for {adapter.base:.100}, "
                f"not for {first.name}: "
                "if they are the same model, correct base_model_name_or_path in its config"
            )
        if group.base.loaded_adapters:
            raise ForerunError(
                f"{first.name} is a peft model: load {adapter.name} into it, and give its name"
            )
        group.changes.append(adapter)
    _require_same_added_tokens(groups)
    return groups


def _as_hydras(groups: list[AdapterGroup], placement: Placement, weights: str) -> Parts:
    """Runs as one hydra all members whose bases have the same embedding."""
    kin: list[tuple[Blueprint, list[tuple[str, Blueprint]]]] = []
    for group in groups:
        base = Blueprint.of_base(group.base)
        members = next((own for other, own in kin if _start_alike(base, other)), None)
        if members is None:
            kin.append((base, members := []))
        for change in group.changes:
            loaded = isinstance(change, str) and Adapter.loaded(group.base.module, change)
            adapter = loaded or (change if isinstance(change, Adapter) else group.base.lora())
            members.append((group.name_of(change), base.with_adapter(adapter)))
    parts: Parts = []
    for _, members in kin:
        hydra = Hydra([blueprint for _, blueprint in members])
        whole = hydra.blueprint(*range(len(members)))
        model = placement.open_merged(whole, weights, "--weights")
        named = [
            Member(name, partial(model.with_blueprint, hydra.blueprint(i)), own.config.vocab_size)
            for i, (name, own) in enumerate(members)
        ]
        parts.append((model, named))
    return parts


def _start_alike(one: Blueprint, other: Blueprint) -> bool:
    a, b = one.tables()[0], other.tables()[0]
    return a.dtype == b.dtype and same_values(a, b)


def _in_torch(groups: list[AdapterGroup], placement: Placement, weights: str) -> Parts:
    from forerun.backends.torch.trunk import Trunk
    from forerun.backends.torch.variants import with_adapter, with_loaded_adapter

    parts: Parts = []
    trunk, device = None, str(placement.device)
    for group in groups:
        source = group.base
        base: Any = placement.open(source, weights, "--weights")
        in_jury = base
        with fitting(source.name, device):
            # A module that its caller holds may change, so it shares nothing.
            if source.module is None and trunk:
                in_jury = trunk.join(base)
            elif source.module is None and None in group.changes and groups[1:]:
                in_jury = (trunk := Trunk(base)).model
            for change in group.changes:
                if isinstance(change, str):
                    alone = with_loaded_adapter(base, change, source.active_adapter)
                else:
                    alone = with_adapter(base, source.name, change) if change else base
                member = Member(group.name_of(change), partial(lambda model: model, alone))
                parts.append((alone if change else in_jury, [member]))
    return parts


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
        ours, theirs = (text_config(each.config).get("vocab_size") for each in (first, other))
        same = ours == theirs
    if not same:
        raise ForerunError(
            f"{other.name} and {first.name} have different vocabularies: a jury needs one"
        )


def _require_same_added_tokens(groups: list[AdapterGroup]) -> None:
    """Refuses adapters that have given one id to different tokens."""
    owners: dict[int, tuple[str, str]] = {}
    for group in groups:
        for adapter in (change for change in group.changes if isinstance(change, Adapter)):
            own = adapter.checkpoint if adapter.saved or adapter.token_rows else None
            if not (own and (words := Tokenizer.read(*group.base.checkpoints, own))):
                continue
            for token, text in words.added_tokens().items():
                if (known := owners.setdefault(token, (text, adapter.name)))[0] != text:
                    raise ForerunError(
                        f"{adapter.name} and {known[1]} have different vocabularies, at the id "
                        f"{token}: a jury needs one"
                    )
