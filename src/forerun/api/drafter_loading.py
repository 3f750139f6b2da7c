"""Turns the `draft` option into drafters."""

import filecmp
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.api import vocabularies
from forerun.api.auto_drafts import AutoDrafts
from forerun.api.own_drafters import own_drafters
from forerun.api.profiles import place_draft
from forerun.api.siblings import is_sibling
from forerun.api.user_drafters import users_drafter
from forerun.backends.callables import Caller
from forerun.backends.model import Model
from forerun.backends.placement import Placement
from forerun.backends.source import Source, is_function
from forerun.common.errors import ForerunError, log
from forerun.drafters.function import FunctionDrafter
from forerun.drafters.heads import head_drafter
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.own import has_mtp, only_drafts, own_drafter
from forerun.drafters.recycle import RecycleDrafter
from forerun.drafters.retokenizing import RetokenizingDrafter
from forerun.engine.drafter import Drafter
from forerun.formats.heads import Head, head_kind, load_head, read_head
from forerun.jury.drafter import juror_drafters
from forerun.jury.target import Jury
from forerun.models.head_graphs import TargetShape, check_config
from forerun.tokenizer.tokenizer import Tokenizer

_BUILT_IN = {"lookup": LookupDrafter, "recycle": RecycleDrafter}
DRAFT_WORDS = ("auto", "none", *_BUILT_IN, "juror", "mtp")  # any other is a name or a path
_MADE_FOR_IT = {
    "medusa": "the model's Medusa heads",
    "own": "the drafter that was made for the model",
    "trained": "the trained head",
}

Named = dict[str, Drafter]  # by the names that the user is shown


