"""Fits a head's checkpoint to a target, and makes the drafter that runs it."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.model import Model
from forerun.backends.native.model import NativeModel
from forerun.backends.placement import MAX_COST_IN_INT8, Placement
from forerun.common.errors import ForerunError
from forerun.drafters.eagle import EagleDrafter
from forerun.drafters.medusa_mlp import MultiHeadDrafter
from forerun.engine.drafter import Drafter
from forerun.formats.config import Config
from forerun.formats.heads import Head
from forerun.formats.tensors import Tensor, Tensors
from forerun.models import head_graphs
from forerun.models.operations import Embed


def head_drafter(
    head: Head, target: Model, placement: Placement, weights: str | None
) -> tuple[Drafter, str]:
    """Returns the drafter, and the type of its weights."""
    if not target.layers:
        raise ForerunError(f"{head.name} needs hidden states, which a function does not show")
    shape = head_graphs.TargetShape(target.vocab_size, target.hidden_size, target.layers)
    stored = head.tensors.by_name
    if (first := stored.get("0.0.linear.weight")) and first.shape:  # Medusa may state no sizes
        head_graphs.require_match(head.name, "hidden size", first.shape[-1], target.hidden_size)
    if head.kind == "eagle3" and "lm_head.weight" not in stored:
        head = _with_output_of(target, head)
        stored = head.tensors.by_name
    placement, weights = placement.for_draft(weights or _default_weights(head, target))
    design = head_graphs.design_of(head.kind, head.config, stored, shape, placement.device is None)
    borrowed = (head_graphs.TARGET_EMBEDDING, head_graphs.TARGET_OUTPUT)
    lent = {f"{name}.weight": t for name, t in zip(borrowed, target.tables(), strict=True)}
    graphs = [*design.stages, *([design.encoder] if design.encoder else [])]
    tensors = Tensors(head.name, {**stored, **lent})
    models = placement.attempt(lambda own: own.open_graphs(graphs, tensors, weights))
    if graphs[0].cache_layers:
        ids = _target_ids(head, design.logit_count, target.vocab_size)
        encoder = models[-1] if design.encoder else None
        return EagleDrafter(models[0], encoder, design.hidden_state_layers, ids), models[0].weights
    reads_tokens = any(isinstance(step.operation, Embed) for step in graphs[0].steps)
    return MultiHeadDrafter(models, reads_tokens), models[0].weights


def _default_weights(head: Head, target: Model) -> str | None:
    """Returns int4 for an EAGLE-3 head that is large beside its target, as for a draft model."""
    if head.kind != "eagle3" or not isinstance(target, NativeModel):
        return None
    read = (t for name, t in head.tensors.by_name.items() if name != "embed_tokens.weight")
    size = sum(math.prod(tensor.shape) for tensor in read)
    return "int4" if size > MAX_COST_IN_INT8 * target.weight_bytes else None


def _with_output_of(target: Model, head: Head) -> Head:
    """Lends the head the target's output matrix, or the rows of it that its `d2t` names."""
    output, offsets = target.tables()[1], head.tensors.by_name.get("d2t")
    count = offsets.shape[0] if offsets and offsets.shape else target.vocab_size
    if (ids := _target_ids(head, count, target.vocab_size)) is not None:
        rows = output.rows()[ids]
        output = Tensor(output.dtype, (count, target.hidden_size), lambda a, b: rows[a:b])
    config = Config(head.config.owner, {**head.config.values, "draft_vocab_size": count})
    tensors = Tensors(head.name, {**head.tensors.by_name, "lm_head.weight": output})
    return replace(head, config=config, tensors=tensors)


def _target_ids(head: Head, count: int, vocab_size: int) -> NDArray[np.int64] | None:
    offsets = head.tensors.by_name.get("d2t")
    if offsets is None and count == vocab_size:
        return None
    if offsets and offsets.shape == (count,) and offsets.dtype in ("I64", "I32"):
        ids: NDArray[np.int64] = np.arange(count) + offsets.rows()
        if ids.min() >= 0 and ids.max() < vocab_size:
            return ids
    raise ForerunError(f"{head.name} lacks a d2t that maps its vocabulary into the target's")
