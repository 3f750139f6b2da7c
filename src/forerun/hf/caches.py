"""Copies keys and values between transformers' KV caches and the engine's sequences."""

from typing import Any

import torch
from torch.nn.functional import pad

from forerun.backends.model import KVSequence, Model


def sequence_from(
    cache: Any, row: int, ids: torch.Tensor, mask: torch.Tensor, model: Model
) -> KVSequence:
    """Returns one row of the KV cache as a sequence, without its padding."""
    # It is copied and not recomputed, since it may come from embeddings or have been edited.
    held = int(cache.get_seq_length())
    present, layers = mask[row, :held], {}
    for index, layer in enumerate(cache.layers):
        if layer.is_initialized:
            # A sliding layer has dropped what no later row can see.
            dropped = (0, 0, held - layer.keys.shape[2], 0)
            parts = (pad(x[row : row + 1], dropped) for x in (layer.keys, layer.values))
            layers[index] = [part[:, :, present.to(part.device)] for part in parts]
    sequence: Any = model.new_sequence()
    sequence.fill(ids[row, :held][present].tolist(), layers)
    return sequence  # type: ignore[no-any-return]


def extend(cache: Any, sequences: list[Any], mask: torch.Tensor) -> None:
    """Appends the positions that the KV cache lacks. Padding gets zeros, which its mask hides."""
    held = int(cache.get_seq_length())
    rows = [sequence.keys_and_values() for sequence in sequences]
    for layer, example in rows[0].items():
        parts = [x.new_zeros(len(mask), x.shape[1], mask.shape[1], x.shape[3]) for x in example]
        for row, layers in enumerate(rows):
            for part, own in zip(parts, layers[layer], strict=True):
                places = mask[row].nonzero()[:, 0].to(part.device)
                part[row, :, places] = own[0, :, : len(places)]
        cache.update(*(part[:, :, held:] for part in parts), layer)