@dataclass(frozen=True)
class Drafting:
    """Makes drafters for one target, with the options that apply to all of them."""

    model: Model
    source: Source | None  # None for a function
    tokenizer: Tokenizer | None
    placement: Placement
    caller: Caller
    jury: Jury | None
    weights: str | None
    draft_tokenizer: Any = None

    def drafters(self, draft: Any) -> Named:
        choices: Sequence[Any] = draft if isinstance(draft, list | tuple) else [draft]
        if "none" in choices and len(choices) > 1:
            raise ForerunError("draft none cannot be combined with another drafter")
        named: Named = {}
        for choice in choices:
            for name, drafter in self._drafters(choice).items():
                if name in named and not isinstance(choice, str):
                    name = f"{name} {len(named) + 1}"
                named[name] = drafter
        return named

    def _drafters(self, choice: Any) -> Named:
        if choice is None or choice == "none":
            return {}
        if choice == "auto":
            return self._automatic()
        if choice == "mtp":
            return self._mtp()
        if isinstance(choice, str) and choice in _BUILT_IN:
            return {choice: _BUILT_IN[choice]()}
        if isinstance(choice, str) and choice.partition(":")[0] == "juror":
            return juror_drafters(self.jury, choice.partition(":")[2])
        choice = users_drafter(choice)
        if is_function(choice) and not isinstance(choice, Drafter):
            choice = FunctionDrafter(choice, self.tokenizer, self.caller, bool(self.source))
        if isinstance(choice, Drafter):
            self.model.check_hidden_state_layers(choice.reads, choice.name)
            return {choice.name: choice}
        if isinstance(choice, Head):
            return self._head(choice)
        source = Source.of(choice, "draft", self.draft_tokenizer)
        if only_drafts(source):
            return self._own(source)
        if source.checkpoint and self.model.layers and (kind := head_kind(source.config)):
            shape = TargetShape(self.model.vocab_size, self.model.hidden_size, self.model.layers)
            check_config(kind, source.config, shape)
        head = source.checkpoint and read_head(source.checkpoint, source.config)
        if source.checkpoint and not head and not source.checkpoint.has_weights("model"):
            placement, weights = self._placed(source)
            placement.check(source, weights, "--draft-weights")
            source.checkpoint.weight_files()  # only its tensors may show that it has Medusa heads
            head = read_head(source.checkpoint, source.config)
        return self._head(head) if head else self._model(source)

    def _head(self, head: Head) -> Named:
        drafter, weights = head_drafter(head, self.model, self.placement, self.weights)
        return {f"{head.name} ({head.kind}, {weights})": drafter}

    def _own(self, source: Source) -> Named:
        drafter, kind = own_drafter(source, self.model, self.weights)
        return {f"{'its own' if source is self.source else source.name} ({kind})": drafter}

    def _mtp(self) -> Named:
        if self.source is None:
            raise ForerunError("a function has no MTP layer: choose another draft")
        found = next(own_drafters(self.source, chats=False), self.source)
        return self._own(Source.of(found, "draft") if isinstance(found, str) else found)

    def _automatic(self) -> Named:
        target, problem = self.source, None
        auto = AutoDrafts.beside(self.model, self.placement, self.tokenizer)
        for kind, draft in auto.of(target) if target else ():
            try:
                if named := self._chosen(kind, draft):
                    if problem:
                        log.warning(f"going on with another draft, since {problem}")
                    # A general model often rests on a long prompt, and never learns the style.
                    recycle: Named = {"recycle": RecycleDrafter()} if kind == "general" else {}
                    return named | {"lookup": LookupDrafter()} | recycle
            except ForerunError as error:
                if kind in _MADE_FOR_IT:
                    log.warning(f"going on without {_MADE_FOR_IT[kind]}: {error}")
                else:
                    problem = problem or f"the usual draft cannot be had: {error}"
        if not problem and target and target.gguf:
            problem = f"no much smaller model with the vocabulary of {target.name} was found"
            problem += (
                ", and it has no MTP layer" if target.may_have_mtp and not has_mtp(target) else ""
            )
        if problem:
            log.warning(f"drafting by lookup, since {problem}")
        return {"lookup": LookupDrafter(), "recycle": RecycleDrafter()}

    def _chosen(self, kind: str, draft: Source | Path | str) -> Named:
        """Returns nothing if the draft turns out not to suit the target."""
        assert self.source
        if isinstance(draft, Path):
            return self._head(load_head(draft))
        if kind == "general" and self.tokenizer is None:
            return {}
        source = Source.of(draft, "draft") if isinstance(draft, str) else draft
        if kind == "medusa":
            head = source.checkpoint and read_head(source.checkpoint, source.config)
            return self._head(head) if head else {}
        if kind == "own":
            return self._own(source)
        if kind == "general":
            return self._model(source)
        if isinstance(draft, str) and not is_sibling(self.source, source):
            return {}
        source = replace(source, given_tokenizer=self.draft_tokenizer)
        return self._model(source, isinstance(draft, Source))

    def _placed(self, draft: Source) -> tuple[Placement, str]:
        return place_draft(self.source, self.model.weights, self.placement, draft, self.weights)

    def _model(self, source: Source, same_ids: bool = False) -> Named:
        placement, weights = self._placed(source)
        ours = self.tokenizer
        theirs = source.tokenizer if ours and not (same_ids or self._same_ids(source)) else None
        model = placement.attempt(lambda own: own.open(source, weights, "--draft-weights"))
        name = f"{(source.adapter or source).name} ({model.weights})"
        if ours and theirs and theirs.vocabulary() != ours.vocabulary():
            return {f"{name} through text": RetokenizingDrafter(model, theirs, ours)}
        return {name: ModelDrafter(model)}

    def _same_ids(self, draft: Source) -> bool:
        """Compares the tokenizers' files, which is far quicker than building the draft's."""
        both = [each for each in (self.source, draft) if each and each.given_tokenizer is None]
        if len(both) == 2 and any(each.gguf for each in both):
            return vocabularies.agree(*map(vocabularies.sample_of, both))
        files = [
            file
            for source in both
            if source.checkpoint and (file := source.checkpoints[-1].file("tokenizer.json"))
        ]
        return len(files) == 2 and filecmp.cmp(files[0], files[1], shallow=False)
