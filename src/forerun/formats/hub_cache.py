"""Finds a repository's commits in the Hugging Face cache, by the layout that the hub documents.

The client's own look-up imports its HTTP stack, which takes a quarter of a command's start.
"""

import contextlib
from pathlib import Path

from huggingface_hub import constants


def repository_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def snapshots(repository: str) -> list[Path]:
    with contextlib.suppress(OSError, ValueError):
        return sorted(repository_folder(repository).glob("snapshots/*"))
    return []


def snapshot(repository: str, revision: str = "main") -> Path | None:
    """Returns the folder of a branch, a tag or a commit."""
    with contextlib.suppress(OSError, ValueError):
        revision = (repository_folder(repository) / "refs" / revision).read_text("utf-8").strip()
    return next((each for each in snapshots(repository) if each.name == revision), None)
