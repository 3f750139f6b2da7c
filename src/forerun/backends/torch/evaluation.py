"""Evaluates a graph in plain torch: for heads, for their training, and to check other kernels."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from forerun.models import operations as op
from forerun.models.graph import Graph, Value

Tensor = torch.Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class Feed:
    """The inputs of one evaluation, whose rows are laid out as [batch, row]."""

    tokens: Tensor
    vectors: Tensor
    positions: Tensor
    logit_rows: Tensor | slice  # a mask
    # Takes the rows' queries, keys and values, as [batch, head, row, :].
    attend: Callable[[op.Attend, Tensor, Tensor, Tensor], Tensor]
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = functional.linear


def without_cudnn_attention() -> AbstractContextManager[None]:
    """torch prefers cuDNN's attention on new GPUs. That plans anew for each shape and thread, and
    nearly every pass has a shape of its own."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def masked_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    with without_cudnn_attention():
        return functional.scaled_dot_product_attention(
            query, keys, values, mask, scale=scale, enable_gqa=True
        )


def evaluate(graph: Graph, weights: Mapping[str, Tensor], feed: Feed) -> list[Tensor]:
    """Returns the graph's outputs. Each matrix is given as [outputs, inputs]."""
    results: dict[int, Tensor] = {}
    last_use = {value.step: step for step in graph.steps for value in step.operands}
    shown = {value.step for value in graph.outputs}

    def read(value: Value) -> Tensor:
        return results[value.step][..., value.offset : value.offset + value.width]

    for step in graph.steps:
        operands = list(map(read, step.operands))
        results[step.result.step] = _apply(step.operation, operands, weights, feed)
        for source in {value.step for value in step.operands} - shown:
            if last_use[source] is step:
                del results[source]
    return [read(value) for value in graph.outputs]


def _apply(
    operation: op.Operation, x: list[Tensor], weights: Mapping[str, Tensor], feed: Feed
) -> Tensor:
    match operation:
        case op.Input():
            return feed.vectors
        case op.Embed(table, by_position):
            rows = feed.positions if by_position else feed.tokens
            embedded = functional.embedding(rows, weights[f"{table.parts[0][0]}.weight"])
            return embedded.to(torch.promote_types(embedded.dtype, feed.vectors.dtype))
        case op.Linear(matrix, has_bias):
            parts = [
                feed.linear(
                    x[0], weights[f"{n}.weight"], weights[f"{n}.bias"] if has_bias else None
                )
                for n, _ in matrix.parts
            ]
            return torch.cat(parts, dim=-1) if parts[1:] else parts[0]
        case op.Norm(name, group, epsilon, center, has_bias, offset):
            norm = functional.layer_norm if center else functional.rms_norm
            y = norm(x[0].unflatten(-1, (-1, group)).float(), [group], eps=epsilon).to(x[0].dtype)
            y = y * (weights[f"{name}.weight"] + offset) if name else y
            return (y + weights[f"{name}.bias"] if has_bias else y).flatten(-2)
        case op.Affine(name):
            return x[0] * weights[f"{name}.weight"] + weights[f"{name}.bias"]
        case op.Rope(frequencies, scale):
            angles = feed.positions[..., None, None] * torch.tensor(frequencies, device=x[0].device)
            a, b = x[0].unflatten(-1, (-1, 2 * len(frequencies))).chunk(2, dim=-1)
            cos, sin = angles.cos() * scale, angles.sin() * scale
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(a.dtype)
        case op.Attend(spec):
            heads = (part.unflatten(-1, (-1, spec.head_dim)).transpose(1, 2) for part in x)
            return feed.attend(operation, *heads).transpose(1, 2).flatten(-2)
        case op.Activate(kind):
            return _ACTIVATIONS[kind](x[0]) * x[1] if x[1:] else _ACTIVATIONS[kind](x[0])
        case op.Add(scale):
            return x[0] + scale * x[1]
        case op.Scale(factor):
            return factor * x[0]
        case op.SelectLogitRows():
            return x[0][feed.logit_rows]
        case op.Concatenate():
            return torch.cat(x, dim=-1)
    raise NotImplementedError(f"{operation} has no torch form")
