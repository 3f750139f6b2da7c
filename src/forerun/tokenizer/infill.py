"""Lays out fill-in-the-middle prompts, in each model's own tokens and order."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.common.errors import ForerunError

_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<|reponame|>", "<reponame>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|filename|>", "<filename>", "<|file_separator|>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|endoftext|>", "▁<EOT>")


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the names and texts of other files, as context
    begun: str = ""  # the start of the middle


class InfillFormat(NamedTuple):
    prefix: str
    suffix: str
    middle: str = ""  # without it, the suffix comes first and the middle continues the prefix
    suffix_first: bool = False


FORMATS = (
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, Gemma
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillFormat(  # DeepSeek
        "<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"
    ),
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    InfillFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", True),  # Seed-Coder
    InfillFormat("[PREFIX]", "[SUFFIX]", suffix_first=True),  # Codestral
)


def infill_tokens(added: Collection[str]) -> set[str]:
    """Returns those of a vocabulary's added tokens that lay a prompt out, or end a middle."""
    own = _format_in(added)
    return {own.prefix, own.suffix, own.middle, *_REPOSITORY, *_FILE, *_ENDS} & {*added}


def laid_out(infill: Infill, added: Collection[str], quoted: Callable[[str], str]) -> str:
    own = _format_in(added)
    repository, file = (next((t for t in each if t in added), "") for each in (_REPOSITORY, _FILE))
    context = "".join(f"{file}{quoted(name)}\n{quoted(text)}\n" for name, text in infill.files)
    if context and file:
        context = f"{repository}project\n" * bool(repository) + f"{context}{file}file\n"
    sides = [own.prefix + quoted(infill.prefix), own.suffix + quoted(infill.suffix)]
    sides = sides[::-1] if own.suffix_first else sides
    return context + "".join(sides) + own.middle + quoted(infill.begun)


def _format_in(added: Collection[str]) -> InfillFormat:
    for own in FORMATS:
        if all(text in added for text in (own.prefix, own.suffix, own.middle) if text):
            return own
    raise ForerunError(
        "this model has no tokens for fill-in-the-middle, so it cannot take a suffix: use a model "
        "that has them, such as ibm-granite/granite-4.0-350m or Qwen2.5-Coder",
        "suffix",
    )
