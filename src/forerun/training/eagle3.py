"""The EAGLE-3 head that training makes, which starts out able to copy from its context.

Much of a reply repeats names and phrases from earlier on. An *induction head* predicts those: it
attends to the place after the last token's earlier use, and copies the token there. An hour's data
is far too little to find that circuit, so the weights start with it. One layer is enough, since
slot t has both the embedding of token t, as the target's first hidden state, and token t + 1.
"""

from typing import Any

import torch

from forerun.models.head_graphs import TARGET_EMBEDDING, TargetShape
from forerun.training.heads import TrainableHead, random_matrix

Tensor = torch.Tensor

_DRAFT_VOCABULARY = 24576
_LAYERS = "eagle_aux_hidden_state_layer_ids"
# A head is trained on short texts. Most dimensions must barely turn in a long one.
_ROPE_THETA = 1e8
_LEAST_VARIANCE = 0.05  # as a share of the median, of a direction that whitening lifts
_DAMPING = 0.3  # of the random weights under the induction heads
_COPIED = 0.7  # the size of a token in the state, beside the rest


class Eagle3(TrainableHead):
    """Has the authors' sizes and inputs. Runs in formats 1 and 2 hold such a head."""

    outputs = ("lm_head.weight",)
    writing_share = 0.4

    @staticmethod
    def config(target: TargetShape, name: str) -> dict[str, Any]:
        heads = target.hidden_size // 64 if target.hidden_size % 64 == 0 else 1
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "vocab_size": target.vocab_size,
            "draft_vocab_size": min(target.vocab_size, 16384),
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
        by_frequency = counts.argsort(descending=True, stable=True)
        self.ids = by_frequency[: config["draft_vocab_size"]].sort().values
        head_dim = config.get("head_dim", width // config["num_attention_heads"])
        queries, keys = (head_dim * config[f"num_{n}_heads"] for n in ("attention", "key_value"))
        inner = config["intermediate_size"]
        self.trained["fc"] = random_matrix(width, len(self.scales) - width, 0.3)
        self.trained["fc"].data[:, -width:] += 0.3 * torch.eye(width)
        self.trained["out"] = 0.5 * torch.eye(width)
        self.trained["norm"] = torch.ones(width)
        for name, shape in {
            "self_attn/q_proj": (queries, 2 * width, 1.0),
            "self_attn/k_proj": (keys, 2 * width, 1.0),
            "self_attn/v_proj": (keys, 2 * width, 1.0),
            "self_attn/o_proj": (width, queries, 0.3),
            "mlp/gate_proj": (inner, width, 1.0),
            "mlp/up_proj": (inner, width, 1.0),
            "mlp/down_proj": (width, inner, 0.3),
        }.items():
            self.trained[f"midlayer/{name}"] = random_matrix(*shape)
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            self.trained[f"midlayer/{name}"] = torch.ones(width)

    def tensors(self, read: Tensor) -> dict[str, Tensor]:
        tensors = {f"{name.replace('/', '.')}.weight": w for name, w in self.trained.items()}
        tensors["lm_head.weight"] = tensors.pop("out.weight") * self.gain
        return tensors | self._inputs(tensors["fc.weight"], self.embedding[read])

    def published(self) -> dict[str, Tensor]:
        tensors, ids = super().published(), self.ids.cpu()
        tensors.pop(f"{TARGET_EMBEDDING}.weight", None)
        known = torch.zeros(len(self.embedding), dtype=torch.bool).index_fill_(0, ids, 1)
        return tensors | {"d2t": ids - torch.arange(len(ids)), "t2d": known}

    def _inputs(self, fc: Tensor, embedded: Tensor) -> dict[str, Tensor]:
        scaled = fc / self.scales[: -self.hidden_size]
        return {"fc.weight": scaled, f"{TARGET_EMBEDDING}.weight": embedded}


class InductionEagle3(Eagle3):
    """Reads the target's embedding and one late hidden state. More states add nothing."""

    whitening: Tensor  # embeddings share a few strong directions, so all would match each other
    learning_rate, writing_share = 1.6e-3, 0.55

    @staticmethod
    def config(target: TargetShape, name: str) -> dict[str, Any]:
        kv_heads = 2 if target.hidden_size < 2048 else 4
        return Eagle3.config(target, name) | {
            "draft_vocab_size": min(target.vocab_size, _DRAFT_VOCABULARY),
            "num_attention_heads": 4 * kv_heads,
            "num_key_value_heads": kv_heads,
            "head_dim": 128 if target.hidden_size >= 256 else 16,
            "rope_theta": _ROPE_THETA,
            _LAYERS: [0, max(target.layers - 3, target.layers // 2)],
        }

    def begin(self, target: TargetShape, counts: Tensor) -> None:
        super().begin(target, counts)
        common = self.embedding[self.ids.to(self.embedding.device)].cpu()
        variances, axes = torch.linalg.eigh(common.T @ common / len(common))
        floor = max(_LEAST_VARIANCE * variances.median(), 1e-5 * variances.max())
        whitening = axes * variances.clamp(min=floor).rsqrt() @ axes.T
        self.register_buffer("whitening", whitening / (common @ whitening).std())
        # Some families scale the embedding on its way into the first layer.
        first = self.scales[: self.hidden_size]
        first.fill_(float(first.median() / common.square().mean(0).sqrt().median()))
        self._plant_induction(self.config(target, ""))

    def _plant_induction(self, config: dict[str, Any]) -> None:
        """Makes the first head of each group match its token with the token before a slot's."""
        width, size = self.hidden_size, config["head_dim"]
        fc = self.trained["fc"].data
        q, k, v, o = (self.trained[f"midlayer/self_attn/{n}_proj"].data for n in "qkvo")
        slow = torch.arange(size)[torch.arange(size) % (size // 2) >= size // 8]  # under RoPE
        digest, place = _projection(len(slow), width), _projection(len(slow), width)
        fc -= 0.9 * place.T @ (place @ fc)
        fc[:, :width] = _DAMPING * fc[:, :width] + _COPIED * place.T @ digest
        copied = _projection(len(v), width)
        k *= _DAMPING
        v *= _DAMPING
        v[:, :width] += copied
        for group in range(config["num_key_value_heads"]):
            first = group * len(q) // config["num_key_value_heads"]
            q[first : first + size] *= _DAMPING
            q[first + slow, :width] += digest
            k[group * size + slow, width:] += place
            o[:, first : first + size] += _COPIED * copied[group * size :][:size].T

    def _inputs(self, fc: Tensor, embedded: Tensor) -> dict[str, Tensor]:
        token, state = (fc / self.scales[: -self.hidden_size]).chunk(2, dim=1)
        return {
            "fc.weight": torch.cat([(token @ self.whitening).float(), state], dim=1),
            "embed_tokens.weight": embedded @ self.whitening,
        }


def _projection(outputs: int, inputs: int) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(outputs, inputs))
