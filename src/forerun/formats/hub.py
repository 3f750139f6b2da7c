"""Finds a checkpoint's files: in a folder, in the Hugging Face cache, or on the hub.

Files are fetched by name, as transformers does, since a mirror may serve no listing.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub as hub

from forerun.common.errors import ForerunError, first_line, log
from forerun.common.textfiles import read_json_object
from forerun.formats.hub_cache import snapshot, snapshots

ADAPTER_CONFIG = "adapter_config.json"
BUSY = (429, 500, 502, 503, 504)  # statuses that say nothing about the name

# The names that the weights file may have, for each kind of checkpoint.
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
_ANCHORS = ("config.json", ADAPTER_CONFIG, "tokenizer.json")  # a usable repository has one of them


def is_path(name: str) -> bool:
    """Returns whether the name can only be a path, as Unix or Windows spells one."""
    return bool(re.match(r"[/.~]|[A-Za-z]:[/\\]|[^:@]*\\", name))


class BusyError(ForerunError):
    pass


class UnreachableError(ForerunError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder. For a hub model it holds one commit, whose files are fetched on demand."""

    name: str
    folder: Path
    on_hub: bool

    def has_weights(self, *kinds: str) -> bool:
        """Returns whether weights of one of these kinds (by default, any) are on disk."""
        return any(self._whole(stem) for kind in kinds or _WEIGHTS for stem in _WEIGHTS[kind])

    def file(self, name: str, needed: bool = True) -> Path | None:
        """Returns the path of a small file, fetched if need be, or None if there is no such file.

        Another program may have cached only some files, so a file counts as absent only once the
        hub has said so, or if it is not `needed` and the hub cannot be reached.
        """
        path = self.folder / name
        if self.on_hub and not (path.is_file() or self._known_absent(name)):
            try:
                found = fetch(self.name, name, self.folder.name)
            except UnreachableError as error:
                if not needed:
                    return None
                raise ForerunError(
                    f"{self.name} is in the cache without {name}, and the hub cannot be reached to "
                    f"fetch it or to learn that there is none ({error.__cause__!s:.100}): connect "
                    f"once, or give the folder {self.folder} to use it as it is"
                ) from None
            if not found:
                self._record_absence(name)
        return path if path.is_file() else None

    def weight_files(self, kind: str = "model") -> list[Path]:
        stems = _WEIGHTS[kind]
        if self.on_hub and not self.has_weights(kind):
            size = self._download_size(stems[0])
            log.warning(f"downloading {self.name}" + (f" ({size / 1e9:.2f} GB)" if size else ""))
            any(map(self._fetch_weights, stems))
        if stem := next(filter(self._whole, stems), None):
            return [self.folder / name for name in self._file_names(stem)]
        raise ForerunError(
            f"{self.name} has no {self._missing(stems[0])[0]}: "
            "Forerun needs whole safetensors weights"
        )

    def _download_size(self, stem: str) -> int | None:
        with contextlib.suppress(Exception):  # the download will say what is wrong
            url = hub.hf_hub_url(self.name, stem, revision=self.folder.name)
            return hub.get_hf_file_metadata(url).size
        with contextlib.suppress(ForerunError, LookupError, TypeError, ValueError):
            if index := fetch(self.name, stem + _INDEX, self.folder.name):
                return int(read_json_object(index)["metadata"]["total_size"])
        return None

    def _fetch_weights(self, stem: str) -> bool:
        get = partial(fetch, self.name, revision=self.folder.name)
        if not get(stem, progress=True) and get(stem + _INDEX):
            all(get(name, progress=True) for name in self._missing(stem))
        return self._whole(stem)

    def _known_absent(self, name: str) -> bool:
        commit = self.folder.name
        # The hub client returns a truthy marker for a file that it knows to be absent.
        if self._absence(name).exists() or hub.try_to_load_from_cache(
            self.name, name, revision=commit
        ):
            return True
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            return all(f.path != name for f in hub.get_cached_repo_tree(self.name, revision=commit))
        return (self.folder / ".gitattributes").exists()  # only a whole download brings this

    def _record_absence(self, name: str) -> None:
        """Records that the commit lacks this file. The hub client ignores a mirror's bare 404."""
        # A mirror that has moved on to a later commit answers 404 for every file.
        held = next(anchor for anchor in _ANCHORS if (self.folder / anchor).is_file())
        if not fetch(self.name, held, self.folder.name):
            raise ForerunError(
                f"the hub no longer serves the cached commit of {self.name}, which lacks {name}: "
                f"run `hf download {self.name}`"
            )
        with contextlib.suppress(OSError):  # a read-only cache only means asking again
            self._absence(name).parent.mkdir(parents=True, exist_ok=True)
            self._absence(name).touch()

    def _absence(self, name: str) -> Path:
        return self.folder.parents[1] / ".forerun_absent" / self.folder.name / name

    def _whole(self, stem: str) -> bool:
        return not self._missing(stem)

    def _missing(self, stem: str) -> list[str]:
        return [name for name in self._file_names(stem) if not (self.folder / name).is_file()]

    def _file_names(self, stem: str) -> list[str]:
        index = self.folder / (stem + _INDEX)
        if (self.folder / stem).is_file() or not index.is_file():
            return [stem]
        shards = read_json_object(index).get("weight_map")
        if isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values()):
            names = sorted(set(shards.values()))
            if all(name == Path(name).name for name in names):
                return names
        raise ForerunError(f"{index} should map tensors to files in its own folder")


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str = "main"
    tag: str | None = None  # names one of the repository's GGUF files

    @classmethod
    def parse(cls, name: str, revision: str | None = None) -> "HubName":
        """Parses an id, which :TAG and @REVISION may follow in either order."""
        if not name:
            raise ForerunError("the model's name is empty: give a Hugging Face id or a path")
        repository, *rest = re.split("([:@])", name.removeprefix("hf.co/"))  # as Ollama has it
        named = dict(zip(rest[::2], rest[1::2], strict=True))
        if is_path(name.removeprefix("hf.co/")) or repository.count("/") > 1:
            raise ForerunError(f"there is no folder {name[:1000]}")
        if 2 * len(named) < len(rest) or named.get(":") == "":
            raise ForerunError(f"{name!r:.200} should be ID, ID:TAG or ID:TAG@REVISION")
        if ":" in named and "/" not in repository:
            raise ForerunError(
                f"{name!r:.200} names no owner: write OWNER/REPOSITORY:TAG for a model on the hub, "
                f"or ollama:{name[:200]} for one of Ollama's"
            )
        if "@" in named and revision not in (None, named["@"]):
            raise ForerunError(f"{name} names a revision already: leave revision out")
        revision = named.get("@", "main" if revision is None else revision)
        if not (isinstance(revision, str) and revision) or ".." in revision or revision[0] == "/":
            raise ForerunError(
                f"revision must be a branch, a tag or a commit, not {revision!r:.60}"
            )
        return cls(repository, revision, named.get(":"))


