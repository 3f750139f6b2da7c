"""Finds a checkpoint's files: in a folder, in the Hugging Face cache, or on the hub."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError, first_line, log
from forerun.textfiles import read_json_object

ADAPTER_CONFIG = "adapter_config.json"

# Where each kind of checkpoint may keep its weights.
_WEIGHTS = {
    "model": ["model.safetensors"],
    "head": [
        "model.safetensors",
        "medusa_lm_head.safetensors",
        "medusa_lm_head.pt",
        "pytorch_model.bin",
    ],
    "adapter": ["adapter_model.safetensors"],
}
_INDEX = ".index.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "merges.txt",
    *(name + _INDEX for name in _WEIGHTS["head"]),
    ADAPTER_CONFIG,
    *_TOKENIZERS,
)


@dataclass(frozen=True)
class Checkpoint:
    """A folder that holds the small files. A hub model's weights are fetched when asked for."""

    name: str
    folder: Path
    on_hub: bool

    @property
    def has_weights(self) -> bool:
        return any(not self._missing(stem) for stems in _WEIGHTS.values() for stem in stems)

    def find_tokenizer(self) -> bool:
        """Another program may have cached the weights alone."""
        if self.on_hub and not self._has_tokenizer():
            with contextlib.suppress(ForerunError):
                _download(self.name, list(_SMALL_FILES), revision=self.folder.name, quiet=True)
        return self._has_tokenizer()

    def weight_files(self, kind: str = "model") -> list[Path]:
        stems = sorted(_WEIGHTS[kind], key=lambda stem: bool(self._missing(stem)))
        if self.on_hub and self._missing(stems[0]):
            log.warning(f"downloading {self.name}")
        for stem in stems:
            if self.on_hub and self._missing(stem):
                _download(self.name, self._missing(stem), revision=self.folder.name)
            if not self._missing(stem):
                return [self.folder / name for name in self._file_names(stem)]
        raise ForerunError(
            f"{self.name} has no {self._missing(stems[0])[0]}: "
            "Forerun needs whole safetensors weights"
        )

    def _has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZERS)

    def _missing(self, stem: str) -> list[str]:
        return [name for name in self._file_names(stem) if not (self.folder / name).is_file()]

    def _file_names(self, stem: str) -> list[str]:
        index = self.folder / (stem + _INDEX)
        if (self.folder / stem).is_file() or not index.is_file():
            return [stem]
        shards = read_json_object(index).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and name == Path(name).name for name in shards.values()
        ):
            raise ForerunError(f"{index} should map tensors to files in its own folder")
        return sorted(set(shards.values()))


def locate(name: str) -> Checkpoint:
    """A whole copy in the cache is used as it is, so that starting needs no network."""
    if not name:
        raise ForerunError("the model's name is empty: give a Hugging Face id or a folder")
    path = Path(name).expanduser()
    try:
        is_folder, is_file = path.is_dir(), path.is_file()
    except OSError as error:
        raise ForerunError(f"cannot read {name[:200]}: {error.strerror}") from None
    if is_folder:
        return Checkpoint(name, path, on_hub=False)
    if is_file:
        raise ForerunError(f"{name} is a file: give the folder that holds config.json")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ForerunError(f"there is no folder {name}")
    cached = _cached(name)
    if cached and cached.has_weights:
        return cached
    return Checkpoint(name, _download(name, list(_SMALL_FILES), quiet=True), on_hub=True)


def _cached(name: str) -> Checkpoint | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, file) for file in ("config.json", ADAPTER_CONFIG)]
    except ValueError:
        raise ForerunError(f"{name!r} is neither a folder nor a Hugging Face id") from None
    return next((Checkpoint(name, Path(f).parent, True) for f in found if isinstance(f, str)), None)


def _download(
    name: str, files: list[str], revision: str | None = None, quiet: bool = False
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    silence = quiet and not are_progress_bars_disabled()
    if silence:
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except Exception as error:  # the client raises its transport's errors as well as its own
        raise ForerunError(_explain(name, error)) from error
    finally:
        if silence:
            enable_progress_bars()


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login`"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a folder nor a model on the hub: check the name, "
            "or run `hf auth login` if it is private"
        )
    if isinstance(error, errors.HfHubHTTPError):
        return (
            f"the hub answered {error.response.status_code} for {name}: check the name, "
            "and `hf auth login` if the model is restricted"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"cannot store {name} in the Hugging Face cache ({error.strerror}); see HF_HOME"
    return (
        f"{name} is not in the cache and the hub cannot be reached ({first_line(error)}): "
        "connect to the network, or give a folder"
    )
