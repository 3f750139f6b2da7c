"""What each weight type costs in accuracy, beside its usual counterpart in other engines."""

from benchmarks.settings import MEDIUM, Settings, defaults
from benchmarks.table import Figure, Table
from forerun.backends.model import ForwardInput


@defaults(model=MEDIUM)
def accuracy(settings: Settings) -> Table:
    """Compares each weight type's next-token distribution with that of f32, on real text."""
    import torch

    llm, rows = settings.load(weights="int8").with_draft("none"), {}
    prompts = settings.prompts("summarization", "rag", "chat")
    texts = [llm.encode(prompt, raw=True)[:384] for prompt in prompts]
    truth = torch.cat(list(_reference(settings, texts))).log_softmax(-1)
    runs = {
        "Forerun bf16": _native(settings, texts, "bf16"),
        "transformers bf16": _reference(settings, texts, "bfloat16"),
        "Forerun int8": _native(settings, texts, "int8"),
        "Q8_0": _reference(settings, texts, rounding="Q8_0"),
        "Forerun int4": _native(settings, texts, "int4"),
        "Q4_0": _reference(settings, texts, rounding="Q4_0"),
    }
    for label, logits in runs.items():
        scores = torch.cat([torch.as_tensor(part) for part in logits]).log_softmax(-1)
        divergence = (truth.exp() * (truth - scores)).sum(-1).mean()
        agreement = (truth.argmax(-1) == scores.argmax(-1)).float().mean()
        rows[label] = [Figure(divergence, ".5f"), Figure(agreement, ".1%")]
    columns = "Weights", "Mean KL divergence from f32", "Same top token as f32"
    return Table(rows, columns, [f"Measured on {len(truth):,} tokens."])


def _native(settings: Settings, texts: list, weights: str):
    model = settings.load(weights=weights).model
    for ids in texts:
        sequence = model.new_sequence()
        yield model.forward([ForwardInput.chain(sequence, ids, len(ids))])[0].logits
        sequence.release()


def _reference(settings: Settings, texts: list, dtype="float32", rounding=None):
    """Yields transformers' logits, after rounding the weights as llama.cpp does if asked to."""
    import gguf
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype).requires_grad_(False)
    for key, weight in model.named_parameters() if rounding else ():
        if weight.ndim == 2:
            # The embedding keeps 8 bits, as Forerun's does. llama.cpp's keeps 6.
            table = "embed" in key or "lm_head" in key
            kind = gguf.GGMLQuantizationType["Q8_0" if table else rounding]
            weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    yield from (model(torch.tensor([ids])).logits[0].float() for ids in texts)