def locate(name: str, revision: str | None = None) -> Checkpoint:
    """Finds a folder, an id or ID@REVISION. Cached weights are used without asking the hub."""
    path = Path(name).expanduser()
    try:
        is_folder, is_file = path.is_dir(), path.is_file()
    except OSError as error:
        raise ForerunError(f"cannot read {name[:200]}: {error.strerror}") from None
    if is_folder and name:
        if revision is not None:
            raise ForerunError(f"{name} is a folder, which has no revision: leave revision out")
        return Checkpoint(name, path, on_hub=False)
    if is_file:
        raise ForerunError(f"{name} is a file: give the folder that holds config.json")
    parsed = HubName.parse(name, revision)
    if parsed.tag:
        raise ForerunError(f"{name} names a GGUF file: here, give an id that has config.json")
    cached = cached_checkpoint(parsed)
    if cached and cached.has_weights():
        return cached
    try:
        return locate_on_hub(parsed)
    except UnreachableError:
        if cached:
            return cached
        raise


def locate_on_hub(name: HubName) -> Checkpoint:
    return Checkpoint(name.repository, _anchor(name).parent, on_hub=True)


def cached_checkpoint(name: HubName) -> Checkpoint | None:
    if folder := snapshot(name.repository, name.revision):
        is_usable = any((folder / anchor).is_file() for anchor in _ANCHORS)
        return Checkpoint(name.repository, folder, on_hub=True) if is_usable else None
    if not snapshots(name.repository):
        try:
            hub.hf_hub_url(name.repository, _ANCHORS[0])  # which validates the id
        except ValueError:
            raise ForerunError(
                f"{name.repository!r:.200} is neither a folder nor a Hugging Face id"
            ) from None
    return None


