"""Runs a transformers model, with trees if it can take a mask and otherwise with chains."""

import inspect
import math
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, get_layer_types_and_kwargs

from forerun.backends.logits import Logits
from forerun.backends.model import (
    ATTENTION,
    FINAL,
    Floats,
    ForwardInput,
    KVSequence,
    Layers,
    Model,
    Output,
    probe_tokens,
    split_outputs,
)
from forerun.backends.torch.device import DTYPE_NAMES, device_of, to_host, wait_for, weight_of
from forerun.backends.torch.evaluation import without_cudnn_attention
from forerun.backends.torch.hazards import fixed_rope_length, hazard_in, ignores_window
from forerun.backends.torch.logits import logits_of
from forerun.backends.torch.packing import PackedPass
from forerun.backends.torch.pass_caches import AttendingCache, MaskedCache
from forerun.backends.torch.slots import SlotPool, SlotSequence
from forerun.common.errors import ForerunError, is_out_of_memory
from forerun.formats.config import Config
from forerun.formats.tensors import Tensor, tensor_from_torch
from forerun.models.rope import stretched_context

_PEFT_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_UNLIMITED_CONTEXT = 32768  # for models that state none


class TorchModel(Model):
    hazard: str | None = None  # why it must be called just as `generate` would call it
    watched = False  # the caller holds the module, and may change it between requests

    def __init__(self, module: Any) -> None:
        self.module = module
        self._config = config = module.config.get_text_config(decoder=True)
        self.device = device_of(module)
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.logit_scale = 1 / (getattr(config, "logits_scaling", None) or 1)
        self.logit_cap = getattr(config, "final_logit_softcapping", None) or 0.0
        self.layers = config.num_hidden_layers
        self.context_length = _context_length(config)
        self.weights = DTYPE_NAMES.get(module.dtype, str(module.dtype))
        self.backend = (
            f"torch {self.device}{'' if self.takes_trees else ', chains only'} "
            "(the text can differ from plain decoding where PyTorch's rounding does)"
        )
        self.prefill_rows, self.busy_rows = (512, 32) if self.device.type == "cpu" else (1024, 64)
        base = module.get_base_model() if hasattr(module, "get_base_model") else module
        self._parameters = inspect.signature(base.forward).parameters.keys()
        self._picks_rows = "logits_to_keep" in self._parameters
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"

    def tables(self) -> tuple[Tensor, Tensor]:
        embedding, output = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        return tensor_from_torch(weight_of(embedding)), tensor_from_torch(weight_of(output))

    def version(self) -> Hashable:
        """Returns a fingerprint of the weights and adapters. A probe's logits show most changes,
        and the rest is for changes to tokens or experts that the probe does not meet."""
        if not self.watched or self.hazard:
            return None
        if hazard := hazard_in(self.module):
            raise ForerunError(f"the model has {hazard} since it was loaded: load it again")
        sequence = self.new_sequence()
        try:
            probe = ForwardInput.chain(sequence, probe_tokens(self.vocab_size), 1)
            logits = self.forward([probe])[0].logits[0]
        finally:
            sequence.release()
        held = (p for p in self.module.parameters() if not p.is_meta)  # offloading renews the rest
        writes = [(p.data_ptr(), p.is_inference() or p._version) for p in held]
        rows = to_host(weight_of(self.module.get_input_embeddings()).sum(1))
        adapters = [[vars(m).get(name) for name in _PEFT_STATE] for m in self.module.modules()]
        return logits.tobytes(), rows.tobytes(), tuple(writes), repr(adapters)

    def is_close(self, found: Floats, expected: Floats) -> bool:
        tolerance = 1e-3 if self.weights == "f32" else 0.15
        return bool((found - expected).std() <= tolerance * expected.std())

    def _run(
        self, tokens: torch.Tensor, logit_rows: list[int], layers: Layers, **inputs: Any
    ) -> tuple[Logits, dict[int, Floats]]:
        picked = torch.tensor(logit_rows, dtype=torch.long)  # from the host it suits any device
        if self._picks_rows:
            inputs["logits_to_keep"] = picked
        hidden = [n for n in layers if n != ATTENTION]
        with torch.no_grad(), ExitStack() as stack:
            if ATTENTION in layers:
                inputs["output_attentions"] = True
                self._show_attention(stack)
            if self.device.type == "cuda":
                stack.enter_context(without_cudnn_attention())
            result = self.module(
                input_ids=tokens[None], use_cache=True, output_hidden_states=bool(hidden), **inputs
            )
        logits = result.logits[0] if self._picks_rows else result.logits[0, picked]
        states = {n: result.hidden_states[-1 if n == FINAL else n][0] for n in hidden}
        if ATTENTION in layers:
            states[ATTENTION] = _entropies(result.attentions[-1])[0].T
        wait_for(logits.device)
        return logits_of(logits), {n: to_host(state) for n, state in states.items()}

    def _show_attention(self, stack: ExitStack) -> None:
        """Switches to eager attention, the only implementation that shows its weights."""
        stack.callback(
            setattr, self._config, "_attn_implementation", self._config._attn_implementation
        )
        self._config._attn_implementation = "eager"
        for module in self.module.modules():
            if type(module).__name__.endswith("Attention"):
                stack.enter_context(module.register_forward_hook(_keep_entropies, prepend=True))


