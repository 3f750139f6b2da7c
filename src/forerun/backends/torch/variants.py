"""Runs a transformers model with an adapter. The module is changed only during a pass, so any
number of adapters can share it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from forerun.backends.model import ForwardInput, KVSequence, Layers, Model, Output
from forerun.backends.torch.model import TorchModel
from forerun.formats.adapting import Base, adapt
from forerun.formats.lora import Adapter, without_adapters
from forerun.formats.tensors import Tensor, Tensors, tensor_from_torch, text_model


class Variant(Model):
    """A model whose passes run inside a context that changes its module."""

    def __init__(self, base: TorchModel, changed: Callable[[], AbstractContextManager[Any]]):
        self._base, self._changed = base, changed
        self.copy_properties(base)

    def new_sequence(self) -> KVSequence:
        return self._base.new_sequence()

    def version(self) -> Hashable:
        return self._base.version()

    def tables(self) -> tuple[Tensor, Tensor]:
        with self._changed():
            return self._base.tables()

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        with self._changed():
            return self._base._forward(batch, hidden_state_layers)


def with_adapter(base: TorchModel, base_name: str, adapter: Adapter) -> Model:
    """Applies an adapter from its files."""
    modules = text_model(dict(base.module.named_modules()))
    state = text_model(without_adapters(base.module.state_dict()))
    tables = base.module.get_input_embeddings(), base.module.get_output_embeddings()
    embedding, head = (next(n for n, m in modules.items() if m is table) for table in tables)
    tensors = Tensors(base_name, {name: tensor_from_torch(each) for name, each in state.items()})
    tied = tables[0].weight is tables[1].weight
    transposed = any(type(module).__name__ == "Conv1D" for module in modules.values())
    adapted = adapt(adapter, Base(tensors, embedding, head, tied, transposed))

    def beside(name: str, tensor: Tensor | None) -> Any:
        if name not in modules:
            raise adapter.misfit(base_name, name)
        return tensor and torch.from_numpy(tensor.floats()).to(modules[name].weight.device)

    hooks, parameters = [], []
    for name, update in adapted.updates.items():
        parts = update.down, update.up, update.bias, *adapted.gains.get(name, (None, None))
        hook = partial(_add_update, update.scale, *(beside(name, part) for part in parts))
        hooks.append((modules[name], hook))
    for key, tensor in adapted.replaced.items():
        name, _, part = key.rpartition(".")
        values = beside(name, tensor).to(state[key].dtype)
        parameters.append((modules[name], part, torch.nn.Parameter(values, requires_grad=False)))

    def changed() -> ExitStack:
        stack = ExitStack()
        for module, hook in hooks:
            stack.enter_context(module.register_forward_hook(hook))
        for module, part, parameter in parameters:
            stack.callback(setattr, module, part, getattr(module, part))
            setattr(module, part, parameter)
        return stack

    variant = Variant(base, changed)
    if table := adapted.replaced.get(f"{embedding}.weight"):
        variant.vocab_size = table.shape[0]
    return variant


def with_loaded_adapter(base: TorchModel, name: str, active: Callable[[], str]) -> Model:
    """Applies one of a loaded peft model's own adapters, and leaves the model as it was."""

    @contextmanager
    def changed() -> Iterator[None]:
        before = active()
        trained = [(each, each.requires_grad) for each in base.module.parameters()]
        try:
            base.module.set_adapter(name)
            yield
        finally:
            base.module.set_adapter(before)
            for parameter, flag in trained:  # `set_adapter` changes which ones are trained
                parameter.requires_grad_(flag)

    return Variant(base, changed)


def _add_update(
    scale: float, down: Any, up: Any, bias: Any, gain: Any, offset: Any, *call: Any
) -> Any:
    _, inputs, output = call
    update = torch.nn.functional.linear(inputs[0].float() @ down.T, up, bias) * scale
    if gain is None:
        return output + update.to(output.dtype)
    return ((output + update) * gain + offset).to(output.dtype)
