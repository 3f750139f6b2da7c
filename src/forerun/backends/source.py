"""A model's source, which is a checkpoint's files, a GGUF file or a loaded transformers model."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from forerun.backends.resources import WORKING_BYTES, available_memory
from forerun.common.errors import ForerunError, log
from forerun.common.textfiles import read_json_object
from forerun.formats.config import Config, UnsupportedModelError
from forerun.formats.gguf import Gguf
from forerun.formats.gguf_generation import read_generation_config
from forerun.formats.gguf_hub import Limits
from forerun.formats.gguf_names import locate_gguf
from forerun.formats.hub import Checkpoint, locate
from forerun.formats.lora import Adapter, without_adapters
from forerun.formats.ollama_layers import OllamaLayers
from forerun.formats.quantisation import method_of, readable
from forerun.formats.stores import StoredModel
from forerun.formats.tensors import Tensors, tensor_from_torch, text_model
from forerun.models import gguf_config, gguf_tensors
from forerun.models.config import ModelConfig
from forerun.models.describe import describe
from forerun.models.expert_tensors import stacked_experts
from forerun.models.families import FAMILIES
from forerun.models.options import text_config
from forerun.models.small_tensors import as_weights
from forerun.tokenizer.gguf_vocabulary import GgufVocabulary
from forerun.tokenizer.tokenizer import Tokenizer


def is_function(value: Any) -> bool:
    return callable(value) and not is_loaded_model(value)


def is_loaded_model(value: Any) -> bool:
    return hasattr(value, "config") and hasattr(value, "get_input_embeddings")


@dataclass(frozen=True)
class Source:
    name: str
    config: Config
    checkpoint: Checkpoint | None = None
    gguf: Gguf | None = None
    ollama: OllamaLayers | None = None  # set beside `gguf`, for a model from Ollama's store
    module: Any = None
    given_tokenizer: Any = None
    adapter: Adapter | None = None  # on top of the rest, which is its base

    @classmethod
    def of(
        cls, model: Any, option: str, tokenizer: Any = None, revision: str | None = None
    ) -> "Source":
        source, adapter = read_member(model, option, revision), None
        if isinstance(source, Adapter):
            if not (adapter := source).base:
                raise ForerunError(f"{adapter.name} names no base_model_name_or_path in its config")
            is_folder = os.path.isdir(adapter.base)
            checkpoint = locate(adapter.base, None if is_folder else adapter.config.get("revision"))
            source = cls(checkpoint.name, Config.read(checkpoint), checkpoint)
        return replace(source, given_tokenizer=tokenizer, adapter=adapter)

    def for_context(self, length: int | None) -> "Source":
        """Returns it as it runs with this `context_length`, which Phi's RoPE depends on."""
        implied = {**self.config.implied, "context_length": length}
        return replace(self, config=Config(self.config.owner, self.config.values, implied))

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The base model's checkpoint, followed by the adapter's."""
        return [
            each for each in (self.checkpoint, self.adapter and self.adapter.checkpoint) if each
        ]

    @property
    def is_quantised(self) -> bool:
        return bool(self.gguf and any(t.is_quantised for t in self.gguf.tensors.values()))

    @cached_property
    def model_config(self) -> ModelConfig:
        """What its graph is built from. It raises for a model that no graph describes."""
        return describe(self.config)

    @cached_property
    def graph_refusal(self) -> str | None:
        """Why the back ends that run graphs cannot run it, if they cannot."""
        try:
            _ = self.model_config
        except UnsupportedModelError as error:
            return str(error)
        return None

    @property
    def may_have_mtp(self) -> bool:
        family = FAMILIES.get(str(text_config(self.config).get("model_type")))
        return bool(family and family.has_mtp)

    @property
    def stored_format(self) -> str:
        """The type that the config states for the weights, or that FP8 is read as."""
        if method_of(self.config):
            return "bf16"
        stated = self.config.get("dtype", self.config.get("torch_dtype"))
        return {"float16": "f16", "bfloat16": "bf16"}.get(str(stated), "f32")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.given_tokenizer is not None:
            return Tokenizer.of(self.given_tokenizer)
        if self.gguf:
            return Tokenizer.from_gguf(self.gguf, self.ollama)
        if self.checkpoint:
            return Tokenizer.read(*self.checkpoints)
        # A loaded model may say where it came from.
        if name := self.module.config.name_or_path:
            commit = (
                None if os.path.isdir(name) else getattr(self.module.config, "_commit_hash", None)
            )
            try:
                return Tokenizer.read(locate(name, commit))
            except ForerunError as error:
                log.warning(f"going on without a tokenizer, unless you pass tokenizer=: {error}")
        return None

    def generation_config(self) -> Config:
        """Reads the generation config, which older checkpoints keep in config.json."""
        if self.gguf:
            vocabulary = GgufVocabulary.read(self.gguf)
            ends = vocabulary.end_tokens() if vocabulary else []
            return read_generation_config(self.gguf, self.ollama, ends)
        if self.checkpoint is None:
            owner = f"{self.name}'s generation_config"
            values = self.module.generation_config.to_diff_dict()
        elif path := self.checkpoint.file("generation_config.json"):
            owner, values = str(path), read_json_object(path)
        else:
            owner, values = str(self.checkpoint.folder / "config.json"), self.config.values
        return Config(owner, {"eos_token_id": self.config.get("eos_token_id"), **values})

    def tensors(self) -> Tensors:
        if self.gguf:
            return Tensors(self.name, gguf_tensors.read_tensors(self.gguf, self.config))
        if self.checkpoint:
            return Tensors.read(self.name, self.checkpoint.weight_files())
        state = without_adapters(self.module.state_dict())
        return Tensors(self.name, {name: tensor_from_torch(value) for name, value in state.items()})

    def graph_tensors(self) -> Tensors:
        """Returns the text model's tensors in the forms that its graph reads."""
        if self.gguf:
            return self.tensors()
        stored = readable(self.config, text_model(self.tensors().by_name))
        if experts := next(filter(None, (n.experts for n in self.model_config.layers)), None):
            stored = stacked_experts(stored, experts.interleaved)
        return Tensors(self.name, as_weights(stored))

    @property
    def loaded_adapters(self) -> list[str]:
        """The names of a loaded peft model's adapters."""
        return list(getattr(self.module, "peft_config", None) or ())

    def active_adapter(self) -> str:
        """Returns the name of the one adapter that a loaded peft model applies."""
        from peft import get_model_status

        status, active = get_model_status(self.module), self.module.active_adapters
        active = active() if callable(active) else active  # a method, where transformers loaded it
        if status.enabled is False or status.merged_adapters or len(active) != 1:
            raise ForerunError(
                f"{self.name} must have one active adapter for this, and none merged or disabled"
            )
        return str(active[0])

    def lora(self) -> Adapter | None:
        """Returns the adapter that goes on top of `tensors`."""
        if self.loaded_adapters:
            return Adapter.loaded(self.module, self.active_adapter())
        return self.adapter


