"""The KV caches that a transformers model is given for one pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from forerun.backends.torch.packing import PackedPass

Tensor = torch.Tensor

# What transformers does to keys and values on their way to attention, which changes no value.
_RESHAPING = {"__getitem__", "expand", "reshape", "contiguous", "to"}


class MaskedCache(DynamicCache):
    """Gives a model all sequences' keys and values, to attend to under one mask."""

    def __init__(self, packed: PackedPass, held: dict[int, list[Tensor]]) -> None:
        super().__init__()
        self._packed, self._held = packed, held

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self._packed.write(layer_idx, key_states, value_states)
        keys, values = map(self._packed.whole.select, self._held[layer_idx])
        return keys, values


class AttendingCache(DynamicCache):
    """Gives a model stand-ins for the keys and values, and attends for it, sequence by sequence.

    That leaves the model and its config as they are, since its owner may be using them.
    """

    def __init__(self, packed: PackedPass, windows: list[int]) -> None:
        super().__init__()
        self._packed, self._windows = packed, windows

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self._packed.write(layer_idx, key_states, value_states)
        attend = partial(self._attend, layer_idx, key_states.shape[2:], value_states.shape[2:])
        return _StandIn.of(key_states, attend), _StandIn.of(value_states, attend)

    def _attend(
        self,
        layer: int,
        key_shape: torch.Size,
        value_shape: torch.Size,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor,
        scale: float | None = None,
        **_: Any,
    ) -> Tensor:
        # The mask that it was given is empty, so a bias cannot have been added to that.
        if (key.shape[2:], value.shape[2:], attn_mask.numel()) != (key_shape, value_shape, 0):
            raise NotImplementedError("the model changes its keys, its values or its mask")
        rows = query.reshape(1, -1, *key_shape)  # a lone row's heads may have been packed as rows
        result = self._packed.attend(layer, rows, self._windows[layer], scale)
        return result.reshape(*query.shape[:-1], -1)


class _StandIn(Tensor):
    """Takes over torch's attention. Any arithmetic on it raises, which the probe at load meets."""

    attend: Callable[..., Tensor]

    @classmethod
    def of(cls, tensor: Tensor, attend: Callable[..., Tensor]) -> "_StandIn":
        stand_in = tensor.as_subclass(cls)
        stand_in.attend = attend
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.nn.functional.scaled_dot_product_attention:
                return args[1].attend(*args, **kwargs)
            result = func(*args, **kwargs or {})
            if func.__name__ in _RESHAPING:
                return cls.of(result, args[0].attend)
        if isinstance(result, Tensor) or (
            type(result) in (tuple, list) and func.__name__ != "stride"
        ):
            raise NotImplementedError(f"the model applies {func.__name__} to its keys or values")
        return result
