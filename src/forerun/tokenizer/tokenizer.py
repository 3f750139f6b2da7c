"""Encodes text as token ids and decodes ids, through the tokenizers library."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers

from forerun.common.errors import ForerunError
from forerun.formats.gguf import Gguf
from forerun.formats.hub import Checkpoint, locate
from forerun.formats.ollama_layers import OllamaLayers
from forerun.tokenizer import tokenizer_files
from forerun.tokenizer.control_tokens import ControlTokens
from forerun.tokenizer.gguf_vocabulary import MARKER, SPACE, GgufVocabulary
from forerun.tokenizer.infill import InfillLayout
from forerun.tokenizer.ollama_template import BorrowedTemplate, has_turns
from forerun.tokenizer.template import ChatTemplate, Message, render_plainly
from forerun.tokenizer.thoughts import CLOSING, FORMATS, OPENING, THINK, ThoughtFormat, Thoughts
from forerun.tokenizer.tool_use import ToolUse, tool_use_of

_BYTES_END = "<|end|>"
_LONG_TEXT = 20_000
LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_CONTINUATIONS = {bytes([byte]) for byte in range(0x80, 0xC0)}

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b): b for b in range(256)}
_SPELLING_OF = {byte: character for character, byte in _BYTE_OF.items()}

_LONGEST_HEADER = 32  # tokens


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        """Wraps `backend`. `settings` has the keys of tokenizer_config.json."""
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._special = special = tokenizer_files.special_tokens(settings)
        self.size: int = backend.get_vocab_size()
        self.eos_id: int | None = backend.token_to_id(special.get("eos_token", ""))
        source = tokenizer_files.default_template(settings)
        self.template = ChatTemplate(source, special) if source else None
        self.system: str | None = None  # the system message of a chat that has none
        self._chat_bos: int | None = None  # starts a chat, even if the template leaves it out

    @classmethod
    def of(cls, given: Any) -> "Tokenizer":
        """Takes a model's id, folder or GGUF file, a transformers tokenizer, or "bytes"."""
        if given == "bytes":
            return cls(_byte_backend(), {"eos_token": _BYTES_END})
        if hasattr(given, "backend_tokenizer"):
            backend = tokenizers.Tokenizer.from_str(given.backend_tokenizer.to_str())
            return cls(backend, {**given.special_tokens_map, "chat_template": given.chat_template})
        if isinstance(given, str | os.PathLike):
            if os.path.isfile(path := os.path.expanduser(given)):
                found = cls.from_gguf(Gguf.read(str(given), Path(path)))
            else:
                found = cls.read(locate(str(given)))
            if found:
                return found
        raise ForerunError(
            f"{given!r:.60} gives no tokenizer: pass a model's id, folder or GGUF file, "
            'a fast transformers tokenizer, or "bytes"'
        )

    @classmethod
    def read(cls, *checkpoints: Checkpoint) -> "Tokenizer | None":
        """Reads the checkpoints' tokenizer. A later one (an adapter) overrides an earlier one."""
        owner = next(filter(tokenizer_files.vocabulary_files, reversed(checkpoints)), None)
        if owner is None:
            return None
        own = {each: tokenizer_files.read_settings(each) for each in checkpoints}
        settings = {key: value for each in own.values() for key, value in each.items()}
        return cls(tokenizer_files.read_backend(owner, own[owner]), settings)

    @classmethod
    def from_gguf(cls, gguf: Gguf, ollama: OllamaLayers | None = None) -> "Tokenizer | None":
        if (vocabulary := GgufVocabulary.read(gguf)) is None:
            return None
        tokenizer = cls(vocabulary.backend(), vocabulary.settings())
        tokenizer._chat_bos = vocabulary.bos()  # templates in GGUF files count on that
        if ollama:
            tokenizer.system = ollama.system
            if has_turns(ollama) and not tokenizer.template:
                tokenizer.template = BorrowedTemplate(gguf, ollama, tokenizer._special)
        return tokenizer

    def with_template(self, source: str) -> "Tokenizer":
        other = Tokenizer(self._backend, {**self._special, "chat_template": source})
        other.system, other._chat_bos = self.system, self._chat_bos
        return other

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Encodes text. A text that starts with the BOS token gets no second one."""
        _require_unicode(text)
        if len(text) > _LONG_TEXT:  # only this form lets other threads run meanwhile
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        else:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        ids = list(encoding.ids)
        doubled = ids[1:2] == ids[:1] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[doubled:]

    def render_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any], now: datetime | None
    ) -> str:
        """Renders messages for `encode_chat`. Only the template can write control tokens."""
        quoted = self._controls.quoted
        if self.template is None:
            return self._controls.unaliased(render_plainly(quoted(messages)))
        variables = {k: v if str(k).endswith("_token") else quoted(v) for k, v in variables.items()}
        return self._controls.unaliased(self.template.render(quoted(messages), variables, now))

    def encode_chat(self, text: str) -> list[int]:
        # A template writes the special tokens itself.
        ids = self.encode_quoted(text, self.template is None, self._controls)
        bos = self._chat_bos
        return ids if bos is None or bos in ids[:1] else [bos, *ids]

    def encode_plainly(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Encodes text in which no control token's letters become that token."""
        return self.encode_quoted(self._controls.quoted(text), add_special_tokens, self._controls)

    def encode_quoted(
        self, text: str, add_special_tokens: bool, controls: ControlTokens
    ) -> list[int]:
        if not controls.has_quotes(text):
            return self.encode(text, add_special_tokens)
        _require_unicode(text)
        return controls.encode(text, add_special_tokens)

    @cached_property
    def infill(self) -> InfillLayout:
        return InfillLayout(self._backend)

    def encode_after(self, before: list[int], text: str) -> list[int]:
        """Encodes text that follows `before`, without the space that some tokenizers put first."""
        for lead in (self.decode(self.tail(before)), "\n"):
            start, both = self.encode(lead), self.encode(lead + text)
            if both[: len(start)] == start:
                return both[len(start) :]
        return self.encode(text)

    def encode_bytes(self, data: bytes) -> list[int]:
        """Encodes bytes from inside a text, which may start or end inside a character."""
        text = data.decode(errors="ignore")
        if text.encode() == data:
            lead = self._lead
            return self.encode("\n" + text)[len(lead) :] if lead else self.encode(text)
        if self.token_id("<0x80>") is None:
            spelt = "".join(map(_SPELLING_OF.__getitem__, data))
            is_byte_level = self.token_id(_SPELLING_OF[0x80]) is not None
            return [token.id for token in self._backend.model.tokenize(spelt) if is_byte_level]
        ids: list[int | None] = []
        for character in data.decode(errors="surrogateescape"):
            own = character.encode(errors="surrogateescape")
            is_part = "\udc80" <= character <= "\udcff"
            ids += [self.token_id(f"<0x{own[0]:02X}>")] if is_part else self.encode_bytes(own)
        return [token for token in ids if token is not None]

    @cached_property
    def _lead(self) -> list[int]:
        """Returns the tokens of a first line break, if every text gets a space put first."""
        return self.encode("\n") if b"".join(map(self.token_bytes, self._letter)) != b"a" else []

    def ids_of(self, other: "Tokenizer") -> list[int]:
        """Returns this tokenizer's id for each of the other's tokens, or -1 if it has none."""
        ours, theirs = (SPACE if t.token_id("Ġ") is None else "Ġ" for t in (self, other))
        pieces = (other._backend.id_to_token(token) or "" for token in range(other.size))
        ids = (self.token_id(piece.replace(theirs, ours)) for piece in pieces)
        return [-1 if token is None else token for token in ids]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def tail(self, ids: list[int]) -> list[int]:
        """Returns the last few visible ids, from a character's start, as context for decoding."""
        shown = (token for token in reversed(ids) if token not in self.hidden)
        tail = list(islice(shown, 2 * LONGEST_CHARACTER))[::-1]
        return tail[self.character_start(tail, max(0, len(tail) - LONGEST_CHARACTER)) :]

    def character_start(self, ids: list[int], index: int) -> int:
        """Returns the index of the token that begins the character in which `ids[index]` starts."""
        for start in range(index, max(0, index - LONGEST_CHARACTER), -1):
            if self.token_bytes(ids[start])[:1] not in _CONTINUATIONS:
                return start
        return max(0, index - LONGEST_CHARACTER)

    def token_bytes(self, token: int, before: list[int] | None = None) -> bytes:
        """Returns the token's bytes, which can be part of a character."""
        piece = self._backend.id_to_token(token) or ""
        # Some decoders drop a text's leading space, so decode it after `before` or a letter.
        if before is None or "\ufffd" in (lead := self.decode(before)):
            before, lead = self._letter, self.decode(self._letter)
        text = self.decode([*before, token], skip_special_tokens=False)
        if "\ufffd" in text:
            if found := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(found[1])
            if {*piece} <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.removeprefix(lead).encode()

    @cached_property
    def hidden(self) -> dict[int, str]:
        """Returns the special tokens by id. A reply's text leaves them out."""
        added = self._backend.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    @cached_property
    def thought_format(self) -> ThoughtFormat:
        """Returns the model's format, or the usual one if it shows no sign of any."""
        return next(filter(self._has_format, FORMATS), THINK)

    @cached_property
    def thought_tokens(self) -> dict[int, str]:
        """Returns the tokens, by id, for which a reply's text has <think> and </think>."""
        own = self.thought_markers()
        return {} if self.thought_format is THINK and own.keys().isdisjoint(self.hidden) else own

    def thought_markers(self) -> dict[int, str]:
        """Returns the format's tokens in order, even if a reply's text has them unchanged."""
        return self._tokens_of(self.thought_format)

    @cached_property
    def tool_use(self) -> ToolUse:
        return tool_use_of(self.template, {*self.added_tokens().values()})

    def written_calls(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Returns tool calls in the model's form, as the text of a message."""
        return self.tool_use.form.written(calls, self.as_control)

    def as_control(self, text: str) -> str:
        """Marks a text of our own for `render_chat`, so that its control tokens are real ones."""
        return self._controls.aliased(text)

    def header_start(self, prompt: list[int]) -> int:
        """Returns where the last turn starts, if that is only a reply's header, and else 0."""
        tail = range(len(prompt))[-_LONGEST_HEADER:]
        special = (at for at in reversed(tail) if prompt[at] in self.hidden)
        return next((at for at in special if prompt[at] not in self.thought_tokens), 0)

    def thoughts_after(self, prompt: list[int]) -> Thoughts:
        return self.thought_format.after(self.decode(prompt[-32:], skip_special_tokens=False))

    def may_think(self, prompt: list[int]) -> bool:
        """Returns whether the model has tokens for thoughts, or its template has asked for them."""
        own = self.thought_format
        return bool(self.thought_markers()) or (
            self._has_format(own) and own.opening in self.decode(prompt)
        )

    def _has_format(self, own: ThoughtFormat) -> bool:
        return bool(
            self._tokens_of(own)
            or (own.sign and self.template and self.template.mentions(own.sign))
        )

    def _tokens_of(self, own: ThoughtFormat) -> dict[int, str]:
        ids = {token: text for text in own.tokens if (token := self.marker_id(text)) is not None}
        return ids if len(ids) == len(own.tokens) else {}

    @cached_property
    def _letter(self) -> list[int]:
        return [token for token in self.encode("a") if token not in self.hidden]

    @cached_property
    def _controls(self) -> ControlTokens:
        """Returns the special tokens, and the other added tokens that mark a template's turns."""
        added = self.added_tokens().values()
        marks = " ".join(self._special.values())
        if template := self.template:
            for roles in (["user", "assistant", "user"], ["system", "user"]):
                with contextlib.suppress(ForerunError):
                    marks += template.render([{"role": r, "content": "-"} for r in roles], {})
        # An added word or run of spaces is ordinary text, and past thoughts keep their markers.
        turns = {text for text in added if text in marks and re.search(r"[<\[].+[>\]]", text)}
        controls = {*self.hidden.values(), *self.thought_tokens.values()}
        return ControlTokens(self._backend, controls | turns - {OPENING, CLOSING})

    def token_id(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def marker_id(self, marker: str) -> int | None:
        """Returns the marker's id if it is one token, special or not."""
        token = self.token_id(marker)
        return token if token is not None and self.decode([token], False) == marker else None

    def to_json(self, as_ordinary: Collection[int] = ()) -> str:
        """`as_ordinary` are added tokens to leave to the model's own vocabulary, if it has them."""
        if not (own := {token for token in as_ordinary if self._backend.model.id_to_token(token)}):
            return str(self._backend.to_str())
        described = json.loads(self._backend.to_str())
        described["added_tokens"] = [t for t in described["added_tokens"] if t["id"] not in own]
        return json.dumps(described)

    def added_tokens(self) -> dict[int, str]:
        return {i: token.content for i, token in self._backend.get_added_tokens_decoder().items()}

    def vocabulary(self) -> dict[str, int]:
        """Returns the vocabulary up to its last ordinary token, alike for every file format.

        The added tokens after that often differ within a model family. Converters to GGUF disagree
        on which markers are added tokens, and write a space in an added token for each ▁.
        """
        ids: dict[str, int] = self._backend.get_vocab(with_added_tokens=False)
        added = self._backend.get_added_tokens_decoder()
        for token in range(max(ids.values(), default=-1), -1, -1):
            piece = self._backend.model.id_to_token(token)
            if piece and token not in added and not MARKER.fullmatch(piece):
                break
            ids.pop(piece, None)
        for piece in (token.content for token in added.values()):
            if " " in piece and piece in ids:
                ids[piece.replace(" ", SPACE)] = ids.pop(piece)
        return ids


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ForerunError(f"the text is not valid Unicode at character {error.start}") from None


def _byte_backend() -> tokenizers.Tokenizer:
    """Returns a tokenizer whose ids 0 to 255 are the bytes of UTF-8, and 256 is the end token."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.add_special_tokens([_BYTES_END])
    return backend
