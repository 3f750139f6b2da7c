"""Runs transformers' `generate` on random weights, with a draft that is as right as a real one.

Its text changes with the shape of a pass, so hooks hold both models to a script. They add a few
small operations to a pass of hundreds.
"""

import math
import time
from contextlib import ExitStack

import torch
from transformers import GenerationConfig, logging

from benchmarks.acceptance import Recorded
from forerun.backends.torch.device import wait_for
from forerun.backends.torch.evaluation import without_cudnn_attention

logging.set_verbosity_error()  # of its own call to the assistant

# Its default ends a draft at the first doubtful token. The other is a short chain.
ASSISTANTS = (
    {},
    {"num_assistant_tokens": 4, "assistant_confidence_threshold": 0.0},
)


def timed_reply(target, prompt, reply, recorded: Recorded, draft=None, settings=None) -> float:
    """Returns the seconds that `generate` takes to write this reply."""
    script = torch.tensor([*prompt, *reply, 0], device=target.device)

    def dictate(module, inputs, output):
        end, logits = _cached(output), output.logits[0]
        logits.scatter_(1, script[end - len(logits) + 1 : end + 1, None], 1e4)

    def guess(module, inputs, output):
        at, logits = min(_cached(output) - len(prompt), len(reply) - 1), output.logits[0, -1]
        ids, shares = recorded.guesses(at, reply[at], len(logits))
        logits.fill_(math.log(max(1 - shares[0], 1e-4) / len(logits)))
        logits[int(ids[0])].fill_(math.log(shares[0]))

    # cuDNN's attention would plan anew for each length, which makes `generate` far slower.
    with ExitStack() as stack, without_cudnn_attention():
        stack.enter_context(target.register_forward_hook(dictate))
        if draft:
            stack.enter_context(draft.register_forward_hook(guess))
            draft.generation_config = GenerationConfig(**settings)
        ids, started = script[None, : len(prompt)], time.perf_counter()
        options = {"max_new_tokens": len(reply), "do_sample": False, "assistant_model": draft}
        written = target.generate(ids, attention_mask=torch.ones_like(ids), **options)
        wait_for(target.device)
        seconds = time.perf_counter() - started
    assert written[0, len(prompt) :].tolist() == reply
    return seconds


def _cached(output) -> int:
    return (output.get("cache") or output["past_key_values"]).get_seq_length()
