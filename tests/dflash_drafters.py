"""Tiny DFlash drafters, their files, and the logits that transformers gives for them."""

import json
from dataclasses import dataclass

import gguf
import torch
from safetensors.torch import save_file
from support import SIZES, randomised
from tiny_families import FULL, SLIDING
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

MASK, WINDOW, THETA = 99, 5, 1000.0
_RENAMES = {"encoder.fc": "fc", "encoder.output_norm_enc": "hidden_norm"}


@dataclass
class DFlash:
    target: torch.nn.Module
    model: MuseGlimmerAssistantModel
    options: dict  # under dflash_config

    @classmethod
    def of(cls, target, kinds=(FULL, FULL), block_size=6, **options):
        sizes = {name: SIZES[name] for name in ("intermediate_size", "max_position_embeddings")}
        config = MuseGlimmerAssistantConfig(
            **sizes,
            hidden_size=target.config.hidden_size,
            num_hidden_layers=len(kinds),
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=20,
            layer_types=list(kinds),
            rope_parameters={"rope_type": "default", "rope_theta": THETA},
            block_size=block_size,
            target_layer_ids=[target.config.num_hidden_layers - 2, 0],  # in no order
        )
        torch.manual_seed(1)
        options |= {"mask_token_id": MASK, "target_layer_ids": config.target_layer_ids}
        return cls(target, randomised(MuseGlimmerAssistantModel(config)), options)

    def tensors(self):
        parts = ((name.removesuffix(".weight"), x) for name, x in self.model.state_dict().items())
        return {f"{_RENAMES.get(name, name)}.weight": x for name, x in parts}

    def save(self, folder):
        """Writes it as z-lab publishes its drafters."""
        own, slides = self.model.config.to_dict(), SLIDING in self.model.config.layer_types
        kept = (*SIZES, "head_dim", "layer_types", "block_size", "rms_norm_eps", "hidden_act")
        config = {key: own[key] for key in kept if key in own and "token" not in key} | {
            "architectures": ["DFlashDraftModel"],
            "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
            "model_type": "qwen3",
            "vocab_size": self.target.config.vocab_size,
            "num_target_layers": self.target.config.num_hidden_layers,
            "rope_theta": THETA,
            "use_sliding_window": slides,
            "sliding_window": WINDOW if slides else None,
            "dflash_config": self.options,
        }
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(self.tensors(), folder / "model.safetensors")
        return folder

    def gguf_contents(self):
        own, options = self.model.config, self.options
        slides = [kind == SLIDING for kind in own.layer_types]
        keys = {
            "block_count": own.num_hidden_layers,
            "context_length": own.max_position_embeddings,
            "embedding_length": own.hidden_size,
            "feed_forward_length": own.intermediate_size,
            "attention.head_count": own.num_attention_heads,
            "attention.head_count_kv": own.num_key_value_heads,
            "attention.key_length": own.head_dim,
            "attention.layer_norm_rms_epsilon": own.rms_norm_eps,
            "attention.sliding_window": WINDOW if any(slides) else None,
            "attention.sliding_window_pattern": slides if any(slides) else None,
            "attention.causal": options.get("causal"),
            "rope.freq_base": THETA,
            "block_size": own.block_size,
            "target_layers": [index + 1 for index in own.target_layer_ids],
            "embedding_scale": options.get("input_embedding_scale"),
            "logit_scale": options.get("output_multiplier"),
            "final_logit_softcapping": options.get("final_logit_softcapping"),
        }
        keys = {f"dflash.{key}": value for key, value in keys.items()}
        keys |= {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": MASK}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, own.num_hidden_layers)
        outer = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight"}
        return keys, {
            outer.get(name) or names.get_name(f"model.{name}", [".weight"]): x.numpy()
            for name, x in self.tensors().items()
        }

    def block_logits(self, contexts, rows):
        """Takes a tensor of contexts, each ending with its root."""
        target, options, length = self.target, self.options, contexts.shape[1] - 1
        states = target(contexts[:, :-1], use_cache=False, output_hidden_states=True).hidden_states
        states = torch.cat([states[index + 1] for index in options["target_layer_ids"]], -1)
        block = torch.nn.functional.pad(contexts[:, -1:], (0, rows - 1), value=MASK)
        embedding = target.get_input_embeddings()
        scale = options.get("input_embedding_scale")
        embedded = embedding.weight[block] * scale if scale else embedding(block)
        masks = None  # the class's own has every row see everything
        if SLIDING in self.model.config.layer_types or options.get("causal"):
            masks = {kind: self._mask(kind, length, rows) for kind in (FULL, SLIDING)}
        hidden = self.model(embedded, states, masks).last_hidden_state[:, 1:]
        logits = target.lm_head(hidden) * options.get("output_multiplier", 1)
        cap = options.get("final_logit_softcapping")
        return torch.tanh(logits / cap) * cap if cap else logits

    def logits(self, context, path):
        """Those for the token after the path, of which only the length matters."""
        rows = min(self.model.config.block_size, 8)
        return self.block_logits(torch.tensor([context]), rows)[0, len(path)].numpy()

    def _mask(self, kind, length, rows):
        """As in z-lab's code. The class's own window is wider by one, and never causal."""
        back = torch.arange(length, length + rows)[:, None] - torch.arange(length + rows)
        seen = back.abs() < (WINDOW if kind == SLIDING else length + rows)
        return (seen & (back >= 0) if self.options.get("causal", kind == SLIDING) else seen)[
            None, None
        ]
