"""Runs a transformers model with a LoRA adapter. The adapter is hooked in only during a pass, so
any number of adapters can share one model."""

from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from forerun.backends.model import ForwardInput, KVSequence, Layers, Model, Output
from forerun.backends.torch.model import TorchModel
from forerun.formats.lora import Adapter
from forerun.formats.tensors import Tensor, text_model


class AdaptedModel(Model):
    def __init__(self, base: TorchModel, base_name: str, adapter: Adapter) -> None:
        self._base = base
        self.copy_properties(base)
        self._hooks = []
        modules = text_model(dict(base.module.named_modules()))
        for name, update in adapter.text_updates.items():
            weight = getattr(modules.get(name), "weight", None)
            shape = [update.up.shape[0], update.down.shape[1]]
            shape = shape[::-1] if type(modules.get(name)).__name__ == "Conv1D" else shape
            if weight is None or list(weight.shape) != shape:
                raise adapter.misfit(base_name, name)
            down, up = (
                torch.from_numpy(t.floats()).to(weight.device) for t in (update.down, update.up)
            )
            self._hooks.append((modules[name], partial(_add_update, down, up * update.scale)))

    def new_sequence(self) -> KVSequence:
        return self._base.new_sequence()

    def version(self) -> Hashable:
        return self._base.version()

    def tables(self) -> tuple[Tensor, Tensor]:
        return self._base.tables()

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        with ExitStack() as hooked:
            for module, hook in self._hooks:
                hooked.enter_context(module.register_forward_hook(hook))
            return self._base._forward(batch, hidden_state_layers)


def _add_update(down: Any, up: Any, module: Any, inputs: Any, output: Any) -> Any:
    return output + (inputs[0].float() @ down.T @ up.T).to(output.dtype)
