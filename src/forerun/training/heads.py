"""Defines the trained parameters of a head, and derives its published tensors.

A few minutes give far too little data to learn a matrix with a row per token. So such a matrix is
the target's own times a small trained matrix, and the result is published. Inputs are scaled per
channel in the same way, since a few of the target's channels dwarf the rest.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch

from forerun.models.head_graphs import TargetShape, mlp_embedding_scale

Tensor = torch.Tensor

DEPTH = 3  # how many tokens ahead a head is trained to draft


class TrainableHead(torch.nn.Module, ABC):
    scales: Tensor
    ids: Tensor  # the tokens that it can draft, in order
    outputs: tuple[str, ...]  # the names of the matrices that give logits

    weight_file = "model.safetensors"
    prefix = ""
    learning_rate = 3e-3
    writing_share = 0.6  # the share of the time for generating replies; the rest is for training

    def __init__(
        self, target: TargetShape, tables: tuple[Tensor, Tensor], scales: Tensor, counts: Tensor
    ) -> None:
        """Makes the head from each channel's usual size (`scales`) and each token's frequency."""
        super().__init__()
        self.embedding, self.output = tables
        self.register_buffer("scales", scales)
        self.register_buffer("ids", torch.arange(target.vocab_size))
        self.hidden_size = target.hidden_size
        self.trained = torch.nn.ParameterDict()
        self.begin(target, counts)

    @staticmethod
    @abstractmethod
    def config(target: TargetShape, name: str) -> dict[str, Any]: ...

    @abstractmethod
    def begin(self, target: TargetShape, counts: Tensor) -> None:
        """Initialises the trained parameters."""

    @abstractmethod
    def tensors(self, read: Tensor) -> dict[str, Tensor]:
        """Returns the head's tensors, with embeddings for `read`. In place of logits, those in
        `outputs` give a final hidden state of the target's."""

    def published(self) -> dict[str, Tensor]:
        tensors = self.tensors(torch.arange(len(self.embedding), device=self.ids.device))
        tensors |= {name: self.output[self.ids] @ tensors[name] for name in self.outputs}
        return {self.prefix + name: tensor.bfloat16() for name, tensor in tensors.items()}

    @property
    def final_scales(self) -> Tensor:
        return self.scales[-self.hidden_size :]

    @property
    def gain(self) -> Tensor:
        """Returns the typical size of the hidden state that the target's output matrix expects."""
        return self.final_scales.median()


class Medusa(TrainableHead):
    weight_file = "medusa_lm_head.safetensors"
    outputs = tuple(f"{head}.1.weight" for head in range(DEPTH))

    @staticmethod
    def config(target: TargetShape, name: str) -> dict[str, Any]:
        sizes = {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size}
        return {
            "base_model_name_or_path": name,
            "medusa_num_heads": DEPTH,
            "medusa_num_layers": 1,
            **sizes,
        }

    def begin(self, target: TargetShape, counts: Tensor) -> None:
        for head in range(DEPTH):
            self.trained[f"inner{head}"] = random_matrix(self.hidden_size, self.hidden_size, 0.3)
            self.trained[f"bias{head}"] = torch.zeros(self.hidden_size)
            self.trained[f"out{head}"] = 0.2 * torch.eye(self.hidden_size)

    def tensors(self, read: Tensor) -> dict[str, Tensor]:
        own, even, tensors = self.trained, self.gain / self.final_scales, {}
        for head in range(DEPTH):
            tensors[f"{head}.0.linear.weight"] = own[f"inner{head}"] * even * 2
            tensors[f"{head}.0.linear.bias"] = own[f"bias{head}"] * self.gain
            tensors[f"{head}.1.weight"] = own[f"out{head}"] * even
        return tensors


class Speculator(TrainableHead):
    prefix = "speculator."
    outputs = ("head.0.weight",)

    @staticmethod
    def config(target: TargetShape, name: str) -> dict[str, Any]:
        return {
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "model_type": "mlp_speculator",
            "vocab_size": target.vocab_size,
            "emb_dim": target.hidden_size,
            "inner_dim": target.hidden_size,
            "n_predict": DEPTH,
            "n_candidates": 5,
            "top_k_tokens_per_head": [4, 3, 2],
            "tie_weights": True,
            "scale_input": True,
            "torch_dtype": "bfloat16",
        }

    def begin(self, target: TargetShape, counts: Tensor) -> None:
        self._centre = self.embedding.mean(0)
        self._spread = float((self.embedding[:4096] - self._centre).std())
        for name, size in (("first", 0.5), ("later", 0.5), ("token", 0.7), ("out", 0.3)):
            self.trained[name] = random_matrix(self.hidden_size, self.hidden_size, size)
        self.trained["gain"] = torch.ones(self.hidden_size)
        self.trained["bias"] = torch.zeros(self.hidden_size)

    def tensors(self, read: Tensor) -> dict[str, Tensor]:
        own, scales = self.trained, self.final_scales
        tokens = (self.embedding[read] - self._centre) / self._spread
        return {
            "emb.0.weight": tokens @ own["token"] / mlp_embedding_scale(DEPTH, self.hidden_size),
            "proj.0.weight": own["first"] * (scales.square().mean().sqrt() / scales),
            "proj.1.weight": own["later"],
            "ln.0.weight": own["gain"],
            "ln.0.bias": own["bias"],
            "head.0.weight": own["out"] * self.gain,
        }


def random_matrix(outputs: int, inputs: int, size: float) -> Tensor:
    return torch.randn(outputs, inputs) * size / math.sqrt(inputs)
