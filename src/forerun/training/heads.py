"""Defines the trained parameters of each kind of head, and derives its published tensors.

A few minutes give far too little data to learn a matrix with a row per token. So such a matrix is
the target's own times a small trained matrix, and the result is published. Inputs are scaled per
channel in the same way, since a few of the target's channels dwarf the rest.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch

from forerun.models.head_graphs import TARGET_EMBEDDING, TargetShape, mlp_embedding_scale

Tensor = torch.Tensor

DEPTH = 3  # how many tokens ahead a head is trained to draft
_DRAFT_VOCABULARY = 16384


class TrainableHead(torch.nn.Module, ABC):
    scales: Tensor
    ids: Tensor  # the tokens that it can draft, in order

    weight_file = "model.safetensors"
    prefix = ""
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
    def tensors(self, read: Tensor, scored: Tensor) -> dict[str, Tensor]:
        """Returns the head's tensors, with embeddings for `read` and output rows for `scored`."""

    def published(self) -> dict[str, Tensor]:
        tensors = self.tensors(torch.arange(len(self.embedding), device=self.ids.device), self.ids)
        tensors.pop(f"{TARGET_EMBEDDING}.weight", None)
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
            self.trained[f"inner{head}"] = _random(self.hidden_size, self.hidden_size, 0.3)
            self.trained[f"bias{head}"] = torch.zeros(self.hidden_size)
            self.trained[f"out{head}"] = 0.2 * torch.eye(self.hidden_size)

    def tensors(self, read: Tensor, scored: Tensor) -> dict[str, Tensor]:
        own, even, tensors = self.trained, self.gain / self.final_scales, {}
        for head in range(DEPTH):
            tensors[f"{head}.0.linear.weight"] = own[f"inner{head}"] * even * 2
            tensors[f"{head}.0.linear.bias"] = own[f"bias{head}"] * self.gain
            tensors[f"{head}.1.weight"] = self.output[scored] @ (own[f"out{head}"] * even)
        return tensors


class Speculator(TrainableHead):
    prefix = "speculator."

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
            self.trained[name] = _random(self.hidden_size, self.hidden_size, size)
        self.trained["gain"] = torch.ones(self.hidden_size)
        self.trained["bias"] = torch.zeros(self.hidden_size)

    def tensors(self, read: Tensor, scored: Tensor) -> dict[str, Tensor]:
        own, scales = self.trained, self.final_scales
        tokens = (self.embedding[read] - self._centre) / self._spread
        return {
            "emb.0.weight": tokens @ own["token"] / mlp_embedding_scale(DEPTH, self.hidden_size),
            "proj.0.weight": own["first"] * (scales.square().mean().sqrt() / scales),
            "proj.1.weight": own["later"],
            "ln.0.weight": own["gain"],
            "ln.0.bias": own["bias"],
            "head.0.weight": self.output[scored] @ (own["out"] * self.gain),
        }


class Eagle3(TrainableHead):
    writing_share = 0.4

    @staticmethod
    def config(target: TargetShape, name: str) -> dict[str, Any]:
        heads = target.hidden_size // 64 if target.hidden_size % 64 == 0 else 1
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "vocab_size": target.vocab_size,
            "draft_vocab_size": min(target.vocab_size, _DRAFT_VOCABULARY),
            "hidden_size": target.hidden_size,
            "intermediate_size": 2 * target.hidden_size,
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // next((n for n in (4, 3, 2) if heads % n == 0), 1),
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }

    def begin(self, target: TargetShape, counts: Tensor) -> None:
        config, width = self.config(target, ""), self.hidden_size
        self.ids = counts.argsort(descending=True, stable=True)[:_DRAFT_VOCABULARY].sort().values
        keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
        inner = config["intermediate_size"]
        self.trained["fc"] = _random(width, 3 * width, 0.3)
        self.trained["fc"].data[:, -width:] += 0.3 * torch.eye(width)
        self.trained["out"] = 0.5 * torch.eye(width)
        self.trained["norm"] = torch.ones(width)
        for name, shape in {
            "self_attn/q_proj": (width, 2 * width, 1.0),
            "self_attn/k_proj": (keys, 2 * width, 1.0),
            "self_attn/v_proj": (keys, 2 * width, 1.0),
            "self_attn/o_proj": (width, width, 0.3),
            "mlp/gate_proj": (inner, width, 1.0),
            "mlp/up_proj": (inner, width, 1.0),
            "mlp/down_proj": (width, inner, 0.3),
        }.items():
            self.trained[f"midlayer/{name}"] = _random(*shape)
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            self.trained[f"midlayer/{name}"] = torch.ones(width)

    def tensors(self, read: Tensor, scored: Tensor) -> dict[str, Tensor]:
        tensors = {f"{name.replace('/', '.')}.weight": w for name, w in self.trained.items()}
        tensors["fc.weight"] = tensors["fc.weight"] / self.scales[: -self.hidden_size]
        tensors["lm_head.weight"] = self.output[scored] @ (tensors.pop("out.weight") * self.gain)
        return tensors | {f"{TARGET_EMBEDDING}.weight": self.embedding[read]}

    def published(self) -> dict[str, Tensor]:
        known = torch.zeros(len(self.embedding), dtype=torch.bool).index_fill_(0, self.ids.cpu(), 1)
        return super().published() | {
            "d2t": self.ids.cpu() - torch.arange(len(self.ids)),
            "t2d": known,
        }


def _random(outputs: int, inputs: int, size: float) -> Tensor:
    return torch.randn(outputs, inputs) * size / math.sqrt(inputs)


HEADS: dict[str, type[TrainableHead]] = {"mlp": Speculator, "medusa": Medusa, "eagle3": Eagle3}
