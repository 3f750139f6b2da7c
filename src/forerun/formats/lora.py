"""Reads LoRA adapters in PEFT's format. An adapter turns a matmul W x into W x + scale * B A x."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from forerun.common.errors import ForerunError
from forerun.common.textfiles import read_json_object
from forerun.formats.config import Config
from forerun.formats.hub import ADAPTER_CONFIG, Checkpoint
from forerun.formats.tensors import Tensor, Tensors, text_model

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")

# Each of these changes the arithmetic.
_UNIMPLEMENTED = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "arrow_config",
    "use_bdlora",
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # values of init_lora_weights


@dataclass(frozen=True)
class Update:
    down: Tensor  # A
    up: Tensor  # B
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    base: str  # the base model that the adapter names, or "" if it names none
    updates: dict[str, Update]  # by the name of the adapted module
    checkpoint: Checkpoint
    base_revision: str | None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Adapter | None":
        path, name = checkpoint.folder / ADAPTER_CONFIG, checkpoint.name
        # With a whole model's weights at hand, the hub need not be asked.
        if not (
            path.is_file()
            or (
                checkpoint.on_hub
                and not checkpoint.has_weights("model", "head")
                and checkpoint.file(ADAPTER_CONFIG)
            )
        ):
            return None
        config = Config(name, read_json_object(path))
        refused = [key for key in _UNIMPLEMENTED if config.get(key)]
        refused += ["peft_type"] * (config.get("peft_type") != "LORA")
        refused += ["init_lora_weights"] * (
            config.get("init_lora_weights", True) not in _KEEP_THE_BASE
        )
        if refused:
            raise _not_plain(name, f"{refused[0]} = {config.get(refused[0])!r:.40}")
        tensors = Tensors.read(name, checkpoint.weight_files("adapter"))
        if other := next((key for key in tensors.by_name if not _KEY.fullmatch(key)), None):
            raise _not_plain(name, f"the tensor {other:.100}")
        modules = dict.fromkeys(_KEY.sub(r"\1", key) for key in tensors.by_name)
        updates = {module: _update(module, tensors, config) for module in modules}
        base = str(config.get("base_model_name_or_path", ""))
        return cls(name, base, updates, checkpoint, config.get("revision"))

    @cached_property
    def text_updates(self) -> Mapping[str, Update]:
        return text_model(self.updates)

    def is_for(self, model: str) -> bool:
        """Returns whether `model` is its base, by the name's last part, so local copies match."""
        last = (
            Path(model).resolve().name.lower()
            if Path(model).is_dir()
            else model.lower().split("/")[-1]
        )
        parts = re.split(r"[/\\]|--", self.base.lower().rstrip("/\\"))
        return (
            not self.base
            or last == parts[-1]
            or (parts[-2:-1] == ["snapshots"] and last == parts[-3])
        )

    def misfit(self, base: str, module: str) -> ForerunError:
        return ForerunError(
            f"the adapter {self.name} does not fit {base}, at {module:.100}: "
            "it was made for another base, or for more than the layers' matrices"
        )


def _update(module: str, tensors: Tensors, config: Config) -> Update:
    down, up = (tensors.by_name.get(f"base_model.model.{module}.lora_{x}.weight") for x in "AB")
    if not (
        down and up and len(down.shape) == len(up.shape) == 2 and 0 < down.shape[0] == up.shape[1]
    ):
        raise ForerunError(f"{config.owner} is damaged at {module:.100}: download it again")
    for part, tensor in zip("AB", (down, up), strict=True):
        name = f"base_model.model.{module}.lora_{part}.weight"
        tensors.get(name, *tensor.shape)  # checks its type
    alphas = config.get("alpha_pattern", {})
    if not isinstance(alphas, dict) or not all(re.fullmatch(r"[\w.]+", key) for key in alphas):
        raise _not_plain(config.owner, "regular expressions in alpha_pattern")
    own = next((key for key in alphas if f".{module}".endswith(f".{key}")), None)
    alpha = Config(config.owner, alphas).positive(own) if own else config.positive("lora_alpha", 8)
    rank = down.shape[0]
    return Update(down, up, alpha / (rank**0.5 if config.flag("use_rslora") else rank))


def _not_plain(name: str, what: str) -> ForerunError:
    return ForerunError(
        f"{name} has {what}, and Forerun runs only plain LoRA: merge it into its base with peft"
    )
