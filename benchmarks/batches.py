"""Eight prompts at once against one at a time and transformers, and a long batch's memory."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workload
from workload import DRAFT, TARGET

from forerun.api.llm import service_of
from forerun.api.loading import load_target

TOKENS = 64
PEER_STEPS = 12  # each costs the same


def ours(llm, prompts, concurrency):
    service_of(llm).engine.target.sequences.idle_bytes = math.inf
    llm.generate_many(prompts, max_tokens=2)  # so that only decoding is left to time
    started = time.perf_counter()
    replies = llm.generate_many(prompts, concurrency=concurrency, temperature=0, max_tokens=TOKENS)
    return sum(reply.stats.tokens for reply in replies), time.perf_counter() - started


def theirs(prompts, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class Clock(list):
        def put(self, tokens):
            self.append(time.perf_counter())

        def end(self):
            pass

    model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=dtype)
    inputs = AutoTokenizer.from_pretrained(TARGET, padding_side="left").apply_chat_template(
        [[{"role": "user", "content": prompt}] for prompt in prompts],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    model.generate(
        **inputs, do_sample=False, max_new_tokens=PEER_STEPS, streamer=(times := Clock())
    )
    return len(prompts) * (len(times) - 2) / (times[-1] - times[1])


def speed(arguments):
    """Eight at once is timed between the halves of one at a time, against the machine's drift."""
    loaded, runs = load_target(TARGET), {1: [], 8: []}
    prompts = [prompt for eight in workload.eights(arguments) for prompt in eight]
    for concurrency, part in ((1, prompts[::2]), (8, prompts), (1, prompts[1::2])):
        runs[concurrency].append(ours(loaded.with_draft("auto"), part, concurrency))
    for concurrency, measured in runs.items():
        tokens, seconds = map(sum, zip(*measured, strict=True))
        print(f"| {concurrency} at once | {tokens / seconds:.1f} |")


def peer(arguments):
    prompts = workload.eights(arguments)[0]
    tokens, seconds = ours(load_target(TARGET).with_draft("auto"), prompts, 8)
    print(f"| Forerun | {tokens / seconds:.1f} |", flush=True)
    for dtype in ("bfloat16", "float32"):
        print(f"| transformers, {dtype} | {theirs(prompts, dtype):.1f} |", flush=True)


def memory(arguments):
    with tempfile.TemporaryDirectory() as folder:
        for count in (1000, 10_000):
            source = Path(folder, f"{count}.jsonl")
            lines = (json.dumps({"id": i, "prompt": f"{i}"}) for i in range(count))
            source.write_text("\n".join(lines))
            options = f"--model={DRAFT}", "--weights=int8", "--raw", "--max-tokens=3"
            command = sys.executable, "-m", "forerun", "batch", source, "-o", f"{source}.out"
            with subprocess.Popen([*command, *options], stderr=subprocess.DEVNULL) as process:
                peak = workload.peak_memory(process)
            assert process.returncode == 0
            print(f"| {count} lines | {peak / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    workload.run_part(__doc__, speed, peer, memory)
