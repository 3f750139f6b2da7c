"""Describes the language models that are on this machine, without asking the network."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from forerun.api.auto_drafts import AutoDrafts
from forerun.api.siblings import Siblings
from forerun.backends.source import read_stored
from forerun.common.errors import ForerunError
from forerun.drafters.own import only_drafts
from forerun.formats.config import Config
from forerun.formats.gguf import Gguf
from forerun.formats.heads import head_kind
from forerun.formats.stores import StoredModel
from forerun.formats.tensors import FLOAT_TYPES, Tensors
from forerun.models.families import FAMILIES, MULTIMODAL


@dataclass(frozen=True)
class Entry:
    name: str
    store: str
    format: str
    bytes: int
    weights: str | None = None
    native: bool = False
    problem: str | None = None  # why it does not run natively
    draft: str | None = None  # the draft model that `auto` would use
    draft_on_disk: bool | None = None


def inventory() -> list[Entry]:
    siblings = Siblings()
    return [entry for model in siblings.stored if (entry := _entry(model, siblings))]


def _entry(model: StoredModel, siblings: Siblings) -> Entry | None:
    entry = Entry(model.name, model.store, "gguf" if model.is_gguf else "safetensors", model.size)
    try:
        gguf = None
        if model.is_gguf and not model.problem:
            gguf = Gguf.read(model.name, model.path, skim=True)
            weights = gguf.recipe or _main_type(Tensors(model.name, gguf.tensors))
            entry = replace(entry, weights=weights.lower() if weights in FLOAT_TYPES else weights)
        source = read_stored(model, gguf)
        if only_drafts(source):
            return None
        if source.checkpoint:
            if not _writes_text(source.config):
                return None
            entry = replace(entry, weights=_main_type(source.tensors()))
        entry = replace(entry, native=source.graph_refusal is None, problem=source.graph_refusal)
        choice = next(AutoDrafts(fetches=False, siblings=siblings).of(source), None)
    except (ForerunError, OSError) as error:
        return replace(entry, native=False, problem=str(error))
    if choice is None:
        return entry
    names = (each.name for each in siblings.stored)
    on_disk = not isinstance(choice.draft, str) or choice.draft in names
    return replace(entry, draft=choice.option(source), draft_on_disk=on_disk)


def _writes_text(config: Config) -> bool:
    kind, classes = str(config.get("model_type")), str(config.get("architectures", ""))
    if config.get("speculators_model_type") or head_kind(config) not in (None, "eagle"):
        return False
    if not classes:
        return kind in FAMILIES or kind in MULTIMODAL
    multimodal = "ConditionalGeneration" in classes and "text_config" in config.values
    return multimodal or bool(re.search("CausalLM|LMHeadModel", classes))


def _main_type(tensors: Tensors) -> str | None:
    types = Counter(each.format for each in tensors.by_name.values() if len(each.shape) == 2)
    return types.most_common(1)[0][0] if types else None
