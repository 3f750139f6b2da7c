"""Chooses how a transformers model is run: with trees, with chains, or as `generate` would."""

from typing import Any

import numpy as np
from transformers.cache_utils import get_layer_types_and_kwargs

from forerun.backends.model import Floats, probe_tokens
from forerun.backends.torch.hazards import adapter_hazard_in, hazard_in
from forerun.backends.torch.model import ChainModel, TorchModel, TreeModel
from forerun.common.errors import first_line, is_out_of_memory
from forerun.formats.config import UnsupportedModelError

_MASKABLE = {"full_attention", "sliding_attention"}


def check_architecture(module: Any, name: str) -> None:
    """Refuses an architecture that cannot be run. The module needs no weights for this."""
    config = module.config.get_text_config(decoder=True)
    named = str(getattr(module.config, "architectures", None))
    other_task = any(task in named for task in ("MaskedLM", "Classification", "QuestionAnswering"))
    if module.config.is_encoder_decoder or module.get_output_embeddings() is None or other_task:
        raise UnsupportedModelError(f"{name} ({config.model_type}) is not a causal language model")
    kinds = set(get_layer_types_and_kwargs(config)[0])
    if getattr(module, "_is_stateful", False) or not kinds <= {*_MASKABLE, "chunked_attention"}:
        raise UnsupportedModelError(
            f"{name} ({config.model_type}) has a recurrent or compressed state, which cannot be "
            "rolled back after a rejected draft token on the torch back end: choose a model with "
            "ordinary attention, or give --backend native for Qwen3.5, LFM2 and Gemma 4"
        )
    if adapter := adapter_hazard_in(module):
        raise UnsupportedModelError(
            f"{name} has {adapter}, which only its own generate applies: call that"
        )


def wrap(module: Any, name: str) -> TorchModel:
    check_architecture(module, name)
    config = module.config.get_text_config(decoder=True)
    chains = ChainModel(module)
    try:
        expected = chains.probe(probe_tokens(chains.vocab_size))
        hazard = hazard_in(module) or _lookahead_in(chains, expected)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = first_line(error)
        raise UnsupportedModelError(
            f"{name} ({config.model_type}) cannot be run: {cause}"
        ) from error
    if hazard:
        chains.run_plainly(hazard)
    elif set(get_layer_types_and_kwargs(config)[0]) <= _MASKABLE and (
        config._attn_implementation in ("eager", "sdpa")
    ):
        trees = TreeModel(module)
        if trees.agrees_with(expected):
            attending = TreeModel(module, attends=True)
            trees = attending if attending.agrees_with(expected) else trees
            trees.bytes_per_token = chains.bytes_per_token
            return trees
    return chains


def _lookahead_in(chains: ChainModel, expected: Floats) -> str | None:
    """Names the hazard if changing the probe's last token changes an earlier row's logits."""
    tokens = probe_tokens(chains.vocab_size)
    found = chains.probe([*tokens[:-1], tokens[0]])
    causal = chains.is_close(np.nan_to_num(found[:2]), np.nan_to_num(expected[:2]))
    return None if causal else "attention that looks ahead"
