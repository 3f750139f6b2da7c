"""What transformers computes for a tiny checkpoint, and changes to its config."""

import json
import shutil

import torch
from support import random_ids

IDS = random_ids(150)


def expected_logits(model, ids=IDS):
    logits = model(torch.tensor([ids])).logits[0].detach().float().numpy()
    assert logits.std() > 0.5  # or any tolerance would hide a fault
    return logits


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def edited(source, folder, **changes):
    return edit_config(shutil.copytree(source, folder / "model"), **changes)
