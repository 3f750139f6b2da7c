"""The plug-in beside transformers' own `generate`, plain and assisted, on one loaded model."""

import argparse

import torch
import workload
from peer import Clock
from peers import speed
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun.hf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    workload.add_arguments(parser)
    cases = workload.standard_cases(parser.parse_args())
    tokenizer = AutoTokenizer.from_pretrained(workload.TARGET)
    model, draft = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        for name in (workload.TARGET, workload.DRAFT)
    )
    ways = {
        "`generate()`": {},
        "`generate(assistant_model=draft)`": {"assistant_model": draft},
        "`generate(custom_generate=assisted(draft))`": {
            "custom_generate": forerun.hf.assisted(draft)
        },
    }

    def timed(prompt, max_tokens, options):
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        clock = Clock()

        def watch(input_ids, scores, **_):
            clock.token()
            return torch.tensor([False])

        options = {"max_new_tokens": max_tokens, "stopping_criteria": [watch], **options}
        return clock.result(model.generate(torch.tensor([ids]), **options).shape[1] - len(ids))

    for options in ways.values():
        timed("Count to ten.", 8, options)
    runs = [[timed(case.prompt, workload.TOKENS, way) for way in ways.values()] for case in cases]
    print("| Call | Decoding, tokens/s | All requests, s |\n|---|--:|--:|")
    for name, of in zip(ways, zip(*runs, strict=True), strict=True):
        total = sum(run["first_token_s"] + run["decode_s"] for run in of)
        print(f"| {name} | {speed(of):.1f} | {total:.0f} |")


if __name__ == "__main__":
    main()