@contextlib.contextmanager
def newest_commit(name: HubName) -> Iterator[str]:
    """Yields the revision's commit on the hub, and moves the cache's branch to it afterwards."""
    for anchor in _ANCHORS:
        try:
            url = hub.hf_hub_url(name.repository, anchor, revision=name.revision)
            commit = hub.get_hf_file_metadata(url).commit_hash
        except Exception as error:
            if _is_absent(error):
                continue
            raise explained(name.repository, name.revision, error, updating=True) from error
        yield commit or name.revision
        fetch(name.repository, anchor, name.revision)
        return
    raise _no_anchor(name)


def _anchor(name: HubName) -> Path:
    found = (fetch(name.repository, file, name.revision) for file in _ANCHORS)
    if anchor := next(filter(None, found), None):
        return anchor
    raise _no_anchor(name)


def _no_anchor(name: HubName) -> ForerunError:
    which = "" if name.revision == "main" else f"the revision {name.revision!r:.60} of "
    return ForerunError(
        f"the hub has no config.json for {which}{name.repository}: check the name, or write "
        f"{name.repository}:FILE.gguf for a GGUF file"
    )


def fetch(name: str, file: str, revision: str, progress: bool = False) -> Path | None:
    """Downloads a file and returns its path, or None if the repository has no such file."""
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        # This fails at once with no network, where a download would try again for half a minute.
        with contextlib.suppress(errors.HfHubHTTPError):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision))
        with contextlib.nullcontext() if progress else disable_progress_bars():
            return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as raised:  # the client raises its transport's errors as well as its own
        wrapped = isinstance(raised, errors.LocalEntryNotFoundError) and raised.__cause__
        error = wrapped or raised
        if _is_absent(error):
            return None
        raise explained(name, revision, error) from error


def _is_absent(error: BaseException) -> bool:
    from huggingface_hub import errors

    not_found = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
    no_repo = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return not_found and not no_repo


def explained(
    name: str, revision: str, error: BaseException, updating: bool = False
) -> ForerunError:
    """Turns an error of the hub's client into ours."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return ForerunError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login`"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return ForerunError(
            f"{name} is neither a folder nor a model on the hub: check the name, "
            "or run `hf auth login` if it is private"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ForerunError(f"{name} has no branch, tag or commit {revision!r:.60}")
    if isinstance(error, errors.HfHubHTTPError) and (status := error.response.status_code) in BUSY:
        return BusyError(f"the hub answered {status} for {name}: try again later")
    if isinstance(error, errors.HfHubHTTPError):
        return ForerunError(
            f"the hub answered {error.response.status_code} for {name}: check the name, "
            "and `hf auth login` if the model is restricted"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return ForerunError(
            f"cannot store {name} in the Hugging Face cache ({error.strerror}); see HF_HOME"
        )
    if updating:
        return UnreachableError(
            f"the hub cannot be reached for {name} ({first_line(error)}): connect to the network"
        )
    return UnreachableError(
        f"{name} is not whole in the cache and the hub cannot be reached ({first_line(error)}): "
        "connect to the network, or give a folder"
    )
