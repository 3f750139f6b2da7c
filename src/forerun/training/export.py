"""Writes a trained head in its published format, with a model card."""

from pathlib import Path

import safetensors.torch
import torch

from forerun.checkpoints.head_graphs import TargetShape
from forerun.training.folder import write_json, write_whole
from forerun.training.students import Student

_TITLES = {"mlp": "MLPSpeculator", "medusa": "Medusa", "eagle3": "EAGLE-3"}


def write_head(out: Path, student: Student, target: TargetShape, name: str) -> None:
    with torch.no_grad():
        tensors = {key: tensor.cpu().contiguous() for key, tensor in student.published().items()}
    path = out / student.weight_file
    write_whole(path, lambda to: safetensors.torch.save_file(tensors, to, {"format": "pt"}))
    write_json(out / "config.json", student.config(target, name))


def write_card(out: Path, kind: str, name: str, on_hub: bool, facts: list[str]) -> None:
    base = f"base_model: {name}\n" if on_hub else ""
    listed = "\n".join(f"- {fact}" for fact in facts)
    text = f"""---
{base}tags: [speculative-decoding, {kind}]
---

# {_TITLES[kind]} head for {name}

It guesses that model's next tokens, to speed up decoding, and writes no text by itself. It holds
products of the model's own matrices, so that model's licence applies.

    forerun chat --model {name} --draft THIS_FOLDER

Trained with `forerun train {kind}`:

{listed}

The folder `training` is needed only to train further.
"""
    write_whole(out / "README.md", lambda to: to.write_text(text))
