"""Reads a checkpoint's tokenizer as transformers would.

tokenizer.json is read with the tokenizers library. Importing transformers takes seconds and
hundreds of megabytes where torch is installed, so that is left for the tokenizers that it rebuilds.
"""

import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers

from forerun.common.errors import ForerunError, MachineError, first_line, install_command
from forerun.common.textfiles import read_json_object, read_text
from forerun.formats.hub import Checkpoint
from forerun.tokenizer.template import check_template

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SPECIAL_TOKENS = "special_tokens_map.json"
_OLDER = ("merges.txt", "added_tokens.json", _SPECIAL_TOKENS)


def vocabulary_files(checkpoint: Checkpoint) -> list[Path]:
    """Returns the tokenizer's files, the main one first, or [] if there is no tokenizer."""
    main = next(filter(None, map(checkpoint.file, _VOCABULARIES)), None)
    older = map(checkpoint.file, _OLDER) if main and main.name != _VOCABULARIES[0] else ()
    return list(filter(None, [main, *older]))


def read_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Reads tokenizer_config.json, and adds the special tokens and template from other files."""
    path = checkpoint.file("tokenizer_config.json")
    settings = read_json_object(path) if path else {}
    if not settings.get("eos_token") and (path := checkpoint.file(_SPECIAL_TOKENS)):
        settings = read_json_object(path) | {k: v for k, v in settings.items() if v is not None}
    if path := checkpoint.file("chat_template.jinja", needed=not settings.get("chat_template")):
        settings["chat_template"] = read_text(path)
    return {key: value for key, value in settings.items() if value is not None}


def special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Returns the text of each special token, under names such as `eos_token`."""
    texts = {key: _text(value) for key, value in settings.items() if key.endswith("_token")}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def default_template(settings: dict[str, Any]) -> str | None:
    given = settings.get("chat_template")
    if isinstance(given, list):
        given = {t.get("name"): t.get("template") for t in given if isinstance(t, dict)}
    if isinstance(given, dict):
        given = given.get("default")
    return given if isinstance(given, str) else None


def read_template(file: Any) -> str:
    """Reads the file of the `chat_template` option: Jinja, or a tokenizer_config.json with it."""
    if not isinstance(file, str | os.PathLike) or "{%" in str(file) or not str(file):
        raise ForerunError(f"chat_template must be the path of a file, not {file!r:.60}")
    path = Path(os.path.expanduser(file))
    source = default_template(read_json_object(path)) if path.suffix == ".json" else read_text(path)
    if source is None:
        raise ForerunError(f"{path} has no chat_template: give the model's chat_template.jinja")
    check_template(source, str(path))
    return source


def read_backend(checkpoint: Checkpoint, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    name = vocabulary_files(checkpoint)[0].name
    try:
        if name == "tokenizer.json":
            backend = tokenizers.Tokenizer.from_str(read_text(checkpoint.folder / name))
            if not _is_rebuilt(backend, settings):
                return backend
        elif name == "tokenizer.model":
            _require_sentencepiece(checkpoint.name)
        return _from_transformers(checkpoint)
    except ForerunError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise ForerunError(
            f"cannot read {checkpoint.name}'s tokenizer ({first_line(error)}): download it again"
        ) from None


def _is_rebuilt(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> bool:
    """Returns whether transformers would change the tokenizer that tokenizer.json describes."""
    # It changes how Llama's tokenizers treat spaces, and adds tokens that only the config names.
    if "LlamaTokenizer" in str(settings.get("tokenizer_class")):
        return True
    listed = settings.get("added_tokens_decoder")
    named = [*special_tokens(settings).values(), *map(_text, dict(listed or {}).values())]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    return not added.issuperset(filter(None, named))


def _from_transformers(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    muted = logging.root.manager.disable
    logging.disable(logging.WARNING)  # on import it complains if torch is missing
    try:
        from transformers import AutoTokenizer

        built: Any = AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False, mistral_format=False
        )
    finally:
        logging.disable(muted)
    return tokenizers.Tokenizer.from_str(built.backend_tokenizer.to_str())


def _require_sentencepiece(owner: str) -> None:
    if not (find_spec("sentencepiece") and find_spec("google") and find_spec("google.protobuf")):
        command = install_command("sentencepiece", "protobuf")
        raise MachineError(f"{owner} has only tokenizer.model: to read that, run {command}")


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