def read_member(model: Any, option: str, revision: str | None = None) -> Source | Adapter:
    if is_loaded_model(model):
        if revision is not None:
            raise ForerunError("a loaded model has no revision: leave revision out")
        name = model.config.name_or_path or model.__class__.__name__
        return Source(name, Config(name, model.config.to_dict()), module=model)
    if not isinstance(model, str | os.PathLike):
        kinds = "a Hugging Face id, a path, a loaded model or a function"
        raise ForerunError(f"{option} must be {kinds}, not {model!r:.60}")
    name = str(os.fspath(model))
    if found := locate_gguf(name, revision, download_limits()):
        gguf = Gguf.read(name, found[0])
        return Source(name, gguf_config.read_config(gguf), gguf=gguf, ollama=found[1])
    checkpoint = locate(name, revision)
    return Adapter.read(checkpoint) or Source(checkpoint.name, Config.read(checkpoint), checkpoint)


def read_stored(model: StoredModel, gguf: Gguf | None = None) -> Source:
    """Reads a model as it is on disk. A GGUF file is only skimmed, so it gives no tokenizer."""
    if model.problem:
        raise ForerunError(model.problem)
    if not model.is_gguf:
        checkpoint = Checkpoint(model.name, model.path, on_hub=False)
        return Source(model.name, Config.read(checkpoint), checkpoint)
    gguf = gguf or Gguf.read(model.name, model.path, skim=True)
    return Source(model.name, gguf_config.read_config(gguf), gguf=gguf, ollama=model.ollama)


def download_limits() -> Limits:
    return Limits(available_memory(), WORKING_BYTES, gguf_config.ARCHITECTURES)
