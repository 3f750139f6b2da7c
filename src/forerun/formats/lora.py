"""Reads LoRA adapters in PEFT's format. An adapter turns a matmul W x into W x + scale * B A x."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.common.errors import ForerunError
from forerun.common.patterns import Pattern
from forerun.common.textfiles import read_json_object
from forerun.formats.config import Config
from forerun.formats.hub import ADAPTER_CONFIG, Checkpoint
from forerun.formats.tensors import Tensor, Tensors, tensor_from_torch, text_model

_PREFIX = "base_model.model."
_UPDATE = re.compile(r"(.+)\.lora_(?:[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# Where peft keeps a module's own tensors, and its additions, once it has wrapped the module.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_ADDITIONS = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")

# Each of these changes the arithmetic.
_UNIMPLEMENTED = (
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # values of init_lora_weights


@dataclass(frozen=True)
class Update:
    down: Tensor  # A
    up: Tensor  # B
    scale: float
    bias: Tensor | None  # B's
    looks_up: bool  # its module is an embedding
    magnitude: Tensor | None  # DoRA's: the length that each output's adapted weights get


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter's tensors, under the names that the base's text model has for its modules."""

    name: str
    config: Config
    updates: dict[str, Update]
    saved: dict[str, Tensor]  # whole tensors, which replace the base's
    token_rows: dict[str, Tensor]  # rows that replace those of `token_ids` in a module
    checkpoint: Checkpoint | None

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
        config = _checked(Config(name, read_json_object(path)))
        tensors = Tensors.read(name, checkpoint.weight_files("adapter"))
        return cls._of(config, tensors.by_name, checkpoint)

    @classmethod
    def loaded(cls, model: Any, name: str) -> "Adapter":
        """Takes an adapter from a loaded peft model."""
        from peft import get_peft_model_state_dict

        config = _checked(Config(name, model.peft_config[name].to_dict()))
        state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        adapter = cls._of(config, {key: tensor_from_torch(t) for key, t in state.items()}, None)
        for key, module in _text_names(dict(model.named_modules())).items():
            if update := adapter.updates.get(key):  # its owner may have rescaled it
                adapter.updates[key] = replace(update, scale=module.scaling[name])
        return adapter

    @classmethod
    def _of(
        cls, config: Config, stored: Mapping[str, Tensor], checkpoint: Checkpoint | None
    ) -> "Adapter":
        tensors = Tensors(config.owner, _text_names(stored))
        modules, saved, token_rows = {}, {}, {}
        for key, tensor in tensors.by_name.items():
            tensors.get(key, *tensor.shape)  # checks its type
            if found := _UPDATE.fullmatch(key):
                modules[found[1]] = True
            elif key.endswith(_TOKEN_ROWS):
                token_rows[key.removesuffix(_TOKEN_ROWS)] = tensor
            else:
                name = _WRAPPERS.sub("", key).replace(".modules_to_save.", ".")
                if _ADDITIONS.search(name) or not tensor.shape:
                    raise unimplemented(config.owner, f"the tensor {key:.100}")
                if ".original_module." not in key:  # peft may save that beside its trained copy
                    saved[name] = tensor
        alphas = _alphas(config)
        updates = {module: _update(module, tensors, config, alphas) for module in modules}
        return cls(config.owner, config, updates, saved, token_rows, checkpoint)

    @property
    def base(self) -> str:
        """The base model that the adapter names, or "" if it names none."""
        return str(self.config.get("base_model_name_or_path", ""))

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

    def has_own_copy(self, module: str) -> bool:
        """Returns whether peft trained a copy of this module, which is then tied to no other."""
        names = self.config.get("modules_to_save", [])
        return isinstance(names, list) and module.endswith(tuple(map(str, names)))

    def token_ids(self, module: str) -> list[int]:
        ids = self.config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((own for name, own in ids.items() if module.endswith(name)), None)
        if not (isinstance(ids, list) and all(type(each) is int and each >= 0 for each in ids)):
            self.config.invalid("trainable_token_indices", "a list of token ids")
        return ids

    def misfit(self, base: str, module: str) -> ForerunError:
        return ForerunError(
            f"the adapter {self.name} does not fit {base}, at {module:.100}: "
            "it was made for another base"
        )


def without_adapters(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the base model's part of a loaded peft model's state, under its own names."""
    own = ((key, value) for key, value in state.items() if not _ADDITIONS.search(key))
    return {_WRAPPERS.sub("", key.removeprefix(_PREFIX)): value for key, value in own}


def _text_names(by_name: Mapping[str, Any]) -> Mapping[str, Any]:
    return text_model({key.removeprefix(_PREFIX): value for key, value in by_name.items()})


def _checked(config: Config) -> Config:
    refused = [key for key in _UNIMPLEMENTED if config.get(key)]
    refused += ["peft_type"] * (config.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _KEEP_THE_BASE)
    if refused:
        raise unimplemented(config.owner, f"{refused[0]} = {config.get(refused[0])!r:.40}")
    return config


def _alphas(config: Config) -> list[tuple[Pattern, float]]:
    """Returns the patterns of modules that have their own alpha, as peft matches them."""
    if not isinstance(given := config.get("alpha_pattern", {}), dict):
        config.invalid("alpha_pattern", "an object")
    option, values = f"{config.owner}'s alpha_pattern", Config(config.owner, given)
    return [(Pattern(option, rf"^(.*\.)?({key})$"), values.positive(key)) for key in given]


def _update(
    module: str, tensors: Tensors, config: Config, alphas: list[tuple[Pattern, float]]
) -> Update:
    def part(name: str) -> Tensor | None:
        return tensors.by_name.get(f"{module}.lora_{name}")

    down, up = (part(f"{x}.weight") or part(f"embedding_{x}") for x in "AB")
    bias, magnitude = part("B.bias"), part("magnitude_vector")
    if not (
        down
        and up
        and len(down.shape) == len(up.shape) == 2
        and 0 < down.shape[0] == up.shape[1]
        and all(each.shape == up.shape[:1] for each in (bias, magnitude) if each)
        and bool(magnitude) == config.flag("use_dora")
    ):
        raise ForerunError(f"{config.owner} is damaged at {module:.100}: download it again")
    # A multimodal model's patterns may name the module by the wrapper that we have dropped.
    names = [
        module,
        module.replace("model.", "model.language_model.", 1),
        f"language_model.{module}",
    ]
    own = (alpha for pattern, alpha in alphas if any(map(pattern.matches, names)))
    alpha, rank = next(own, None) or config.positive("lora_alpha", 8), down.shape[0]
    scale = alpha / (rank**0.5 if config.flag("use_rslora") else rank)
    return Update(down, up, scale, bias, bool(part("embedding_A")), magnitude)


def unimplemented(name: str, what: str) -> ForerunError:
    return ForerunError(
        f"{name} has {what}, which Forerun does not implement: merge it into its base with peft"
    )
