"""Finds the GGUF file that owner/repo:TAG means, in the Hugging Face cache or on the hub."""

import contextlib
import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import huggingface_hub as hub
from huggingface_hub import constants

from forerun.common.errors import ForerunError, MachineError, log
from forerun.formats import dflash, gguf_variants
from forerun.formats.config import UnsupportedModelError
from forerun.formats.gguf_variants import DEFAULT_TAG, Variant, is_gguf, variants_in
from forerun.formats.hub import (
    BUSY,
    BusyError,
    HubName,
    UnreachableError,
    cached_checkpoint,
    explained,
    fetch,
)
from forerun.formats.hub_cache import repository_folder, snapshot, snapshots

_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Limits:
    """What a file must meet to be worth its download."""

    memory: int  # the bytes that are available
    overhead: int  # the bytes that a model needs beyond its file's
    architectures: Collection[str]


@dataclass(frozen=True)
class _Listing:
    commit: str
    sizes: dict[str, int]
    architecture: object = None


def find_gguf(name: HubName, limits: Limits, update: bool = False) -> Path | None:
    """Returns the file or its first part, fetched if need be. A cached one is used without asking
    the hub, unless `update` is set. Returns None if an id without a tag is no GGUF repository."""
    checkpoint = cached_checkpoint(name)
    has_checkpoint = checkpoint is not None and checkpoint.has_weights()
    if has_checkpoint and name.tag is None:
        return None
    if not update and (path := _cached(name)):
        return path
    try:
        listing = _listing(name, update)
    except ForerunError as error:
        if not update and (path := _nearest_cached(name)):
            log.warning(f"using {path.name} from the cache, since the hub gave no list of files")
            return path
        # A checkpoint needs no listing, and finding one explains any other failure.
        if name.tag is None and (
            checkpoint or not isinstance(error, (UnreachableError, BusyError))
        ):
            return None
        raise
    offered = gguf_variants.variants(listing.sizes, name.tag)
    if name.tag is None and (not offered or any(map(_is_checkpoint, listing.sizes))):
        return None
    if not offered:
        raise ForerunError(f"{name.repository} has no GGUF model: leave out :{name.tag}")
    variant = gguf_variants.choose(name.repository, offered, name.tag)
    folder = repository_folder(name.repository) / "snapshots" / listing.commit
    if not all((folder / file).is_file() for file in variant.files):
        _check(name.repository, variant, offered, listing.architecture, limits)
        log.warning(
            f"downloading {name.repository}:{variant.tag(offered)} ({variant.size / 1e9:.2f} GB)"
        )
        for file in variant.files:
            if not fetch(name.repository, file, listing.commit, progress=True):
                raise ForerunError(f"{name.repository} lacks {file}: choose another tag")
    # This points the branch at the commit, for other programs, now that the files are whole.
    if not has_checkpoint:
        fetch(name.repository, variant.files[0], name.revision)
    with contextlib.suppress(OSError):  # a read-only cache only means asking again
        _record(name).parent.mkdir(exist_ok=True)
        _record(name).write_text(f"{listing.commit}/{variant.files[0]}", "utf-8")
        if drafters := gguf_variants.mtp_files(listing.sizes):
            _drafter_record(folder).parent.mkdir(exist_ok=True)
            _drafter_record(folder).write_text(f"{name.repository}:{drafters[0]}", "utf-8")
    return folder / variant.files[0]


def offered_drafter(path: Path) -> tuple[str, Path] | None:
    """Returns the name and the place of a drafter that this cached file's repository also has."""
    for folder in (each for each in path.parents if each.parent.name == "snapshots"):
        with contextlib.suppress(OSError, ValueError):
            name = _drafter_record(folder).read_text("utf-8")
            return f"{name}@{folder.name}", folder / name.partition(":")[2]
    return None


def _drafter_record(folder: Path) -> Path:
    return folder.parents[1] / ".forerun_drafters" / folder.name


def cached_ggufs(repository: str) -> dict[str, tuple[Path, Variant]]:
    """Returns the whole GGUF models in a repository's cache, each by a name that finds it."""
    found, seen = {}, set()
    main = snapshot(repository)
    for folder in sorted(snapshots(repository), key=lambda folder: folder != main):
        held = variants_in(folder, nested=True)
        for variant in (each for each in held if each.is_whole):
            path, name = folder / variant.files[0], HubName(repository, tag=variant.tag(held))
            usual = _cached(name)
            pin = "" if usual and usual.resolve() == path.resolve() else f"@{folder.name}"
            if path.resolve() not in seen:
                seen.add(path.resolve())
                found[f"{repository}:{name.tag}{pin}"] = path, variant
    return found


def _is_checkpoint(file: str) -> bool:
    return file in ("model.safetensors", "model.safetensors.index.json", "adapter_config.json")


