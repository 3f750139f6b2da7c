"""Recognises published drafting heads, and gives their tensors one set of names per kind."""

import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from forerun.common.errors import ForerunError, first_line, require_extra
from forerun.formats.config import Config
from forerun.formats.hub import Checkpoint, locate
from forerun.formats.tensors import Tensor, Tensors, tensor_from_torch

# For each kind of head, the tensor names that other tools write, and our names for them.
_RENAMES = {
    "mlp": [(r"^speculator\.", "")],
    "medusa": [
        (r"^medusa_heads?\.", ""),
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


def load_head(name: str | os.PathLike[str]) -> Head:
    """Reads an MLPSpeculator, Medusa or EAGLE head, to be passed as a draft."""
    checkpoint = locate(os.fspath(name))
    if head := read_head(checkpoint, Config.read(checkpoint)):
        return head
    raise ForerunError(f"{checkpoint.name} is not an MLPSpeculator, Medusa or EAGLE head")


def read_head(checkpoint: Checkpoint, config: Config) -> Head | None:
    if (kind := head_kind(config)) is None:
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
