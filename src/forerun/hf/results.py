"""Builds the result of `generate`, in transformers' own types."""

from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from forerun.backends.torch.device import device_of
from forerun.hf.caches import extend
from forerun.hf.run import Run


def result_of(run: Run, model: Any, config: Any, cache: Any) -> Any:
    prompt_length = run.mask.shape[1]
    steps = run.sequences.shape[1] - prompt_length
    mask = torch.nn.functional.pad(run.mask, (0, steps - 1), value=True)  # all but the last token
    wants_cache = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    if wants_cache:
        run.read_padding()
    if cache is not None and wants_cache:
        extend(cache, [run.caches[row] for row in range(len(mask))], mask)
    if not config.return_dict_in_generate:
        return run.sequences
    fields: dict[str, Any] = {
        "scores": tuple(run.scores[:steps]) or None,
        "logits": tuple(run.logits[:steps]) or None,
    }
    if config.output_hidden_states:
        fields["hidden_states"] = _hidden_states(model, run.sequences[:, :-1], mask, prompt_length)
    output: Any = GenerateDecoderOnlyOutput
    return output(sequences=run.sequences, cache=cache, **fields)


def _hidden_states(
    model: Any, ids: torch.Tensor, mask: torch.Tensor, prompt_length: int
) -> tuple[tuple[torch.Tensor, ...], ...]:
    """Computes the hidden states in one more pass, and splits them by step as `generate` does."""
    device = device_of(model)
    output = model.base_model(
        input_ids=ids.to(device),
        attention_mask=mask.long().to(device),
        position_ids=(mask.cumsum(1) - 1).masked_fill(~mask, 0).to(device),
        output_hidden_states=True,
        use_cache=False,
    )
    spans = [(0, prompt_length), *((at, at + 1) for at in range(prompt_length, ids.shape[1]))]
    return tuple(tuple(state[:, a:b] for state in output.hidden_states) for a, b in spans)