def _listing(name: HubName, update: bool) -> _Listing:
    from huggingface_hub import errors

    try:
        info = hub.HfApi().model_info(
            name.repository,
            revision=name.revision,
            files_metadata=True,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        sizes = {each.rfilename: int(each.size or 0) for each in info.siblings or ()}
        sizes = {file: size for file, size in sizes.items() if _is_plain(file)}
        # The hub describes one of the files, so that says nothing where some are drafting heads.
        models = {file for each in gguf_variants.variants(sizes) for file in each.files}
        alike = all(file in models or "mmproj" in file for file in filter(is_gguf, sizes))
        architecture = (info.gguf or {}).get("architecture") if alike else None
        listing = _Listing(str(info.sha), sizes, None if architecture == "clip" else architecture)
    except Exception as error:  # the client raises its transport's errors as well as its own
        if type(error) is not errors.HfHubHTTPError or error.response.status_code in BUSY:
            raise explained(name.repository, name.revision, error, update) from error
        listing = _listing_by_name(name, error.response.status_code)
    if not _COMMIT.fullmatch(listing.commit):
        raise UnreachableError(f"the hub names no commit of {name.repository}: check HF_ENDPOINT")
    return listing


def _listing_by_name(name: HubName, status: int) -> _Listing:
    """Asks for the files one by one, since a mirror may serve no listing."""
    if not (name.tag and is_gguf(name.tag) and _is_plain(name.tag)):
        raise ForerunError(
            f"the hub answered {status} when asked for the files of {name.repository}: check the "
            f"name, or name the file, as in {name.repository}:FILE.gguf"
        )
    sizes = {}
    for file in gguf_variants.parts_of(name.tag):
        url = hub.hf_hub_url(name.repository, file, revision=name.revision)
        try:
            metadata = hub.get_hf_file_metadata(url)
        except Exception as error:
            raise explained(f"{name.repository}:{file}", name.revision, error) from error
        sizes[file] = metadata.size or 0
    return _Listing(str(metadata.commit_hash), sizes)


def _is_plain(file: str) -> bool:
    leaves = {"", ".", ".."} & {*re.split(r"[/\\]", file)} or PureWindowsPath(file).drive
    return file.isprintable() and not leaves


def _check(
    repository: str, variant: Variant, offered: list[Variant], architecture: object, limits: Limits
) -> None:
    """Refuses a file that would not run, and names one that would."""
    name = f"{repository}:{variant.tag(offered)}"
    if isinstance(architecture, str) and architecture not in limits.architectures:
        raise UnsupportedModelError(
            f"{name} has the architecture {architecture!r:.60}; "
            f"Forerun runs GGUF files of {', '.join(limits.architectures)}"
        )
    file = Path(variant.files[0]).name  # a model's own name may mention a drafter
    if architecture == dflash.ARCHITECTURE or gguf_variants.DFLASH_FILE.match(file):
        dflash.refuse_kin(name, dflash.kin_among([file]))
    if not variant.is_whole:
        raise ForerunError(f"the hub lacks some parts of {name}: choose another tag")

    def needs(each: Variant) -> str:
        return f"{(each.size + limits.overhead) / 1e9:.1f} GB"

    usable = sorted((v for v in offered if v.is_supported and v.is_whole), key=lambda v: v.size)
    fitting = [each for each in usable if each.size + limits.overhead <= limits.memory]
    if fitting:
        best = fitting[0 if variant.is_refused else -1]  # the refused mixes are the smallest
        remedy = f"{repository}:{best.tag(offered)} would fit, in {needs(best)}"
    elif usable:
        remedy = f"even {usable[0].tag(offered)} needs {needs(usable[0])}: choose a smaller model"
    else:
        remedy = "choose another repository"
    if variant.is_refused:
        raise UnsupportedModelError(f"Forerun has no kernels for the weights of {name}: {remedy}")
    if variant.size + limits.overhead > limits.memory:
        raise MachineError(
            f"{name} needs {needs(variant)} of memory and {limits.memory / 1e9:.1f} GB is "
            f"available: {remedy}"
        )


def _cached(name: HubName) -> Path | None:
    """Returns a cached file that is surely the one meant."""
    if name.tag and (folder := snapshot(name.repository, name.revision)):
        found = gguf_variants.tagged(variants_in(folder, nested=True), name.tag)
        if len(found) == 1 and found[0].is_whole:
            return folder / found[0].files[0]
    with contextlib.suppress(OSError, ValueError):
        commit, _, file = _record(name).read_text("utf-8").partition("/")
        for folder in (
            snapshot(name.repository, name.revision),
            repository_folder(name.repository) / "snapshots" / commit,
        ):
            if folder and all((folder / part).is_file() for part in gguf_variants.parts_of(file)):
                return folder / file
    return None


def _nearest_cached(name: HubName) -> Path | None:
    """Returns what the name would mean if the repository had only the cached files."""
    folder = snapshot(name.repository, name.revision)
    if folder and (held := [each for each in variants_in(folder, nested=True) if each.is_whole]):
        with contextlib.suppress(ForerunError):
            return folder / gguf_variants.choose(name.repository, held, name.tag).files[0]
    return _cached(replace(name, tag=DEFAULT_TAG)) if name.tag is None else None


def _record(name: HubName) -> Path:
    """Returns where the file that a name meant is noted. Without that, a name would lose its file
    when another download moved the branch, and a loose tag would need the hub every time."""
    key = f"{name.revision}:{(name.tag or '').upper()}".encode(errors="replace")
    return repository_folder(name.repository) / ".forerun_tags" / hashlib.sha256(key).hexdigest()
