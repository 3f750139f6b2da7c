"""Finds the GGUF file that a model's name means: by path, in Ollama's store or on the hub."""

import os
from pathlib import Path

from forerun.common.errors import ForerunError, log
from forerun.formats import ollama
from forerun.formats.gguf_hub import Limits, find_gguf
from forerun.formats.gguf_variants import is_gguf, listed, variants_in
from forerun.formats.hub import Checkpoint, HubName, is_path
from forerun.formats.ollama_layers import OllamaLayers


def is_local(name: str) -> bool:
    """Returns whether the name is a path or Ollama's, and so has nothing to do with the hub."""
    return name.startswith(ollama.PREFIX) or os.path.lexists(os.path.expanduser(name))


def locate_gguf(
    name: str, revision: str | None, limits: Limits, update: bool = False
) -> tuple[Path, OllamaLayers | None] | None:
    """Returns the file and what Ollama keeps beside it, or None if the name means no GGUF file."""
    path, layers = Path(os.path.expanduser(name)), None
    if not is_local(name):
        if is_gguf(name) and (":" not in name or is_path(name)):
            raise _no_file(name)
        found = find_gguf(HubName.parse(name, revision), limits, update)
        return (found, None) if found else None
    if os.path.isdir(path):
        if not (found := _only_model_in(name, path)):
            return None
        path = found
    elif not os.path.lexists(path):
        model = ollama.find_ollama(name)
        path, layers = model.path, model.layers
        if model.has_messages:
            log.warning(f"chats do not start with the MESSAGE lines of {name}'s Modelfile")
    if revision is not None:
        raise ForerunError(f"{name} is on this machine, and has no revision: leave revision out")
    return path, layers


def _only_model_in(name: str, folder: Path) -> Path | None:
    held = variants_in(folder)
    if not held or Checkpoint(name, folder, on_hub=False).has_weights():
        return None
    if held[1:]:
        files = listed([each.files[0] for each in held])
        raise ForerunError(f"{name} holds several GGUF models: give the path of one of {files}")
    return folder / held[0].files[0]


def _no_file(name: str) -> ForerunError:
    *repository, file = name.split("/", 2)
    if repository[1:] and not (is_path(name) or os.path.isdir(repository[0])):
        return ForerunError(
            f"there is no file {name}: for one on the hub, write {'/'.join(repository)}:{file}"
        )
    return ForerunError(f"there is no file {name}: check the path, or run `forerun models`")
