"""Tells GGUF files apart by their names, and finds the one that a tag such as Q4_K_M means."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from forerun.common.errors import ForerunError
from forerun.formats.gguf import MAX_PARTS, PART

DEFAULT_TAG = "Q4_K_M"

# Projectors and drafting heads. A model's own name may mention the latter.
_COMPANION = re.compile(r"mmproj|^(mtp|dflash2?|dspark|eagle3)-", re.IGNORECASE)
DFLASH_FILE = re.compile(r"(dflash2?|dspark)-", re.IGNORECASE)  # or one of its kin
_CALIBRATION = re.compile(r"(^|[-._])imatrix(_[a-z]+)?\.gguf$", re.IGNORECASE)
_MIX = re.compile(r"(?<![^-._/])(UD-)?([IT]?Q\d(_[A-Z0-9]+)+|(B?FP?|MXFP|NVFP)\d+(_MOE)?)(?=[-./])")
# Mixes that hold a type that we have no kernels for, and those that surely hold none. Of the rest,
# such as unsloth's UD-Q2_K_XL, only the tensors can tell.
_REFUSED = re.compile(r"(UD-)?(IQ[123]_.*|TQ.*|Q1_.*|NVFP4.*|IQ\d_K.*|Q4_0_\d_\d|.*_R\d+)")
_SUPPORTED = re.compile(
    r"B?FP?16|FP?32|Q8_0|Q[45]_[01]|Q[2-6]_K(_[SML])?|UD-Q[4-8]_K_XL|IQ4_(NL|XS)|MXFP4(_MOE)?"
)
_MOST_LISTED = 40


@dataclass(frozen=True)
class Variant:
    """One model in one mix of weight types: a file, or the parts of a split file."""

    files: tuple[str, ...]  # relative to the repository or folder
    size: int  # of those that are there
    is_whole: bool

    @property
    def mix(self) -> str:
        """The mix that the name states, such as Q4_K_M, or ""."""
        return ["", *(found[0] for found in _MIX.finditer(self.files[0].upper()))][-1]

    @property
    def is_refused(self) -> bool:
        return bool(_REFUSED.fullmatch(self.mix))

    @property
    def is_supported(self) -> bool:
        return bool(_SUPPORTED.fullmatch(self.mix))

    def tag(self, among: Sequence["Variant"]) -> str:
        """Returns a tag that means only this variant."""
        is_model = not _COMPANION.search(PurePosixPath(self.files[0]).name)
        is_alone = self.mix and is_model and tagged(among, self.mix) == [self]
        return self.mix if is_alone else self.files[0]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def mtp_files(sizes: Mapping[str, int]) -> list[str]:
    """Returns the files that hold an MTP layer or an assistant alone, the smallest first."""
    own = (
        file
        for file in sizes
        if is_gguf(file) and PurePosixPath(file).name.lower().startswith("mtp-")
    )
    usable = (file for file in own if not Variant((file,), sizes[file], True).is_refused)
    return sorted(usable, key=lambda file: (sizes[file], file))


def variants(sizes: Mapping[str, int], named: str | None = None) -> list[Variant]:
    """Groups files, given by their relative paths, into the models that they hold. A drafter's file
    counts only if it is `named`."""
    groups: dict[tuple[str, int], list[str]] = {}
    for file in sorted(filter(is_gguf, sizes)):
        name = PurePosixPath(file).name
        if (file == named and (mtp_files({file: 0}) or DFLASH_FILE.match(name))) or not (
            _COMPANION.search(name) or (_CALIBRATION.search(name) and not _MIX.search(name.upper()))
        ):
            part = PART.fullmatch(file)
            key = (part["stem"], int(part["count"])) if part else (file[: -len(".gguf")], 0)
            groups.setdefault(key, []).append(file)
    found: dict[str, Variant] = {}
    for (stem, _), present in sorted(groups.items()):
        files = parts_of(present[0])
        variant = Variant(files, sum(map(sizes.__getitem__, present)), {*files} <= {*present})
        if not (stem in found and found[stem].is_whole):  # some come both in one file and split
            found[stem] = variant
    return list(found.values())


def parts_of(file: str) -> tuple[str, ...]:
    part = PART.fullmatch(file)
    if not part or not 1 <= (count := int(part["count"])) <= MAX_PARTS:
        return (file,)
    return tuple(f"{part['stem']}-{n + 1:05}{file[part.end('number') :]}" for n in range(count))


def variants_in(folder: Path, nested: bool = False) -> list[Variant]:
    sizes = {}
    with contextlib.suppress(OSError):
        for path in folder.rglob("*") if nested else folder.iterdir():
            with contextlib.suppress(OSError):
                if is_gguf(path.name) and path.is_file() and not path.name.startswith("."):
                    sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
    return variants(sizes)


def tagged(among: Sequence[Variant], tag: str) -> list[Variant]:
    """Returns the variants whose mix or file is exactly `tag`, in any case."""
    return [each for each in among if tag.upper() in (each.mix, each.files[0].upper())]


def choose(owner: str, among: Sequence[Variant], tag: str | None) -> Variant:
    """Returns what a tag means in a repository. It may be any whole part of a file's path."""
    if tag is None:
        found = tagged(among, DEFAULT_TAG) or tagged(among, "Q8_0") or _nearest_default(among)
    else:
        part = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
        found = tagged(among, tag) or [each for each in among if part.search(each.files[0])]
    if len(found) == 1:
        return found[0]
    tags = listed([each.tag(among) for each in found or among])
    if found:
        raise ForerunError(f"{owner} has several such models: write {owner}:TAG with one of {tags}")
    raise ForerunError(f"{owner} has no GGUF file with the tag {tag!r:.80}; its tags are {tags}")


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    shown = ", ".join(name[:200] for name in names[:_MOST_LISTED])
    return f"{shown} and {more} more" if more > 0 else shown


def _nearest_default(among: Sequence[Variant]) -> list[Variant]:
    """Returns the smallest mix of at least 4 bits, or else the largest below that."""
    supported = sorted((each for each in among if each.is_supported), key=lambda each: each.size)
    enough = [each for each in supported if not each.mix.startswith(("Q2", "Q3"))]
    if nearest := enough[:1] or supported[-1:]:
        return tagged(among, nearest[0].mix)
    return [each for each in among if not each.is_refused] or list(among[:1])
