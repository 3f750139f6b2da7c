"""What each weight type costs in accuracy, against f32 on real text, beside its usual counterpart:
transformers' bf16, and llama.cpp's Q8_0 and Q4_0 rounding of the weights, computed in f32."""

import argparse

import gguf
import torch
import workload
from transformers import AutoModelForCausalLM

from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput

LENGTH = 384


def native(name, weights, texts):
    model = load_target(name, weights).model
    for ids in texts:
        sequence = model.new_sequence()
        yield torch.from_numpy(
            model.forward([ForwardInput.chain(sequence, ids, len(ids))])[0].logits
        )
        sequence.release()


def reference(name, texts, dtype=torch.float32, rounding=None):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)
    for key, weight in model.named_parameters() if rounding else ():
        if weight.ndim == 2:
            # The embedding keeps 8 bits, as ours does and as llama.cpp's keeps 6.
            table = "embed" in key or "lm_head" in key
            kind = gguf.GGMLQuantizationType["Q8_0" if table else rounding]
            weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    return (model(torch.tensor([ids])).logits[0].float() for ids in texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    workload.add_arguments(parser)
    parser.add_argument("--model", default=workload.TARGET)
    arguments = parser.parse_args()
    name, cases = arguments.model, workload.standard_cases(arguments)
    encode = load_target(name, "int8").tokenizer.encode
    texts = [encode(c.prompt)[:LENGTH] for c in cases if c.task in ("summarization", "rag", "chat")]
    truth = torch.cat(list(reference(name, texts))).log_softmax(-1)
    runs = {
        "Forerun bf16": lambda: native(name, "bf16", texts),
        "transformers bf16": lambda: reference(name, texts, torch.bfloat16),
        "Forerun int8": lambda: native(name, "int8", texts),
        "Q8_0": lambda: reference(name, texts, rounding="Q8_0"),
        "Forerun int4": lambda: native(name, "int4", texts),
        "Q4_0": lambda: reference(name, texts, rounding="Q4_0"),
    }
    print(f"{len(truth)} tokens\n\n| Weights | Mean KL from f32 | Top-1 agreement |\n|---|--:|--:|")
    for label, run in runs.items():
        scores = torch.cat(list(run())).log_softmax(-1)
        divergence = (truth.exp() * (truth - scores)).sum(-1).mean()
        agreement = (truth.argmax(-1) == scores.argmax(-1)).float().mean()
        print(f"| {label} | {divergence:.5f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
