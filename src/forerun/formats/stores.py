"""Lists the models in the Hugging Face cache and in Ollama's and LM Studio's stores.

Only folders and manifests are read, and nothing asks the network.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from forerun.common.errors import ForerunError
from forerun.common.textfiles import read_json_object, read_text
from forerun.formats import ollama
from forerun.formats.gguf_hub import cached_ggufs
from forerun.formats.gguf_variants import variants_in
from forerun.formats.hub import Checkpoint, HubName, cached_checkpoint
from forerun.formats.ollama_layers import OllamaLayers


@dataclass(frozen=True)
class StoredModel:
    name: str  # what to pass as a model
    store: str
    path: Path  # a GGUF file, or a checkpoint's folder
    size: int  # of the weights' files
    is_gguf: bool = True
    ollama: OllamaLayers | None = None
    problem: str | None = None


def stored_models() -> list[StoredModel]:
    return [*_in_hub_cache(), *_in_ollama(), *_in_lm_studio()]


def models_in(folder: Path) -> list[StoredModel]:
    """Returns a folder's GGUF files, and the checkpoints in its subfolders."""
    found = list(_ggufs_in(folder, "folder"))
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir()):
            found += _checkpoint(str(path), "folder", path)
    return found


def _in_hub_cache() -> Iterator[StoredModel]:
    folders = []
    with contextlib.suppress(OSError):
        folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    for folder in folders:
        repository = folder.name.removeprefix("models--").replace("--", "/")
        with contextlib.suppress(ForerunError, OSError):
            if checkpoint := cached_checkpoint(HubName(repository)):
                yield from _checkpoint(repository, "hub", checkpoint.folder)
            for name, (path, variant) in sorted(cached_ggufs(repository).items()):
                yield StoredModel(name, "hub", path, variant.size)


def _in_ollama() -> Iterator[StoredModel]:
    for name, manifest in ollama.manifests().items():
        try:
            model = ollama.read_manifest(name, manifest)
            size = model.path.stat().st_size
        except (ForerunError, OSError) as error:
            yield StoredModel(name, "ollama", manifest, 0, problem=str(error))
        else:
            yield StoredModel(name, "ollama", model.path, size, ollama=model.layers)


def _in_lm_studio() -> Iterator[StoredModel]:
    homes = [Path(os.path.expanduser(path)) for path in ("~/.lmstudio", "~/.cache/lm-studio")]
    pointer = Path(os.path.expanduser("~/.lmstudio-home-pointer"))
    with contextlib.suppress(ForerunError):
        homes.insert(0, Path(read_text(pointer).strip()))
    folders = []
    for home in homes:
        with contextlib.suppress(ForerunError, ValueError):
            moved = read_json_object(home / "settings.json").get("downloadsFolder")
            folders.append(Path(os.path.expanduser(str(moved))))
        folders.append(home / "models")
    present = (folder for folder in folders if folder.is_absolute() and os.path.isdir(folder))
    for folder in {folder.resolve(): folder for folder in present}.values():
        # A moved folder may be a whole disk, so only <publisher>/<repository> is searched.
        with contextlib.suppress(OSError):
            for repository in sorted(folder.glob("*/*/")):
                yield from _ggufs_in(repository, "lmstudio")


def _ggufs_in(folder: Path, store: str) -> Iterator[StoredModel]:
    for variant in variants_in(folder):
        path = folder / variant.files[0]
        yield StoredModel(str(path), store, path, variant.size)


def _checkpoint(name: str, store: str, folder: Path) -> Iterator[StoredModel]:
    checkpoint = Checkpoint(name, folder, on_hub=False)
    with contextlib.suppress(ForerunError, OSError):
        if (folder / "config.json").is_file() and checkpoint.has_weights("model"):
            size = sum(path.stat().st_size for path in checkpoint.weight_files())
            yield StoredModel(name, store, folder, size, is_gguf=False)