class TreeModel(TorchModel):
    def __init__(self, module: Any, attends: bool = False) -> None:
        """If it `attends`, it does the model's attention for it, a sequence at a time."""
        super().__init__(module)
        self.slots, self.attends = SlotPool(), attends
        self._is_probed = False  # until then it attends in small passes too
        self._kinds, settings = get_layer_types_and_kwargs(self._config)
        # Older transformers give one dictionary for all layers.
        each = settings if isinstance(settings, list) else [settings] * len(self._kinds)
        slides = not ignores_window(module)
        self._windows = [
            layer["sliding_window"] if kind == "sliding_attention" and slides else 0
            for kind, layer in zip(self._kinds, each, strict=False)
        ]

    def new_sequence(self) -> SlotSequence:
        return SlotSequence(self.slots, [], np.zeros(0, np.int64))

    def agrees_with(self, expected: Floats) -> bool:
        """Returns whether the probe's logits hold with many masked slots between its rows. Models
        that go by a slot's index rather than its position (ALiBi, GPT-Neo's local layers) fail."""
        sequence, tokens = self.new_sequence(), probe_tokens(self.vocab_size)
        try:
            for piece in (tokens[:1], tokens[1:3]):  # transformers treats a lone row differently
                self.forward([ForwardInput.chain(sequence, piece, 0)])
            rows = ForwardInput.chain(sequence, tokens[3:], 3)
            packed = PackedPass(self.slots, [rows], self.device)
            whole, gap = packed.whole, [3] * min(self.context_length, 4096)
            whole.runs *= 2  # so that it goes by its columns
            whole.columns = np.insert(whole.columns, gap, 0)
            whole.visible = np.insert(whole.visible, gap, False, axis=1)
            found = np.asarray(self._run_packed(packed, (), self.attends)[0])
        except Exception as error:  # each model has its own way of not taking a mask
            if is_out_of_memory(error):
                raise
            return False
        finally:
            self._is_probed = True
            sequence.release()
        return self.is_close(found, expected)

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        packed = PackedPass(self.slots, batch, self.device)
        masks = ATTENTION in hidden_state_layers or (self._is_probed and packed.is_small)
        attends = self.attends and not masks and self._config._attn_implementation == "sdpa"
        return split_outputs(batch, *self._run_packed(packed, hidden_state_layers, attends))

    def _run_packed(
        self, packed: PackedPass, layers: Layers, attends: bool
    ) -> tuple[Logits, dict[int, Floats]]:
        dtype = self.module.dtype
        cache: DynamicCache
        windows = dict(zip(self._kinds, self._windows, strict=False))
        if attends:
            cache = AttendingCache(packed, self._windows)
            empty = torch.zeros(1, 1, len(packed.tokens), 0, dtype=dtype, device=self.device)
            masks = dict.fromkeys(windows, empty)
        else:  # our mask replaces the model's own, so it has to hold the sliding window too
            cache = MaskedCache(packed, self.slots.layers)
            masks = {kind: packed.whole.mask(n, dtype, self.device) for kind, n in windows.items()}
        return self._run(
            packed.tokens,
            packed.logit_rows,
            layers,
            attention_mask=masks if len(masks) > 1 else masks.popitem()[1],
            position_ids=packed.positions[None],
            **{self._cache_name: cache},
        )


