"""Lets transformers models share their identical leading layers, in memory and in each pass."""

from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from forerun.backends.model import Floats, ForwardInput, Model, probe_tokens
from forerun.backends.torch.model import TorchModel, TreeModel
from forerun.backends.torch.variants import Variant

_NOT_ARITHMETIC = ("_name_or_path", "tie_word_embeddings", "transformers_version")


class Trunk:
    """A model that leads each pass, and whose layers' outputs stand in for other models'."""

    def __init__(self, base: TorchModel) -> None:
        self._base, self._outputs = base, dict[int, Any]()
        self.model = Variant(base, self._recording)

    def join(self, other: TorchModel) -> Model:
        """Returns a model for `other`, which must run after `model` and on the same rows."""
        ours, same = dict(self._base.module.named_parameters()), set()
        for name, own in other.module.named_parameters():
            if name in ours and own.dtype == ours[name].dtype and own.equal(ours[name]):
                own.data = ours[name].data
                same.add(own)
        leading = set(takewhile(same.__contains__, other.module.parameters()))
        shared = takewhile(lambda layer: leading >= {*layer.parameters()}, _layers(other))
        count = len(list(shared))
        both = self._base, other
        if not (count and all(isinstance(m, TreeModel) for m in both) and _alike(*both)):
            return other
        self._outputs[count - 1] = None
        assert isinstance(other, TreeModel)
        rest = TreeModel(other.module, other.attends)  # with a KV cache for its own layers alone
        rest.bytes_per_token = other.bytes_per_token * (other.layers - count) // other.layers
        branch = Variant(rest, partial(self._replaying, other, count))
        with suppress(Exception):  # its layers may pass each other more than hidden states
            _probe(self.model)
            if np.array_equal(_probe(branch), _probe(other)):
                return branch
        return other

    def _recording(self) -> ExitStack:
        stack, layers = ExitStack(), _layers(self._base)
        for index in self._outputs:
            stack.enter_context(layers[index].register_forward_hook(partial(self._record, index)))
        return stack

    def _record(self, index: int, layer: Any, inputs: Any, output: Any) -> None:
        self._outputs[index] = output

    def _replaying(self, other: TorchModel, count: int) -> ExitStack:
        stack, output = ExitStack(), self._outputs[count - 1]
        for layer in _layers(other)[:count]:
            layer.forward = lambda *arguments, **keywords: output
            stack.callback(delattr, layer, "forward")
        return stack


def _layers(model: TorchModel) -> Any:
    lists = (m for m in model.module.modules() if isinstance(m, torch.nn.ModuleList))
    return next((layers for layers in lists if len(layers) == model.layers), [])


def _alike(*models: TorchModel) -> bool:
    one, other = (m.module.config.to_dict() | dict.fromkeys(_NOT_ARITHMETIC) for m in models)
    return bool(one == other)


def _probe(model: Model) -> Floats:
    sequence, tokens = model.new_sequence(), probe_tokens(model.vocab_size)
    try:
        (output,) = model.forward([ForwardInput.chain(sequence, tokens, len(tokens))])
        return np.asarray(output.logits)
    finally:
        sequence.release()
