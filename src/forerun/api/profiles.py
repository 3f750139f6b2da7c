"""Sizes a model up as a target or a draft model, and chooses a draft model's weights by that."""

import contextlib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from forerun.api import vocabularies
from forerun.backends.native.weights import BITS
from forerun.backends.placement import MAX_COST_IN_INT8, Placement
from forerun.backends.source import Source
from forerun.formats.config import UnsupportedModelError
from forerun.models.decoder import decoder_graph
from forerun.models.families import FAMILIES
from forerun.models.options import text_config
from forerun.tokenizer import tokenizer_files
from forerun.tokenizer.ollama_template import has_turns

# A pass costs its bytes, and a draft model that costs more than this share of one seldom pays.
MAX_COST = 1 / 3
INT8_BITS = BITS["int8"]  # the most that a draft model's floats are loaded with

_INSTRUCT, _BASE = {"instruct", "it", "chat"}, {"base", "pt", "text"}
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

    def affords(self, parameters: float, bits: float = INT8_BITS) -> bool:
        """Returns whether a draft model of this size is cheap enough for this target."""
        return parameters * min(bits, INT8_BITS) <= MAX_COST * self.parameters * self.bits

    def is_tuned_like(self, draft: "Profile") -> bool:
        """Returns whether both are chat models or both are base models.

        Some base models have a chat template too, and then only their end token tells.
        """
        is_named = bool(draft.words & (_INSTRUCT | _BASE))
        ends_alike = bool({*self.end_tokens} & {*draft.end_tokens})
        if self.chats == draft.chats:
            return is_named or ends_alike or not self.chats
        return not is_named and ends_alike and draft.chats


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
        return Profile(draft).parameters * INT8_BITS / 8 > most
    return False
