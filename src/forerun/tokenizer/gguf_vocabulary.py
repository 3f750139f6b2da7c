"""Builds a tokenizer from a GGUF file's metadata, which is untrusted."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tokenizers
from gguf import TokenType
from numpy.typing import NDArray
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from forerun.common.errors import ForerunError, first_line
from forerun.formats.gguf import Gguf

# Gemma's tokens have under 2 million characters, and few tokens anywhere have more than 128.
MAX_CHARACTERS = 6_000_000
MAX_TOKEN_LENGTH = 1024
MAX_ADDED_TOKENS = 100_000

# Files often name too few end tokens, so these end a reply wherever a vocabulary has them.
_END_MARKERS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|return|>", "<|call|>"),
)
# Some exporters type these as ordinary tokens, which would spell them out in pieces.
_START_MARKERS = ("<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<start_of_turn>")
_ENDS_IF_CONTROL = ("</s>", "<eos>")  # in other vocabularies these are ordinary text

MARKER = re.compile(r"<(?!0x)\S+>|\[\S+\]")
SPACE = "▁"
_PADDING = re.compile(r"\[PAD\d+\]")  # converters give these any type
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


class _Splitting(NamedTuple):
    pattern: str | None  # None is GPT-2's
    single_digits: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    adds_bos: bool = False  # this and `nfc` hold where the file does not say
    nfc: bool = False


def _pattern(word: str, number: str, symbols: str) -> str:
    return rf"{word}|{number}| ?{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+"


_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_WORD, _SYMBOLS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+", r"[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r"[^\s\p{L}\p{N}]+[\r\n/]*"
_LLAMA_3 = _pattern(_WORD, r"\p{N}{1,3}", _SYMBOLS)
_QWEN_2 = _pattern(_WORD, r"\p{N}", _SYMBOLS)
_QWEN_35 = _pattern(
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+", r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_GPT_4O = _pattern("|".join(f"{w}{_SUFFIX}?" for w in _CASED), r"\p{N}{1,3}", _SYMBOLS_AND_SLASHES)
_TEKKEN = _pattern("|".join(_CASED), r"\p{N}", _SYMBOLS_AND_SLASHES)

# By tokenizer.ggml.pre, which only names the way in which byte-level BPE splits text into words.
_SPLITTINGS = {
    "gpt-2": _Splitting(None),
    **dict.fromkeys(("smollm", "refact"), _Splitting(None, single_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        _Splitting(_LLAMA_3, whole_words=True, adds_bos=True),
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Splitting(_LLAMA_3)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_QWEN_2, nfc=True)),
    "qwen35": _Splitting(_QWEN_35),
    "gpt-4o": _Splitting(_GPT_4O),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting(_TEKKEN, whole_words=True, adds_bos=True)),
}
# For Ollama's files and old ones, which name none.
_SPLITTING_OF_ARCHITECTURE = {
    "gpt2": "gpt-2",
    "mistral3": "tekken",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    **dict.fromkeys(("gpt-oss", "gptoss"), "gpt-4o"),
}
_LLAMA_3_TOKEN = "<|start_header_id|>"


def end_markers(has: Callable[[str], bool]) -> list[str]:
    """Returns the markers that end a reply, among those that a model has."""
    return [text for text in _END_MARKERS if text != _inner_end(has) and has(text)]


def _inner_end(has: Callable[[str], bool]) -> str:
    return "<|end|>" if has("<|return|>") else ""  # gpt-oss has it between a reply's messages


class GgufVocabulary:
    """A file's tokens, with their types and roles."""

    def __init__(self, gguf: Gguf) -> None:
        self._gguf, self._architecture = gguf, str(gguf.metadata.get("general.architecture"))
        self._model = self._value("model", str)
        if self._model == "llama" and self._architecture == "gemma4":  # as Ollama writes it
            self._model = "gemma4"
        if self._model not in ("gpt2", "llama", "gemma4"):
            self._refuse(f"the tokenizer model {self._model!r:.60}", "gpt2, llama, gemma4")
        tokens = self._value("tokens", list) or self._damaged("it has no tokens")
        # Ollama's Gemma 3 has more tokens than the model has rows.
        embedding = gguf.tensors.get("token_embd.weight")
        count = min(len(tokens), embedding.shape[0]) if embedding else len(tokens)
        types = self._numbers("token_type", count, TokenType.NORMAL)
        while count > 1 and _PADDING.fullmatch(tokens[count - 1]):
            count -= 1
        self._tokens: list[str] = tokens[:count]
        self._types = types[:count]
        self._marks = {t: i for i, t in enumerate(self._tokens) if t[:1] == "<" and t[-1] == ">"}

    @classmethod
    def read(cls, gguf: Gguf) -> "GgufVocabulary | None":
        model = gguf.metadata.get("tokenizer.ggml.model", "none")
        return None if isinstance(model, str) and model in ("none", "no_vocab") else cls(gguf)

    def end_tokens(self) -> list[int]:
        marks = self._marks
        ends = {self._id(role) for role in ("eos", "eot", "eom")}
        listed = self._value("eos_token_ids", np.ndarray)  # Ollama's
        ends.update(() if listed is None else listed[: len(self._tokens)].tolist())
        ends.update(marks[text] for text in end_markers(marks.__contains__))
        ends.discard(marks.get(_inner_end(marks.__contains__)))  # some files list it all the same
        doubtful = (marks[text] for text in _ENDS_IF_CONTROL if text in marks)
        ends.update(token for token in doubtful if self._types[token] == TokenType.CONTROL)
        return sorted(token for token in ends if type(token) is int and self._has(token))

    def settings(self) -> dict[str, Any]:
        """Returns the special tokens and the chat template, as tokenizer_config.json has them."""
        ids = {f"{name}_token": self._id(role) for name, role in _SPECIAL.items()}
        template = self._gguf.metadata.get("tokenizer.chat_template", "")
        if not isinstance(template, str):
            self._damaged("its chat template is not text")
        named = {key: self._tokens[token] for key, token in ids.items() if token is not None}
        return {**named, "chat_template": template}

    def bos(self) -> int | None:
        """Returns the token that every text must start with, if there is one."""
        usual = self._model != "gpt2" or self._splitting().adds_bos
        # Early files of Gemma 4 say that it needs none.
        adds = self._model == "gemma4" or self._value("add_bos_token", bool, usual)
        return self._id("bos") if adds else None

    def backend(self) -> tokenizers.Tokenizer:
        tokens = self._tokens
        if sum(map(len, tokens)) > MAX_CHARACTERS or max(map(len, tokens)) > MAX_TOKEN_LENGTH:
            self._damaged(
                f"a token has over {MAX_TOKEN_LENGTH:,} characters, or all over {MAX_CHARACTERS:,}"
            )
        ids = {token or f"[PAD{index}]": index for index, token in enumerate(tokens)}
        if len(ids) < len(tokens):
            self._damaged("a token occurs twice")
        try:
            backend = self._byte_level(ids) if self._model == "gpt2" else self._sentencepiece(ids)
            backend.add_tokens(self._added_tokens())
        except ForerunError:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            self._damaged(repr(first_line(error)))
        if (bos := self.bos()) is not None:
            backend.post_processor = processors.TemplateProcessing(
                single="bos $A", special_tokens=[("bos", bos)]
            )
        return backend

    def _byte_level(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        splitting = self._splitting()
        merges = self._stored_merges(ids)
        model = tokenizers.models.BPE(ids, merges, ignore_merges=splitting.whole_words)
        backend = tokenizers.Tokenizer(model)
        if self._value("normalizer.nfc", bool, splitting.nfc):
            backend.normalizer = normalizers.NFC()
        steps: list[Any] = [pre_tokenizers.Digits(True)] if splitting.single_digits else []
        if splitting.pattern:
            steps.append(pre_tokenizers.Split(tokenizers.Regex(splitting.pattern), "isolated"))
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        scored = self._model == "llama"
        merges = self._scored_merges(ids) if scored else self._stored_merges(ids)
        unknown = self._id("unknown")
        named = None if unknown is None else self._tokens[unknown] or None
        model = tokenizers.models.BPE(ids, merges, unk_token=named, byte_fallback=True)
        backend = tokenizers.Tokenizer(model)
        is_gemma = self._architecture.startswith("gemma")  # Ollama's files omit the key
        prefixed = self._value("add_space_prefix", bool, scored and not is_gemma)
        if prefixed and self._value("metaspace.prepend_scheme", str) == "first":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
        else:  # the space also follows each added token
            prefix = [normalizers.Prepend(SPACE)] if prefixed else []
            backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * prefixed])
        return backend

    def _splitting(self) -> _Splitting:
        name = self._value("pre", str)
        if name in (None, "", "default"):
            implied = _SPLITTING_OF_ARCHITECTURE.get(self._architecture)
            if not (name := "llama-bpe" if _LLAMA_3_TOKEN in self._marks else implied):
                raise ForerunError(
                    f"{self._gguf.name} does not say how its tokenizer splits text "
                    "(tokenizer.ggml.pre): use a file from a newer converter"
                )
        if name not in _SPLITTINGS:
            self._refuse(f"the pre-tokenizer {name!r:.60}", ", ".join(_SPLITTINGS))
        return _SPLITTINGS[name]

    def _stored_merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        stored, merges = self._value("merges", list), []
        for merge in self._damaged("it has no merges") if stored is None else stored:
            left, _, right = merge.partition(" ")
            if left + right not in ids:  # the library would panic
                self._damaged(f"the merge {merge!r:.60} gives no token")
            merges.append((left, right))
        return merges

    def _scored_merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """Lists every way to join two tokens into a third, in the order of the third's score.

        SentencePiece breaks ties from the left, which in a run of spaces means that the piece that
        has begun to grow goes on growing. Putting longer pieces first does the same.
        """
        tokens, merges = self._tokens, []
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        order = np.lexsort((-lengths, -self._numbers("scores", len(tokens)).astype(np.float64)))
        for index in order[self._types[order] == TokenType.NORMAL].tolist():
            token = tokens[index]
            for cut in range(len(token) - 1, 0, -1):
                if (left := ids.get(token[:cut])) is not None and (
                    right := ids.get(token[cut:])
                ) is not None:
                    merges.append((tokens[left], tokens[right]))  # these strings exist already
        return merges

    def _added_tokens(self) -> list[AddedToken]:
        """Returns the tokens that are matched whole. Replies show the user-defined ones."""
        shown = np.flatnonzero(self._types == TokenType.USER_DEFINED).tolist()
        hidden = np.flatnonzero(np.isin(self._types, (TokenType.CONTROL, TokenType.UNKNOWN)))
        if len(shown) + len(hidden) > MAX_ADDED_TOKENS:
            self._damaged(f"it has over {MAX_ADDED_TOKENS:,} control and user-defined tokens")
        named = self._id("bos"), *map(self._marks.get, _START_MARKERS), *self.end_tokens()
        roles = (token for token in named if token is not None)
        mistyped = (token for token in roles if MARKER.fullmatch(self._tokens[token]))
        special = {*hidden.tolist(), *mistyped}
        # The format has no place to say that Phi-3's markers swallow the white space after them.
        strips = (self._architecture, self._model) == ("phi3", "llama")
        return [
            AddedToken(
                text,
                special=token in special,
                normalized=False,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token in sorted({*shown, *special})
            if (text := self._tokens[token]) and not _PADDING.fullmatch(text)
        ]

    def _id(self, role: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self._model == "llama" else None
        token: int | None = self._value(f"{role}_token_id", int, usual)
        return token if token is not None and self._has(token) else None

    def _has(self, token: int) -> bool:
        return 0 <= token < len(self._tokens)

    def _value(self, key: str, kind: type, default: Any = None) -> Any:
        value = self._gguf.metadata.get(f"tokenizer.ggml.{key}")
        if value is not None and type(value) is not kind:
            self._damaged(f"tokenizer.ggml.{key} has the wrong type")
        return default if value is None else value

    def _numbers(self, key: str, count: int, default: int | None = None) -> NDArray[Any]:
        values: NDArray[Any] | None = self._value(key, np.ndarray)
        if values is None and default is not None:
            return np.full(count, default)
        if values is None or len(values) < count:
            self._damaged(f"tokenizer.ggml.{key} does not cover its tokens")
        return values[:count]

    def _refuse(self, what: str, known: str) -> NoReturn:
        raise ForerunError(f"{self._gguf.name} has {what}; Forerun reads {known}")

    def _damaged(self, problem: str) -> NoReturn:
        raise ForerunError(
            f"{self._gguf.name} has a damaged tokenizer ({problem}): download it again"
        ) from None
