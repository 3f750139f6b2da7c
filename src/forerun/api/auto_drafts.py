"""The order in which `--draft auto` tries drafters, for loading, pulling and listing alike."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from forerun.api.own_drafters import own_drafters
from forerun.api.profiles import Profile
from forerun.api.siblings import Siblings
from forerun.api.trained_heads import trained_heads
from forerun.backends.model import Model
from forerun.backends.native.model import NativeModel
from forerun.backends.placement import Placement
from forerun.backends.source import Source
from forerun.formats.config import UnsupportedModelError
from forerun.formats.heads import has_medusa
from forerun.models.pairs import general_draft
from forerun.tokenizer.tokenizer import Tokenizer


class Choice(NamedTuple):
    kind: Literal["medusa", "own", "trained", "sibling", "general"]
    draft: Source | Path | str  # a str is a name to get from the hub

    def option(self, target: Source) -> str:
        """Returns the `draft` option that asks for it."""
        if self.kind == "own" and self.draft is target:
            return "mtp"
        return self.draft.name if isinstance(self.draft, Source) else str(self.draft)


@dataclass(frozen=True)
class AutoDrafts:
    weights: str = "stored"  # that the target is loaded with
    chats: bool | None = None  # overrides what the target's files say of its chat template
    native: bool = True  # the target is one model on the native back end
    on_cpu: bool = True
    launch_bound: bool = False
    fetches: bool = True  # small files that help to choose
    siblings: Siblings = field(default_factory=Siblings)

    @classmethod
    def at(cls, placement: Placement, weights: str) -> "AutoDrafts":
        """Returns the order for a target that would be loaded there."""
        native, on_cpu = placement.device is None, placement.device in (None, "cpu")
        return cls(weights, None, native, on_cpu, placement.is_launch_bound)

    @classmethod
    def beside(
        cls, model: Model, placement: Placement, tokenizer: Tokenizer | None, fetches: bool = True
    ) -> "AutoDrafts":
        """Returns the order for a target that is loaded."""
        chats, native = bool(tokenizer and tokenizer.template), isinstance(model, NativeModel)
        auto = cls.at(placement, model.weights)
        return replace(auto, chats=chats, native=native, fetches=fetches)

    def of(self, target: Source) -> Iterator[Choice]:
        """Yields the choices, best first. A later one is not looked for until it is asked for."""
        if target.checkpoint and has_medusa(target.checkpoint):
            yield Choice("medusa", target)
        for own in own_drafters(target, self.chats) if self.native else ():
            yield Choice("own", own)
        for head in trained_heads(target):
            yield Choice("trained", head)
        if self.launch_bound:  # a small model's pass then costs as much as a large one's
            return
        for sibling in self.siblings.drafts(target, self.chats, self.fetches):
            yield Choice("sibling", sibling)
        if self.on_cpu and (name := self._general(Profile(target))):
            yield Choice("general", name)

    def _general(self, target: Profile) -> str | None:
        with contextlib.suppress(UnsupportedModelError):  # whose cost is unknown
            if any(layer.experts for layer in target.source.model_config.layers):
                return None  # each further row reads more experts, so only long matches pay
            chats = target.has_template if self.chats is None else self.chats
            return general_draft(target.bytes_per_pass(self.weights), chats)
        return None
