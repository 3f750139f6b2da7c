"""Recognises published drafting heads, and gives their tensors one set of names per kind."""

import os
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.common.errors import ForerunError, first_line, require_extra
from forerun.common.textfiles import read_json_object
from forerun.formats.config import Config
from forerun.formats.hub import Checkpoint, locate
from forerun.formats.tensors import MEDUSA_TENSOR, Tensor, Tensors, tensor_from_torch

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# For each kind of head, the tensor names that other tools write, and our names for them.
_RENAMES = {
    "mlp": [(r"^speculator\.", "")],
    "medusa": [
        (MEDUSA_TENSOR.pattern, ""),
        (r"^blocks\.(\d+)\.layers\.(\d+)\.", r"\1.\2.linear."),
        (r"^lm_heads\.(\d+)\.", r"\1.{blocks}."),
    ],
    "eagle": [(r"^model\.", "")],
    "eagle3": [(r"^model\.", ""), (r"^layers\.0\.", "midlayer.")],
}


@dataclass(frozen=True, eq=False)
class Head:
    name: str
    kind: str
    config: Config
    tensors: Tensors

    def to(self, *arguments: Any, **keywords: Any) -> "Head":
        """Does nothing, since a head is placed with the model that it drafts for."""
        return self

    def eval(self) -> "Head":
        """Does nothing, since a head is never in training mode."""
        return self


def load_head(name: str | os.PathLike[str]) -> Head:
    """Reads an MLPSpeculator, Medusa or EAGLE head, to be passed as a draft."""
    checkpoint = locate(os.fspath(name))
    config = Config.read(checkpoint)
    if head := read_head(checkpoint, config):
        return head
    if checkpoint.on_hub and checkpoint.weight_files() and (head := read_head(checkpoint, config)):
        return head
    raise ForerunError(f"{checkpoint.name} is not an MLPSpeculator, Medusa or EAGLE head")


def read_head(checkpoint: Checkpoint, config: Config) -> Head | None:
    kind = head_kind(config)
    if (kind := "medusa" if kind in (None, "eagle") and has_medusa(checkpoint) else kind) is None:
        return None
    tensors: dict[str, Tensor] = {}
    for path in checkpoint.weight_files("head"):
        safe = path.suffix == ".safetensors"
        tensors |= Tensors.read(checkpoint.name, [path]).by_name if safe else _unpickled(path)
    for pattern, replacement in _RENAMES[kind]:
        replacement = replacement.format(blocks=medusa_blocks(config) if kind == "medusa" else 0)
        tensors = {re.sub(pattern, replacement, name): t for name, t in tensors.items()}
    if kind == "eagle" and "fc.weight" not in tensors:
        return None  # an ordinary model after all
    return Head(checkpoint.name, kind, config, Tensors(checkpoint.name, tensors))


def has_medusa(checkpoint: Checkpoint) -> bool:
    """Returns whether a whole model holds Medusa heads, which its config need not mention.

    It downloads no weights, so it cannot see into a single file that is still on the hub.
    """
    names: Iterable[str] = ()
    if checkpoint.has_weights("model"):
        names = Tensors.read(checkpoint.name, checkpoint.weight_files()).by_name
    elif index := next(filter(None, map(checkpoint.file, _INDEXES)), None):
        listed = read_json_object(index).get("weight_map")
        names = listed if isinstance(listed, dict) else ()
    return any(map(MEDUSA_TENSOR.match, names))


def medusa_blocks(config: Config) -> int:
    key = "num_hidden_layers" if config.get("model_type") == "medusa" else "medusa_num_layers"
    return config.size(key, 1, low=0, high=64)


def head_kind(config: Config) -> str | None:
    if config.get("speculators_model_type", "eagle3") != "eagle3":
        raise ForerunError(
            f"{config.owner} is a {config.get('speculators_model_type')!r:.40} head in the "
            "speculators layout, of which Forerun reads only eagle3"
        )
    if config.get("model_type") == "mlp_speculator":
        return "mlp"
    if config.get("model_type") == "medusa" or "medusa_num_heads" in config.values:
        return "medusa"
    named_so = "eagle3" in str(config.get("architectures")).lower()
    if named_so or config.get("draft_vocab_size") or config.get("speculators_model_type"):
        return "eagle3"
    # An EAGLE-1 config looks like a very shallow model's, so `read_head` also tests the tensors.
    return "eagle" if config.get("num_hidden_layers") in (1, 2) else None


def _unpickled(path: Path) -> dict[str, Tensor]:
    require_extra(f"{path.name}, being a pickle,", "torch", "torch")
    import torch

    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {str(k): tensor_from_torch(v) for k, v in state.items() if torch.is_tensor(v)}
    except Exception as error:  # a pickle can fail in any way
        cause = first_line(error).partition(".")[0]
        raise ForerunError(f"{path} is damaged, or holds more than weights ({cause})") from None
