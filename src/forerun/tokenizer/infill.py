"""Lays out fill-in-the-middle prompts, in each model's own tokens and order."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tokenizers

from forerun.common.errors import ForerunError
from forerun.tokenizer.control_tokens import ControlTokens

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


class InfillLayout:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        added = backend.get_added_tokens_decoder()
        ids = {token.content: index for index, token in added.items()}
        self._format = own = _format_in(ids)
        self._repository, self._file = (
            next((text for text in each if text in ids), "") for each in (_REPOSITORY, _FILE)
        )
        markers = {own.prefix, own.suffix, own.middle, *_REPOSITORY, *_FILE, *_ENDS} & ids.keys()
        self.end_tokens = frozenset(ids[text] for text in markers)
        special = {token.content for token in added.values() if token.special}
        self.controls = ControlTokens(backend, markers | special)

    def render(self, infill: Infill) -> str:
        own, file, quoted = self._format, self._file, self.controls.quoted
        context = "".join(f"{file}{quoted(name)}\n{quoted(text)}\n" for name, text in infill.files)
        if context and file:
            start = f"{self._repository}project\n" if self._repository else ""
            context = f"{start}{context}{file}file\n"
        sides = [f"{own.prefix}{quoted(infill.prefix)}", f"{own.suffix}{quoted(infill.suffix)}"]
        sides = sides[::-1] if own.suffix_first else sides
        return "".join([context, *sides, own.middle, quoted(infill.begun)])


def _format_in(added: Collection[str]) -> InfillFormat:
    for own in FORMATS:
        if all(text in added for text in (own.prefix, own.suffix, own.middle) if text):
            return own
    raise ForerunError(
        "this model has no tokens for fill-in-the-middle, so it cannot take a suffix: use a model "
        "that has them, such as ibm-granite/granite-4.0-350m or Qwen2.5-Coder",
        "suffix",
    )
