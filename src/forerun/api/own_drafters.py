"""Finds the drafters that were published with a target, which `--draft auto` takes first."""

import contextlib
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path

from forerun.api.siblings import Profile
from forerun.backends.source import Source, read_stored
from forerun.common.errors import ForerunError, log
from forerun.drafters.own import has_mtp, only_drafts
from forerun.formats.gguf_hub import offered_drafter
from forerun.formats.gguf_variants import mtp_files
from forerun.formats.stores import StoredModel
from forerun.models.options import is_assistant
from forerun.models.pairs import assistant_for


def own_drafters(target: Source, chats: bool | None = None) -> Iterator[Source | str]:
    """Yields what is on disk, starting with a target that holds an MTP layer, and then any names to
    get from the hub. `chats` overrides what the target's files say of its chat template."""
    assistant = assistant_for(target.config)
    if (
        not (target.may_have_mtp or Profile(target).architecture == "gemma4")
        or target.graph_refusal
    ):
        return
    if has_mtp(target):
        yield target
    offered = target.gguf and offered_drafter(target.gguf.paths[0])
    files = dict([offered]) if offered and offered[1].is_file() else {}
    for name, file in (files | _beside(target)).items():
        try:
            draft = read_stored(StoredModel(name, "folder", file, 0))
            if only_drafts(draft) and _fits(target, draft):
                yield draft
        except ForerunError as error:
            log.warning(f"passing over a drafter beside the model: {error}")
    if offered and not files:
        yield offered[0]
    if assistant and (Profile(target).chats if chats is None else chats):
        yield assistant


def _beside(target: Source) -> dict[str, Path]:
    """A folder may hold the drafters of several models, so the nearest name comes first."""
    if target.ollama:
        return {f"{target.name}'s draft": target.ollama.draft} if target.ollama.draft else {}
    if not target.gguf:
        return {}
    path, sizes = target.gguf.paths[0], {}
    for file in path.parent.glob("*.gguf"):
        with contextlib.suppress(OSError):
            sizes[file.name] = file.stat().st_size
    own, names = f"mtp-{path.name}".lower(), mtp_files(sizes)
    names.sort(key=lambda name: -SequenceMatcher(None, name.lower(), own).ratio())
    return {str(path.parent / name): path.parent / name for name in names}


def _fits(target: Source, draft: Source) -> bool:
    if is_assistant(draft.config):
        width = draft.config.get("backbone_hidden_size")
        return not target.may_have_mtp and width == target.model_config.hidden_size
    return target.may_have_mtp and draft.model_config.hidden_size == target.model_config.hidden_size
