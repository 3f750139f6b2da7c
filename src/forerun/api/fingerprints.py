"""Identifies a model by its contents, so that stored work is never continued with another."""

import contextlib
import hashlib
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from forerun.backends.source import Source
from forerun.common.errors import ForerunError
from forerun.formats.hub import ADAPTER_CONFIG
from forerun.tokenizer import tokenizer_files

_CHUNK = 1 << 20


def of_weights(source: Source, kind: str = "model") -> str:
    """Hashes what decides the logits: the weights and their configs, an adapter's included."""
    files = list(source.gguf.paths) if source.gguf else []
    if own := source.checkpoint:
        files += [own.folder / "config.json", *own.weight_files(kind)]
    if adapter := source.adapter and source.adapter.checkpoint:
        files += [adapter.folder / ADAPTER_CONFIG, *adapter.weight_files("adapter")]
    return of_value(list(map(of_file, files)))


def of_model(source: Source) -> str:
    """Hashes the weights, and all else in the model's files that can change a text."""
    parts: list[Any] = [of_weights(source), source.generation_config().values]
    if source.ollama:
        template = source.tokenizer and source.tokenizer.template  # it may come from the hub
        parts += [asdict(source.ollama), template and template.source]
    for checkpoint in source.checkpoints:
        files = tokenizer_files.vocabulary_files(checkpoint)
        parts += [tokenizer_files.read_settings(checkpoint), *map(of_file, files)]
    return of_value(parts)


def of_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_file(path: Path) -> str:
    """Hashes a file. The digest is cached by its change time, which no program can set back."""
    from huggingface_hub import cached_assets_path

    try:
        status, began = path.stat(), time.time_ns()
    except OSError as error:
        raise ForerunError(f"cannot read {path}: {error.strerror}") from None
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
    record = None
    with contextlib.suppress(OSError, ValueError):  # without a record, it is only slower
        record = cached_assets_path("forerun", "digests") / of_value(str(path.resolve()))
        if (known := record.read_text("utf-8")).startswith(stamp) and known.endswith("\n"):
            return known.split()[-1]
    digest = of_contents(path)
    # A second write within one tick of the file system's clock would leave the same change time.
    tick = 2 * 10**9 if status.st_ctime_ns % 10**9 == 0 else 2 * 10**7
    # On Windows, `st_ctime` is the time of creation, and so would miss a change.
    if record and began - status.st_ctime_ns > tick and sys.platform != "win32":
        with contextlib.suppress(OSError):
            record.write_text(f"{stamp}{digest}\n", "utf-8")
    return digest


def of_contents(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()
