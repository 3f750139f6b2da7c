"""What `generate` returns, in transformers' own forms."""

from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

from forerun.hf.run import Run


def result_of(run: Run, model: Any, config: Any, cache: Any) -> Any:
    prompt_length = run.mask.shape[1]
    steps = run.sequences.shape[1] - prompt_length
    mask = torch.nn.functional.pad(run.mask, (0, steps - 1), value=True)  # all but the last token
    wants_cache = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
    if cache is not None and wants_cache:
        _fill(cache, run, mask)
    if not config.return_dict_in_generate:
        return run.sequences
    fields: dict[str, Any] = {
        "scores": tuple(run.scores[:steps]) or None,
        "logits": tuple(run.logits[:steps]) or None,
    }
    if config.output_hidden_states or config.output_attentions:
        fields |= _internals(model, config, run.sequences[:, :-1], mask, prompt_length)
    output: Any = GenerateDecoderOnlyOutput
    return output(sequences=run.sequences, cache=cache, **fields)


def _fill(cache: Any, run: Run, mask: torch.Tensor) -> None:
    """Adds what the cache lacks. Padding gets zeros."""
    held = int(cache.get_seq_length())
    sequences: list[Any] = [run.caches[row] for row in range(len(mask))]
    rows = [sequence.keys_and_values() for sequence in sequences]
    for layer, example in rows[0].items():
        parts = [x.new_zeros(len(mask), x.shape[1], mask.shape[1], x.shape[3]) for x in example]
        for row, layers in enumerate(rows):
            for part, own in zip(parts, layers[layer], strict=True):
                places = mask[row].nonzero()[: own.shape[2], 0].to(part.device)
                part[row, :, places] = own[0, :, : len(places)]
        cache.update(*(part[:, :, held:] for part in parts), layer)


def _internals(
    model: Any, config: Any, ids: torch.Tensor, mask: torch.Tensor, prompt_length: int
) -> dict[str, Any]:
    """Hidden states and attentions, from one more pass, cut up as if they had come step by step."""
    output = model.base_model(
        input_ids=ids.to(model.device),
        attention_mask=mask.long().to(model.device),
        position_ids=(mask.cumsum(1) - 1).clamp(min=0).to(model.device),
        output_hidden_states=config.output_hidden_states,
        output_attentions=config.output_attentions,
        use_cache=False,
    )
    spans = [(0, prompt_length), *((at, at + 1) for at in range(prompt_length, ids.shape[1]))]
    fields = {}
    if config.output_hidden_states:
        fields["hidden_states"] = tuple(
            tuple(state[:, a:b] for state in output.hidden_states) for a, b in spans
        )
    if config.output_attentions:
        fields["attentions"] = tuple(
            tuple(weights[:, :, a:b, :b] for weights in output.attentions) for a, b in spans
        )
    return fields
