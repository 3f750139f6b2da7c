"""Text to ids and back.

tokenizer.json is read with the tokenizers library. transformers only converts older formats,
because importing it takes seconds and hundreds of megabytes where torch is installed.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from forerun.checkpoints.hub import Checkpoint, locate
from forerun.checkpoints.template import ChatTemplate
from forerun.errors import ForerunError, first_line
from forerun.textfiles import read_json_object, read_text

_BYTES_END = "<|end|>"
_LONG_TEXT = 20_000

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b): b for b in range(256)}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
        """`settings` has the keys of tokenizer_config.json."""
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        special = {
            key: text
            for key, value in settings.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        self.size: int = backend.get_vocab_size()
        self.eos_id: int | None = backend.token_to_id(special.get("eos_token", ""))
        source = _default_template(settings.get("chat_template"))
        self.template = ChatTemplate(source, special) if source else None

    @classmethod
    def of(cls, given: Any) -> "Tokenizer":
        """From a model's id or folder, a transformers tokenizer, or "bytes"."""
        if given == "bytes":
            return cls(_byte_backend(), {"eos_token": _BYTES_END})
        if hasattr(given, "backend_tokenizer"):
            backend = tokenizers.Tokenizer.from_str(given.backend_tokenizer.to_str())
            return cls(backend, {**given.special_tokens_map, "chat_template": given.chat_template})
        if isinstance(given, str | os.PathLike) and (found := cls.read(locate(str(given)))):
            return found
        raise ForerunError(
            f"{given!r:.60} gives no tokenizer: pass a model's id or folder, "
            'a fast transformers tokenizer, or "bytes"'
        )

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        if not checkpoint.find_tokenizer():
            return None
        folder = checkpoint.folder
        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file():
                settings |= read_json_object(folder / name)
        if (folder / "chat_template.jinja").is_file():
            settings["chat_template"] = read_text(folder / "chat_template.jinja")
        try:
            backend = _read_backend(folder)
        except ForerunError:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            raise ForerunError(
                f"cannot read {checkpoint.name}'s tokenizer ({first_line(error)}): "
                "download it again"
            ) from None
        return cls(backend, settings)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ForerunError(
                f"the text is not valid Unicode at character {error.start}"
            ) from None
        if len(text) > _LONG_TEXT:  # only this form lets other threads run meanwhile
            return list(
                self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
            )
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_after(self, before: list[int], text: str) -> list[int]:
        """Ids that carry on from `before`. Some tokenizers would put a space before a bare text."""
        for lead in (self.decode(before[-4:]), "\n"):
            start, both = self.encode(lead), self.encode(lead + text)
            if both[: len(start)] == start:
                return both[len(start) :]
        return self.encode(text)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for, which can be part of a character."""
        piece = self._backend.id_to_token(token) or ""
        text = self.decode([token], skip_special_tokens=False)
        if "\ufffd" not in text:
            return (" " + text.removeprefix(" ") if piece.startswith("▁") else text).encode()
        if found := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(found[1])
        return (
            bytes(map(_BYTE_OF.__getitem__, piece))
            if {*piece} <= _BYTE_OF.keys()
            else text.encode()
        )

    def token_id(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def marker_id(self, marker: str) -> int | None:
        """If the marker is one token, and shows in the text."""
        token = self.token_id(marker)
        return token if token is not None and self.decode([token]) == marker else None

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def vocabulary(self) -> dict[str, int]:
        """Without the added tokens, in which the members of a family often differ."""
        return dict(self._backend.get_vocab(with_added_tokens=False))


def _read_backend(folder: Path) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").is_file():
        return tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    from transformers import AutoTokenizer

    converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return tokenizers.Tokenizer.from_str(converted.backend_tokenizer.to_str())


def _byte_backend() -> tokenizers.Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 is the end."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.add_special_tokens([_BYTES_END])
    return backend


def _default_template(given: Any) -> str | None:
    if isinstance(given, list):
        given = {t.get("name"): t.get("template") for t in given if isinstance(t, dict)}
    if isinstance(given, dict):
        given = given.get("default")
    return given if isinstance(given, str) else None