class ChainSequence(KVSequence):
    def __init__(self, tokens: list[int], cache: DynamicCache, bytes_per_token: int) -> None:
        super().__init__(tokens)
        self.cache, self._bytes_per_token = cache, bytes_per_token

    def _commit(self, path: list[int]) -> None:
        if len(path) < len(self.pending):
            self.cache.crop(len(path) - len(self.pending))

    def fork(self, length: int) -> "ChainSequence":
        fork = ChainSequence(self.tokens[:length], DynamicCache(), self._bytes_per_token)
        for layer, (keys, values) in self.keys_and_values().items():
            fork.cache.update(keys[:, :, :length], values[:, :, :length], layer)
        return fork

    def pages(self) -> dict[Hashable, int]:
        return {self: len(self.tokens) * self._bytes_per_token}

    def release(self) -> None:
        self.cache = DynamicCache()

    def fill(self, tokens: list[int], layers: dict[int, list[torch.Tensor]]) -> None:
        """Fills a new sequence with what `keys_and_values` returns."""
        self.tokens = tokens
        for layer, (keys, values) in layers.items():
            self.cache.update(keys, values, layer)

    def keys_and_values(self) -> dict[int, list[torch.Tensor]]:
        layers: list[Any] = self.cache.layers
        return {
            index: [part[:, :, : len(self.tokens)] for part in (layer.keys, layer.values)]
            for index, layer in enumerate(layers)
            if layer.is_initialized
        }


class ChainModel(TorchModel):
    """A model that makes its own masks, so that each sequence needs a call to itself."""

    takes_trees = False
    bytes_per_token = 0  # until `probe` has measured it

    def new_sequence(self) -> ChainSequence:
        # With no config it keeps every row, so that any can be rolled back.
        cache = DynamicCache(config=self._config if self.hazard else None)
        return ChainSequence([], cache, self.bytes_per_token)

    def run_plainly(self, hazard: str) -> None:
        """Stops drafting: the model gets a whole prompt in one call, and then a token at a time."""
        self.hazard, self.verifies_drafts, self.shares_prefixes = hazard, False, False
        self.prefill_rows = 1 << 30

    def probe(self, tokens: list[int]) -> Floats:
        """Returns a short text's last three logits, computed around a rejected draft token."""
        sequence = self.new_sequence()
        self.forward([ForwardInput.chain(sequence, [*tokens[:3], 0], 0)])
        sequence.commit([0, 1, 2])
        parts = [part for layer in sequence.keys_and_values().values() for part in layer]
        if not parts or sequence.cache.get_seq_length() != 3:
            raise ForerunError("it keeps no cache that can be rolled back")
        self.bytes_per_token = sum(part.nbytes for part in parts) // 3
        return np.asarray(self.forward([ForwardInput.chain(sequence, tokens[3:], 3)])[0].logits)

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        outputs = []
        for rows in batch:
            assert isinstance(rows.sequence, ChainSequence)
            tokens = torch.tensor(rows.tokens, device=self.device)
            logit_rows = list(range(len(tokens) - rows.num_logits, len(tokens)))
            inputs: dict[str, Any] = {self._cache_name: rows.sequence.cache}
            if "position_ids" in self._parameters:  # as `generate` does: RoBERTa's own start at 2
                start = len(rows.sequence.tokens) + len(rows.sequence.pending)
                inputs["position_ids"] = torch.arange(len(tokens), device=self.device)[None] + start
            outputs.append(Output(*self._run(tokens, logit_rows, hidden_state_layers, **inputs)))
        return outputs


def _entropies(weights: torch.Tensor) -> torch.Tensor:
    """Turns attention's weights into bits, as [1, head, row], unless a hook has done that."""
    return (
        torch.special.entr(weights.float()).sum(-1) / math.log(2) if weights.ndim == 4 else weights
    )


def _keep_entropies(module: Any, inputs: Any, output: Any) -> Any:
    """Frees a layer's attention weights, which transformers would keep for all layers."""
    if isinstance(output, tuple) and isinstance(output[-1], torch.Tensor) and len(output) == 2:
        return output[0], _entropies(output[1])
    return output


def _context_length(config: Any) -> int:
    if (fixed := fixed_rope_length(config)) is not None:
        return fixed
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", 0)
    if stated <= 0:
        return _UNLIMITED_CONTEXT
    stored = Config(config.model_type, config.to_dict())
    return stretched_context(stored, int(stated))
