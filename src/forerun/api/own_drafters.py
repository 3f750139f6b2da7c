"""Finds the drafters that were published with a target, which `--draft auto` takes first."""

import contextlib
import os
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from pathlib import Path

from forerun.api.profiles import Profile
from forerun.backends.source import Source, read_stored
from forerun.common.errors import ForerunError, log
from forerun.drafters.own import has_mtp, only_drafts
from forerun.formats import dflash
from forerun.formats.gguf import peek_architecture
from forerun.formats.gguf_hub import offered_drafter
from forerun.formats.gguf_variants import mtp_files
from forerun.formats.stores import StoredModel
from forerun.models.dflash_config import read_dflash
from forerun.models.dflash_pairs import dflash_for_gguf, dflash_for_id
from forerun.models.options import is_assistant
from forerun.models.pairs import assistant_for


def own_drafters(target: Source, chats: bool | None = None) -> Iterator[Source | str]:
    """Yields MTP layers and assistants, and then DFlash drafters: of each first what is on disk,
    and then any names to get from the hub. `chats` overrides what the target's files say of its
    chat template."""
    if target.graph_refusal:
        return
    if target.may_have_mtp or Profile(target).architecture == "gemma4":
        yield from _shipped(target, chats)
    if chats is None:  # the table's checkpoints all have a template
        chats = not target.gguf or Profile(target).has_template
    if chats:  # which is what DFlash is trained on
        yield from _fitting(target, _beside(target, "dflash", _dflash_files), _fits_as_dflash)
        yield from filter(None, [published_dflash(target)])


def published_dflash(target: Source) -> str | None:
    if target.gguf:
        return dflash_for_gguf(str(target.gguf.metadata.get("general.name")))
    return None if target.adapter else dflash_for_id(target.name)


def _shipped(target: Source, chats: bool | None) -> Iterator[Source | str]:
    if has_mtp(target):
        yield target
    offered = target.gguf and offered_drafter(target.gguf.paths[0])
    files = dict([offered]) if offered and offered[1].is_file() else {}
    yield from _fitting(target, files | _beside(target, "mtp", _mtp_files), _fits)
    if offered and not files:
        yield offered[0]
    assistant = assistant_for(target.config)
    if assistant and (Profile(target).chats if chats is None else chats):
        yield assistant


def _fitting(
    target: Source, files: dict[str, Path], fits: Callable[[Source, Source], bool]
) -> Iterator[Source]:
    for name, file in files.items():
        try:
            draft = read_stored(StoredModel(name, "folder", file, 0))
            if only_drafts(draft) and fits(target, draft):
                yield draft
        except ForerunError as error:
            log.warning(f"passing over a drafter beside the model: {error}")


def _beside(target: Source, kind: str, pick: Callable[[list[Path]], list[Path]]) -> dict[str, Path]:
    """Returns the drafters' files beside the target's, by name.

    A folder may hold the drafters of several models, so the nearest name comes first.
    """
    if target.ollama:
        file = target.ollama.draft
        is_of_kind = file and _holds_dflash(file) == (kind == "dflash")
        return {f"{target.name}'s draft": file} if file and is_of_kind else {}
    if not target.gguf:
        return {}
    path = target.gguf.paths[0]
    own, files = f"{kind}-{path.name}".lower(), pick(sorted(path.parent.glob("*.gguf")))
    files.sort(key=lambda file: -SequenceMatcher(None, file.name.lower(), own).ratio())
    return {str(file): file for file in files}


def _mtp_files(files: list[Path]) -> list[Path]:
    sizes = {}
    for file in files:
        with contextlib.suppress(OSError):
            sizes[file.name] = file.stat().st_size
    return [files[0].with_name(name) for name in mtp_files(sizes)]


def _dflash_files(files: list[Path]) -> list[Path]:
    return list(filter(_holds_dflash, files))


def _holds_dflash(file: Path) -> bool:
    """Looks inside the file, since publishers name these files in several ways."""
    # Opening a pipe would wait for ever.
    return os.path.isfile(file) and peek_architecture(file) == dflash.ARCHITECTURE


def _fits_as_dflash(target: Source, draft: Source) -> bool:
    try:
        read_dflash(draft.config, target.model_config)
    except ForerunError:
        return False
    return True


def _fits(target: Source, draft: Source) -> bool:
    if is_assistant(draft.config):
        width = draft.config.get("backbone_hidden_size")
        return not target.may_have_mtp and width == target.model_config.hidden_size
    both_have_mtp = target.may_have_mtp and draft.may_have_mtp
    return both_have_mtp and draft.model_config.hidden_size == target.model_config.hidden_size
