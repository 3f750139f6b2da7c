"""Writes a trained head in its published format, with a model card."""

import re
from pathlib import Path

import safetensors.torch
import torch

from forerun.common.errors import log
from forerun.common.storage import write_whole
from forerun.models.head_graphs import TargetShape
from forerun.training.folder import Folder, write_json
from forerun.training.heads import TrainableHead

_TITLES = {"mlp": "MLPSpeculator", "medusa": "Medusa", "eagle3": "EAGLE-3"}


def write_head(out: Path, head: TrainableHead, target: TargetShape, name: str) -> None:
    with torch.no_grad():
        tensors = {key: tensor.cpu().contiguous() for key, tensor in head.published().items()}
    path = out / head.weight_file
    write_whole(path, lambda to: safetensors.torch.save_file(tensors, to, {"format": "pt"}))
    write_json(out / "config.json", head.config(target, name))


def write_card(
    folder: Folder, kind: str, name: str, repository: str | None, facts: list[str]
) -> None:
    """Writes the model card. If the user has edited it, the new one goes in the run's folder."""
    base = f"base_model: {repository}\n" if repository else ""
    listed = "\n".join(f"- {fact}" for fact in facts)
    text = f"""---
{base}tags: [speculative-decoding, {kind}]
---

# {_TITLES[kind]} head for {name}

It drafts that model's next tokens, to speed up decoding, and writes no text by itself. It holds
products of the model's own matrices, so that model's licence applies.

    forerun chat --model {name} --draft THIS_FOLDER

Trained with `forerun train {kind}`:

{listed}
"""
    path = folder.out / "README.md"
    if path.exists() and _wording(path.read_bytes()) != _wording(text.encode()):
        log.warning(f"kept the edited {path}: the new figures are in {folder.work / path.name}")
        path = folder.work / path.name
    write_whole(path, lambda to: to.write_bytes(text.encode()))


def _wording(card: bytes) -> bytes:
    """Returns the card without its figures, and with format 1's wording brought up to date."""
    card = card.removesuffix(b"\nThe folder `training` is needed only to train further.\n")
    card = card.replace(b"It guesses that", b"It drafts that")
    return re.sub(rb"(?m)^- .*", lambda fact: re.sub(rb"\d+", b"0", fact[0]), card)
