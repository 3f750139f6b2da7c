"""Stops the text of a message from being encoded as the control tokens that mark turns.

A control token's text is swapped for a placeholder before the chat template runs, so every control
token in the rendered text is the template's own.
"""

import json
import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, texts: set[str]) -> None:
        self._backend = backend
        self._texts = sorted(texts, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._texts)) or "(?!)")
        # Digits pass unchanged through tojson, trim and upper. No message can guess these.
        quoted, real = (f"{secrets.randbelow(10**24):024}" for _ in range(2))
        self._placeholders = {text: f"{quoted}{i:07}" for i, text in enumerate(self._texts)}
        self._placeholder = re.compile(rf"{quoted}(\d{{7}})")
        self._aliases = {text: f"{real}{i:07}" for i, text in enumerate(self._texts)}
        self._alias = re.compile(rf"{real}(\d{{7}})")

    def aliased(self, text: str) -> str:
        """Returns a text whose control tokens pass `quoted`, to come back through `unaliased`."""
        return self._pattern.sub(lambda found: self._aliases[found[0]], text)

    def unaliased(self, text: str) -> str:
        return self._alias.sub(lambda found: self._texts[int(found[1])], text)

    def quoted(self, value: Any) -> Any:
        """Returns a copy in which each control token's text is replaced by a placeholder."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._placeholders[found[0]], value)
        if isinstance(value, Mapping):
            return {self.quoted(key): self.quoted(inner) for key, inner in value.items()}
        return list(map(self.quoted, value)) if isinstance(value, list | tuple) else value

    def has_quotes(self, text: str) -> bool:
        return bool(self._placeholder.search(text))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Encodes rendered text, turning its placeholders back into ordinary text."""
        text = self._placeholder.sub(lambda found: self._texts[int(found[1])], self.aliased(text))
        renamed, real_ids = self._renamed
        # One call encodes it all, since some tokenizers treat the start of a text differently.
        (encoding,) = renamed.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = []
        for token, piece, added in zip(
            encoding.ids, encoding.tokens, encoding.special_tokens_mask, strict=True
        ):
            if piece in self._aliases and not added:  # some vocabularies hold it as a word too
                ids += [part.id for letter in piece for part in renamed.model.tokenize(letter)]
            else:
                ids.append(token if added else real_ids.get(token, token))
        return ids

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Returns a tokenizer with aliases for control tokens, and a map from its ids to ours."""
        described = json.loads(self._backend.to_str())
        for token in described["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        renamed = tokenizers.Tokenizer.from_str(json.dumps(described))
        ids = renamed.get_vocab()
        return renamed, {ids[token["content"]]: token["id"] for token in described["added_tokens"]}
