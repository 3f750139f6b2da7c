"""Finds the draft models that `--draft auto` may use for a target, the best first."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.api import vocabularies
from forerun.api.base_models import base_configs
from forerun.api.profiles import INT8_BITS, MAX_COST, Profile
from forerun.backends.source import Source, read_stored
from forerun.common.errors import ForerunError
from forerun.formats.gguf import peek_architecture
from forerun.formats.stores import StoredModel, models_in, stored_models
from forerun.models.pairs import Pair, pair_for, pairs_like

MIN_PARAMETERS = 50e6  # a smaller model is a toy, or a test's random weights

_OTHER_JOBS = re.compile("embed|rerank|guard|shield|reward|classif|function|random|^(tts|asr|ocr)$")
_SPECIALITIES = {"coder", "code", "math", "distill", "thinking", "vl"}


class Siblings:
    """Searches this machine's models. Each is read at most once, for any number of targets."""

    def __init__(self) -> None:
        self._profiles: dict[Path, Profile | None] = {}

    @cached_property
    def stored(self) -> list[StoredModel]:
        return stored_models()

    def drafts(
        self, source: Source, chats: bool | None = None, fetches: bool = True
    ) -> Iterator[Source | str]:
        """Yields models that are on disk, and then any id to get from the hub. `chats` overrides
        what a checkpoint's files say of its chat template."""
        target, pair = Profile(source), _pair_of(source, fetches)
        if not source.gguf:
            yield from [pair.draft(target.has_template if chats is None else chats)] if pair else []
            return
        usual = pair.draft(target.chats) if pair and target.affords(pair.parameters) else None
        cached = next((self._profile(m) for m in self.stored if m.name == usual), None)
        with contextlib.suppress(ForerunError):
            if cached and cached.vocabulary:
                usual = None
                if vocabularies.agree(target.vocabulary, cached.vocabulary):
                    yield cached.source
        for draft in self._ranked(target, models_in(source.gguf.paths[0].parent)):
            with contextlib.suppress(ForerunError):
                if draft is not cached and vocabularies.agree(target.vocabulary, draft.vocabulary):
                    yield draft.source
        if usual:
            yield usual

    def _ranked(self, target: Profile, beside: list[StoredModel]) -> list[Profile]:
        largest = 2 * MAX_COST * target.parameters * target.bits / 8  # in 16 bits
        ranks = {}
        for model in (*self.stored, *beside):
            if not MIN_PARAMETERS / 4 <= model.size <= largest:
                continue
            if model.is_gguf and peek_architecture(model.path) not in (None, target.architecture):
                continue
            with contextlib.suppress(ForerunError):
                if (draft := self._profile(model)) and _suits(target, draft):
                    ranks[id(draft)] = _rank(target, draft, model.size), draft
        return [draft for _, draft in sorted(ranks.values(), key=lambda pair: pair[0])]

    def _profile(self, model: StoredModel) -> Profile | None:
        if (key := model.path.resolve()) not in self._profiles:
            self._profiles[key] = None
            with contextlib.suppress(ForerunError):
                self._profiles[key] = Profile(read_stored(model))
        return self._profiles[key]


def _pair_of(source: Source, fetches: bool) -> Pair | None:
    """Returns the family's entry in the table of draft models.

    A fine-tune that has added tokens no longer looks like its family, but may name its base.
    """
    if (own := pair_for(source.config)) or not (alike := pairs_like(source.config)):
        return own
    return next(
        (p for base in base_configs(source, fetches) if (p := pair_for(base)) in alike), None
    )


def is_sibling(target: Source, usual: Source) -> bool:
    """Checks the usual draft for a GGUF target before its weights are fetched. GGUF calls many
    families llama, so equal sizes prove little."""
    return not target.gguf or vocabularies.agree(*map(vocabularies.sample_of, (target, usual)))


def _suits(target: Profile, draft: Profile) -> bool:
    return (
        draft.architecture == target.architecture
        and not any(_OTHER_JOBS.search(word) for word in draft.words - target.words)
        and MIN_PARAMETERS <= draft.parameters <= target.parameters / 2  # not itself in fewer bits
        and draft.source.config.get("num_hidden_layers") not in (1, 2)  # as an EAGLE head has
        and target.affords(draft.parameters, draft.bits)
        and target.is_tuned_like(draft)
    )


def _rank(target: Profile, draft: Profile, size: int) -> tuple[Any, ...]:
    """Prefers a sound mix, the smallest model, a name like the target's (such as Coder), 8 bits,
    and the quickest to load."""
    config = draft.source.model_config
    body = len(config.layers) * config.hidden_size**2  # the same in every format
    unlike = (target.words ^ draft.words) & _SPECIALITIES
    bits = min(round(draft.bits, 1), INT8_BITS)
    return draft.is_coarse, body, len(unlike), -bits, size, draft.source.name
