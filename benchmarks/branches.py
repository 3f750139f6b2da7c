"""Eight branches at once, against the same replies one after another and as a transformers
batch."""

import time

import torch
from transformers import AutoModelForCausalLM
from workload import TARGET

from forerun.api.loading import load_target

QUESTIONS = [
    "A shop sells pens at 3 for $2 and pads at $1.50 each. What do 12 pens and 5 pads cost?",
    "Mia reads 18 pages a day on weekdays and twice that at weekends. How many in 3 weeks?",
]
TOKENS = 128


def main():
    target = load_target(TARGET)
    model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.bfloat16)
    together, apart = target.with_draft("auto"), target.with_draft("auto")
    seconds = {
        "Forerun, as branches": 0,
        "Forerun, one after another": 0,
        "transformers, as a batch": 0,
    }
    for question in QUESTIONS:
        times = [time.perf_counter()]
        branches = together.reason(question, max_tokens=TOKENS).branches
        starts = [together.encode(question) + branch.token_ids[:1] for branch in branches]
        times.append(time.perf_counter())
        for start, branch in zip(starts, branches, strict=True):
            reply = apart.generate(start, temperature=0, max_tokens=TOKENS - 1)
            assert reply.token_ids == branch.token_ids[1:]
        times.append(time.perf_counter())
        model.generate(torch.tensor(starts), max_new_tokens=TOKENS - 1, do_sample=False)
        times.append(time.perf_counter())
        for index, name in enumerate(seconds):
            seconds[name] += times[index + 1] - times[index]
    print("| Eight replies | s |\n|---|--:|")
    for name, total in seconds.items():
        print(f"| {name} | {total / len(QUESTIONS):.1f} |")


if __name__ == "__main__":
    main()
