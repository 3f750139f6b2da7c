"""Fits an adapter to its base model's tensors, with peft's arithmetic, for any back end.

An update of a matmul stays apart, so that adapters share their base. The embedding is only looked
up, so its changes are merged into its rows as those are read.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.formats.lora import Adapter, Update, unimplemented
from forerun.formats.tensors import Tensor, Tensors, row_runs, same_values, tensor_from_array

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Base:
    """What an adapter needs to know of its base."""

    tensors: Tensors
    embedding: str  # this and `head` are the modules' names
    head: str
    tied: bool
    transposed: bool  # the layers' matrices are stored [input, output]


@dataclass(frozen=True)
class Adapted:
    replaced: dict[str, Tensor]  # by the tensor's name. A tied output layer may get its own.
    updates: dict[str, Update]  # of matmuls, by the module's name
    gains: dict[str, tuple[Tensor, Tensor]]  # DoRA's factor and offset for an updated matmul


def adapt(adapter: Adapter, base: Base) -> Adapted:
    embedding, head = f"{base.embedding}.weight", f"{base.head}.weight"

    def stored(name: str) -> Tensor:
        if tensor := base.tensors.find(embedding if base.tied and name == head else name):
            return tensor
        raise adapter.misfit(base.tensors.owner, name)

    def current(name: str) -> Tensor:
        return replaced.get(name) or stored(name)

    def require(fits: bool, name: str) -> None:
        if not fits:
            raise adapter.misfit(base.tensors.owner, name)

    replaced = dict(adapter.saved)
    for name, tensor in adapter.saved.items():
        resizable = int(name in (embedding, head))
        require(tensor.shape[resizable:] == stored(name).shape[resizable:], name)
        if base.tied and resizable and not adapter.has_own_copy(name.removesuffix(".weight")):
            replaced.setdefault(head if name == embedding else embedding, tensor)
    # peft also saves tables that it did not train, and in a wider type.
    replaced = {name: t for name, t in replaced.items() if not same_values(t, stored(name))}

    for module, rows in adapter.token_rows.items():
        ids, table = adapter.token_ids(module), current(name := f"{module}.weight")
        fits = rows.shape == (len(ids), *table.shape[1:]) and max(ids, default=0) < table.shape[0]
        require(fits, module)
        replaced[name] = _with_rows(table, np.array(ids, np.int64), rows.floats())
        if base.tied and name == embedding and not adapter.has_own_copy(base.head):
            replaced[head] = replaced[name]

    updates, gains = dict(adapter.updates), {}
    for module, update in adapter.updates.items():
        if update.looks_up != (module == base.embedding):
            raise unimplemented(adapter.name, f"LoRA on the embedding {module:.100}")
        weight = current(f"{module}.weight")
        flipped = update.looks_up or (base.transposed and module != base.head)
        shape = update.up.shape[0], update.down.shape[1]
        require(weight.shape == (shape[::-1] if flipped else shape), module)
        gain = _dora_gain(weight, update, flipped)
        if update.looks_up:
            replaced[embedding] = _merged(weight, updates.pop(module), gain)
        elif gain is not None:
            bias = replaced.get(f"{module}.bias") or base.tensors.find(f"{module}.bias")
            offset = (1 - gain) * (bias.floats() if bias else 0)  # the gain spares the bias
            gains[module] = tensor_from_array(gain), tensor_from_array(offset)

    if replaced.keys() & {embedding, head}:
        require(current(embedding).shape[0] == current(head).shape[0], base.head)
        replaced |= {name: current(name) for name in (embedding, head) if base.tied}
    return Adapted(replaced, updates, gains)


def _dora_gain(weight: Tensor, update: Update, flipped: bool) -> Floats | None:
    """Returns, for each output, its magnitude over the length of its updated weights."""
    if update.magnitude is None:
        return None
    merged = _merged(weight, update, None, flipped)
    squares = [np.square(merged.floats(*run)).sum(int(not flipped)) for run in row_runs(merged)]
    lengths = np.sqrt(np.sum(squares, axis=0) if flipped else np.concatenate(squares))
    return np.asarray(update.magnitude.floats() / lengths, np.float32)


def _merged(weight: Tensor, update: Update, gain: Floats | None, flipped: bool = True) -> Tensor:
    up, down = update.up.floats() * np.float32(update.scale), update.down.floats()
    left, right = (down.T, up.T) if flipped else (up, down)

    def read(start: int, stop: int) -> Floats:
        rows = weight.floats(start, stop) + left[start:stop] @ right
        return rows if gain is None else rows * gain

    return Tensor("F32", weight.shape, read)


def _with_rows(table: Tensor, ids: NDArray[np.int64], rows: Floats) -> Tensor:
    def read(start: int, stop: int) -> Floats:
        values, inside = table.floats(start, stop).copy(), (start <= ids) & (ids < stop)
        values[ids[inside] - start] = rows[inside]
        return values

    return Tensor("F32", table.shape, read)
