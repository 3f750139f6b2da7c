"""Finds the draft models that `--draft auto` may use for a target, the best first."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from forerun.api import vocabularies
from forerun.api.base_models import base_configs
from forerun.backends.native.weights import BITS
from forerun.backends.placement import MAX_COST_IN_INT8, Placement
from forerun.backends.source import Source, read_stored
from forerun.common.errors import ForerunError
from forerun.formats.config import UnsupportedModelError
from forerun.formats.gguf import peek_architecture
from forerun.formats.stores import StoredModel, models_in, stored_models
from forerun.models.decoder import decoder_graph
from forerun.models.families import FAMILIES
from forerun.models.options import text_config
from forerun.models.pairs import Pair, pair_for, pairs_like
from forerun.tokenizer import tokenizer_files
from forerun.tokenizer.ollama_template import has_turns

# A pass costs its bytes, and a draft model that costs more than this share of one seldom pays.
MAX_COST = 1 / 3
MIN_PARAMETERS = 50e6  # a smaller model is a toy, or a test's random weights

_INT8_BITS = BITS["int8"]  # the most that a draft model's floats are loaded with
_INSTRUCT, _BASE = {"instruct", "it", "chat"}, {"base", "pt", "text"}
_OTHER_JOBS = re.compile("embed|rerank|guard|shield|reward|classif|function|random|^(tts|asr|ocr)$")
_SPECIALITIES = {"coder", "code", "math", "distill", "thinking", "vl"}
_NAMES = ("name", "basename", "finetune")


@dataclass(frozen=True)
class Profile:
    """What a model's config and names say about its use as a target or a draft model."""

    source: Source

    @cached_property
    def architecture(self) -> str | None:
        """Its name in a GGUF file."""
        family = FAMILIES.get(str(text_config(self.source.config).get("model_type")))
        return family.gguf if family else None

    @cached_property
    def parameters(self) -> int:
        """Those that a token needs, which in a mixture of experts are few of all."""
        return decoder_graph(self.source.model_config).active_parameters

    @cached_property
    def bits(self) -> float:
        """The stored bits per weight, or 16 for a checkpoint."""
        if not self.source.gguf:
            return 16
        weights = size = 0
        for tensor in self.source.tensors().by_name.values():
            block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
            weights += math.prod(tensor.shape)
            size += math.prod(tensor.shape) // block * block_bytes
        return 8 * size / weights

    @property
    def is_coarse(self) -> bool:
        """Whether its mix has under 4 bits. A small model's wide embedding hides that in `bits`."""
        recipe = self.source.gguf and self.source.gguf.recipe
        return self.bits < 4.2 or str(recipe).startswith(("Q2", "Q3"))

    @cached_property
    def words(self) -> set[str]:
        metadata = self.source.gguf.metadata if self.source.gguf else {}
        names = [Path(self.source.name).name, *(metadata.get(f"general.{k}") for k in _NAMES)]
        text = " ".join(name[:200] for name in names if isinstance(name, str))
        return {*re.findall("[a-z]{2,}", re.sub("[0-9a-f]{40}", "", text.lower()))}

    @cached_property
    def has_template(self) -> bool:
        source = self.source
        if not source.gguf:
            settings = map(tokenizer_files.read_settings, source.checkpoints)
            return any(each.get("chat_template") for each in settings)
        by_ollama = bool(source.ollama and has_turns(source.ollama))
        return "tokenizer.chat_template" in source.gguf.metadata or by_ollama

    @property
    def chats(self) -> bool:
        return bool(self.words & _INSTRUCT) or (self.has_template and not self.words & _BASE)

    @property
    def end_tokens(self) -> list[Any]:
        gguf, config = self.source.gguf, self.source.config
        ids = gguf.metadata.get("tokenizer.ggml.eos_token_id") if gguf else None
        ids = config.get("eos_token_id", ids)
        return [each for each in (ids if type(ids) is list else [ids]) if type(each) is int]

    @cached_property
    def vocabulary(self) -> vocabularies.Sample:
        return vocabularies.sample_of(self.source)

    def bytes_per_pass(self, weights: str) -> float:
        """Returns what one token reads, once the model is loaded with these weights."""
        if weights == "stored" and not self.source.gguf:
            weights = self.source.stored_format
        bits = self.bits if self.source.is_quantised else BITS.get(weights, self.bits)
        return self.parameters * bits / 8

    def affords(self, parameters: float, bits: float = _INT8_BITS) -> bool:
        """Returns whether a draft model of this size is cheap enough for this target."""
        return parameters * min(bits, _INT8_BITS) <= MAX_COST * self.parameters * self.bits

    def is_tuned_like(self, draft: "Profile") -> bool:
        """Some base models have a chat template too, and then only their end token tells."""
        is_named = bool(draft.words & (_INSTRUCT | _BASE))
        ends_alike = bool({*self.end_tokens} & {*draft.end_tokens})
        if self.chats == draft.chats:
            return is_named or ends_alike or not self.chats
        return not is_named and ends_alike and draft.chats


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
    """A fine-tune that has added tokens no longer looks like its family, but may name its base."""
    if (own := pair_for(source.config)) or not (alike := pairs_like(source.config)):
        return own
    return next(
        (p for base in base_configs(source, fetches) if (p := pair_for(base)) in alike), None
    )


def is_sibling(target: Source, usual: Source) -> bool:
    """Checks the usual draft for a GGUF target before its weights are fetched. GGUF calls many
    families llama, so equal sizes prove little."""
    return not target.gguf or vocabularies.agree(*map(vocabularies.sample_of, (target, usual)))


def place_draft(
    target: Source | None,
    weights: str,
    placement: Placement,
    draft: Source,
    draft_weights: str | None = None,
) -> tuple[Placement, str]:
    """Returns where a draft model runs, and its weights, beside a target with these."""
    if not draft_weights and target and _needs_int4(target, weights, placement, draft):
        draft_weights = "int4"
    return placement.for_draft(draft_weights, draft)


def _needs_int4(target: Source, weights: str, placement: Placement, draft: Source) -> bool:
    """Returns whether a draft model's floats would be too dear in int8, beside a target that is
    loaded with these weights."""
    if draft.is_quantised or placement.device is not None:  # which only the CPU would run
        return False
    with contextlib.suppress(UnsupportedModelError):  # then torch runs the draft
        most = MAX_COST_IN_INT8 * Profile(target).bytes_per_pass(weights)
        return Profile(draft).parameters * _INT8_BITS / 8 > most
    return False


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
    bits = min(round(draft.bits, 1), _INT8_BITS)
    return draft.is_coarse, body, len(unlike), -bits, size, draft.source.name
