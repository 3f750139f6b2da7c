"""Finds a model in Ollama's store, which is read in place."""

import contextlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from forerun.common.errors import ForerunError
from forerun.common.textfiles import read_json_object, read_text
from forerun.formats.gguf_variants import listed
from forerun.formats.ollama_layers import OllamaLayers

PREFIX = "ollama:"
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")

_DEFAULTS = ("registry.ollama.ai", "library")
_NAME = re.compile(
    r"(?:(?:(\w[\w.:-]{0,349})/)?(\w[\w-]{0,79})/)?(\w[\w.-]{0,79})(?::(\w[\w.-]{0,79}))?", re.ASCII
)
_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")


@dataclass(frozen=True)
class OllamaModel:
    path: Path  # of the GGUF file
    layers: OllamaLayers
    has_messages: bool  # its Modelfile starts every chat with some turns


def manifests() -> dict[str, Path]:
    """Returns the manifests of all models, by the names that `ollama list` shows."""
    found: dict[str, Path] = {}
    for store in _stores():
        with contextlib.suppress(OSError):
            for path in sorted(store.glob("manifests/*/*/*/*")):
                name = _shortest(*path.parts[-4:])
                if _NAME.fullmatch(name) and os.path.isfile(path):
                    found.setdefault(PREFIX + name, path)
    return found


def find_ollama(name: str) -> OllamaModel:
    """Finds ollama:[[registry/]namespace/]model[:tag], in any case, as Ollama does."""
    if not (parts := _NAME.fullmatch(own := name.removeprefix(PREFIX))):
        raise ForerunError(f"{name!r:.100} is no name of Ollama's: write ollama:NAME[:TAG]")
    host, namespace, model, tag = parts.groups()
    wanted = _shortest(host or _DEFAULTS[0], namespace or _DEFAULTS[1], model, tag or "latest")
    known = manifests()
    same = (path for each, path in known.items() if each.lower() == PREFIX + wanted.lower())
    if manifest := known.get(PREFIX + wanted) or next(same, None):
        return read_manifest(name, manifest)
    stem = PREFIX + wanted.lower().rpartition(":")[0] + ":"
    if others := [each for each in known if each.lower().startswith(stem)]:
        raise ForerunError(f"there is no {name}: run `ollama pull {own}`, or use {listed(others)}")
    for store in _stores():
        try:
            os.listdir(store / "manifests")
        except PermissionError:
            raise ForerunError(
                f"cannot look for {name} in {store}: get permission to read it, as by joining the "
                "group ollama"
            ) from None
        except OSError:
            continue
    raise ForerunError(
        f"there is no {name} in {' or '.join(map(str, _stores()))}: run `ollama pull {own}`, "
        "or set OLLAMA_MODELS"
    )


def read_manifest(name: str, manifest: Path) -> OllamaModel:
    again = f"run `ollama pull {name.removeprefix(PREFIX)}`"
    described = read_json_object(manifest)
    layers, config = described.get("layers") or [], described.get("config")
    if not (isinstance(layers, list) and all(isinstance(layer, dict) for layer in layers)):
        raise ForerunError(f"{manifest} is damaged: {again}")
    kinds = [str(layer.get("mediaType")).removeprefix(_MEDIA_TYPE) for layer in layers]
    digests = {kind: layer.get("digest") for kind, layer in zip(kinds, layers, strict=True)}

    if isinstance(config, dict):
        digests["config"] = config.get("digest")

    def blob(kind: str) -> Path:
        if not (digest := _DIGEST.fullmatch(str(digests[kind]))):
            raise ForerunError(f"{manifest} is damaged: {again}")
        path = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
        if not os.path.isfile(path):
            raise ForerunError(f"{name} lacks its {kind} layer, {path}: {again}")
        return path

    def text(*choices: str) -> str | None:
        return next((read_text(blob(kind)) for kind in choices if kind in digests), None)

    if "adapter" in digests:
        raise ForerunError(
            f"{name} has a LoRA adapter, which Forerun cannot apply to a GGUF file: merge it into "
            "its base, as with llama-export-lora"
        )
    if kinds.count("model") != 1:
        what = "is not stored as one GGUF file" if layers else "has no weights on this machine"
        raise ForerunError(f"{name} {what}: choose a tag that is a GGUF download")
    params = read_json_object(blob("params")) if "params" in digests else {}
    renderer = read_json_object(blob("config")).get("renderer") if "config" in digests else None
    draft = None
    with contextlib.suppress(ForerunError):  # the model runs without it
        draft = blob("draft") if "draft" in digests else None
    own = OllamaLayers(
        params, text("system"), text("template", "prompt"), str(renderer or "") or None, draft
    )
    return OllamaModel(blob("model"), own, "messages" in digests)


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen))]
    own = Path(os.path.expanduser("~/.ollama/models"))
    return [own, SERVICE_STORE] if sys.platform == "linux" else [own]


def _shortest(host: str, namespace: str, model: str, tag: str) -> str:
    parts = [host, namespace, f"{model}:{tag}"]
    if host.lower() == _DEFAULTS[0]:
        del parts[: 2 if namespace.lower() == _DEFAULTS[1] else 1]
    return "/".join(parts)
