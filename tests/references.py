"""What transformers computes for a tiny checkpoint, and changes to its config."""

import json
import shutil

import torch
from support import random_ids

IDS = random_ids(150)


def expected_logits(model, ids=IDS):
    return model(torch.tensor([ids])).logits[0].detach().float().numpy()


def edited(source, folder, **changes):
    shutil.copytree(source, folder / "model")
    config = folder / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder / "model"
