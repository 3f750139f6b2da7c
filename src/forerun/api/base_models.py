"""Finds the model that a fine-tune names as its base, in its model card or its GGUF metadata."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from forerun.backends.source import Source
from forerun.common.errors import ForerunError
from forerun.formats.config import Config
from forerun.formats.hub import Checkpoint, HubName, cached_checkpoint, locate_on_hub

_MOST_STEPS = 3  # a quantised copy of a fine-tune of a fine-tune
_LARGEST_CARD = 1 << 20
_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})", re.ASCII)


def base_configs(target: Source, fetches: bool) -> Iterator[Config]:
    """Yields the config of the base, then of the base's base. It fetches only small files."""
    with contextlib.suppress(ForerunError, OSError):
        if target.gguf:
            named = target.gguf.metadata.get("general.base_model.0.repo_url")
        else:
            named = target.checkpoint and _named_in_card(target.checkpoint, fetches)
        for _ in range(_MOST_STEPS):
            # A checkpoint may name a repository, and never a folder of this machine.
            if not (found := isinstance(named, str) and _HUB_ID.fullmatch(named)):
                return
            base = cached_checkpoint(name := HubName(found[1]))
            if not (base := base or (locate_on_hub(name) if fetches else None)):
                return
            yield Config.read(base)
            named = _named_in_card(base, fetches)


def _named_in_card(checkpoint: Checkpoint, fetches: bool) -> Any:
    from huggingface_hub import metadata_load

    card = (
        checkpoint.file("README.md", needed=False) if fetches else checkpoint.folder / "README.md"
    )
    if not (card and card.is_file() and card.stat().st_size <= _LARGEST_CARD):
        return None
    try:
        named = (metadata_load(card) or {}).get("base_model")
    except Exception:  # a card is prose, whose header need not be sound YAML
        return None
    return named[0] if isinstance(named, list) and named else named
