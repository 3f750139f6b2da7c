"""The GPU back ends against transformers, on random weights, with acceptance from a real run.

With no GPU they run at tiny sizes in Triton's interpreter, which shows only that they work.
"""

import statistics
import time
from collections import Counter

import numpy as np

from benchmarks import acceptance, random_model
from benchmarks.internals import forget_prompts
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from forerun import ForerunError
from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput
from forerun.backends.triton.support import is_interpreted, obstacle_on
from forerun.bench.passes import time_passes

_PEER_PROMPTS = 6  # one of each task, since eager passes take most of the time


class _Tally:
    """Sums each engine's work. Decoding is whatever follows a reply's first token."""

    def __init__(self):
        self.tokens, self.passes, self.first_s, self.decode_s = (Counter() for _ in range(4))

    def run(self, name, llm, prompt, options) -> list[int]:
        forget_prompts(llm)
        reply = llm.generate(prompt, **options)
        self.add(name, reply.stats.tokens, reply.stats.first_token_s, reply.stats.decode_s)
        self.passes[name] += reply.stats.passes - 1
        return reply.token_ids

    def add(self, name, tokens: int, first_s: float, decode_s: float) -> None:
        self.tokens[name] += tokens - 1
        self.first_s[name] += first_s
        self.decode_s[name] += decode_s

    def speed(self, name) -> float:
        return self.tokens[name] / self.decode_s[name]


@defaults(max_tokens=128)
def gpu_small(settings: Settings) -> Table:
    """Races transformers on a GPU, in the shape of SmolLM2-1.7B with a draft of 135M."""
    return _race(settings, random_model.SMOLLM2_1_7B, random_model.SMOLLM2_135M)


@defaults(max_tokens=128)
def gpu_large(settings: Settings) -> Table:
    """Races transformers on a GPU, in the shape of Llama-3-8B with a draft of 1B."""
    return _race(settings, random_model.LLAMA_3_8B, random_model.LLAMA_3_1B)


def _race(settings: Settings, *shapes: dict) -> Table:
    from benchmarks.scripted_generate import ASSISTANTS, timed_reply

    if obstacle := obstacle_on(None):
        raise ForerunError(f"{obstacle}. For a trial on a CPU, set TRITON_INTERPRET=1")
    tiny = is_interpreted()
    modules = [_random_module(random_model.TINY if tiny else shape) for shape in shapes]
    target, draft = (load_target(module, backend="triton") for module in modules)
    if not (target.placement.triton and draft.placement.triton):
        raise ForerunError("the Triton back end failed, for the reason above")
    model, random, cases = target.model, np.random.default_rng(0), []
    for recorded in acceptance.read()[: 1 if tiny else None]:
        prompt = random.integers(0, model.vocab_size, 5 if tiny else recorded.prompt_tokens)
        length = min(len(recorded.ranks), 6 if tiny else settings.max_tokens)
        cases.append((prompt.tolist(), {"temperature": 0, "max_tokens": length}, recorded))

    replies = {}
    engines = {
        "plain": target.with_draft("none"),
        "drafted": target.with_draft(acceptance.ReplayDrafter(draft.model, replies)),
        "torch": load_target(modules[0]).with_draft("none"),
    }
    whole, short, differing = _Tally(), _Tally(), 0
    # The first prompt is a warm-up, and the engines take turns on the others.
    for index, (prompt, options, recorded) in enumerate([cases[0], *cases]):
        prompt, tallies = (
            (prompt, (whole, short)) if index else (prompt[::-1], (_Tally(), _Tally()))
        )
        reply = tallies[0].run("plain", engines["plain"], prompt, options)
        replies[tuple(prompt)] = reply, recorded
        differing += tallies[0].run("drafted", engines["drafted"], prompt, options) != reply
        if index % max(1, len(cases) // _PEER_PROMPTS) == 0:
            reply = reply[: len(reply) // 2 if index else 8]  # to leave time for the rest
            for name, llm in engines.items():
                tallies[1].run(name, llm, prompt, options | {"max_tokens": len(reply)})
            first_s = timed_reply(modules[0], prompt, reply[:1], recorded)
            ways = {"generate": (), **{n: (modules[1], each) for n, each in enumerate(ASSISTANTS)}}
            for name, assistant in ways.items():
                seconds = timed_reply(modules[0], prompt, reply, recorded, *assistant)
                tallies[1].add(name, len(reply), first_s, seconds - first_s)
    assisted = max(map(short.speed, range(len(ASSISTANTS))))

    context, repeats = (20, 1) if tiny else (1024, 30)
    time_passes(model, (), context)  # the first use of a page allocates it
    timed = time_passes(model, (1, 128), context, repeats)
    tree_s = _tree_pass_s(model, context, repeats)
    started = time.perf_counter()
    model.check()
    check_s, bandwidth = time.perf_counter() - started, _bandwidth()
    # The embedding is looked up and not read, unless it is also the output layer.
    unread = 0 if modules[0].config.tie_word_embeddings else modules[0].lm_head.weight.nbytes
    share = (model.weight_bytes - unread) * whole.speed("plain") / bandwidth
    rounds = [
        [_all_at_once(engines[name], cases) for name in ("plain", "drafted")]
        for _ in range(1 if tiny else 5)
    ]
    together = dict(zip(("plain", "drafted"), np.median(rounds, axis=0), strict=True))
    rows = {
        "Replies that differ from plain decoding's": Figure(differing, ".0f"),
        "With the draft, tokens/s": Figure(whole.speed("drafted"), ".0f"),
        "With no draft, tokens/s": Figure(whole.speed("plain"), ".0f"),
        "With the draft, relative to no draft": whole.speed("drafted") / whole.speed("plain"),
        "Tokens per pass": whole.tokens["drafted"] / whole.passes["drafted"],
        "The torch back end with no draft, tokens/s": Figure(short.speed("torch"), ".0f"),
        "`generate`, tokens/s": Figure(short.speed("generate"), ".0f"),
        "`generate` with the draft as its assistant, tokens/s": Figure(assisted, ".0f"),
        "With no draft, relative to `generate`": short.speed("plain") / short.speed("generate"),
        "With the draft, relative to the faster `generate`": short.speed("drafted")
        / max(assisted, short.speed("generate")),
        "Memory bandwidth, GB/s": Figure(bandwidth / 1e9, ",.0f"),
        "Share of it that plain decoding uses for weights": Figure(share, ".0%"),
        "A pass of one row, ms": timed.by_rows[1] * 1e3,
        "A tree of 32 rows, relative to one row": tree_s / timed.by_rows[1],
        "A chain of 128 rows, relative to one row": timed.by_rows[128] / timed.by_rows[1],
        "Prefill, tokens/s": Figure(1 / timed.prefill_s, ",.0f"),
        "Time to the first token, relative to `generate`": short.first_s["plain"]
        / short.first_s["generate"],
        "All prompts at once with the draft, tokens/s": Figure(together["drafted"], ",.0f"),
        "The same, relative to no draft": together["drafted"] / together["plain"],
        "The self-check, s": check_s,
    }
    return Table(rows, notes=[f"The back end is {model.backend}."])


def _random_module(shape: dict):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model("llama", max_position_embeddings=8192, **shape, **ends)
    torch.manual_seed(0)
    with torch.device("cpu" if is_interpreted() else "cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _tree_pass_s(model, context: int, repeats: int) -> float:
    model.prefill(sequence := model.new_sequence(), [1] * context)
    rows = ForwardInput(sequence, list(range(32)), [(row - 1) // 2 for row in range(32)], 32)
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        model.forward([rows])
        seconds.append(time.perf_counter() - started)
        sequence.commit([])
    sequence.release()
    return statistics.median(seconds)


def _all_at_once(llm, cases) -> float:
    """Returns the tokens per second, prefill included."""
    forget_prompts(llm)
    service, started = service_of(llm), time.perf_counter()
    requests = [service.request(prompt, options) for prompt, options, _ in cases]
    tokens = sum(event.reply.stats.tokens for _, event in service.submit(requests, stream=False))
    return tokens / (time.perf_counter() - started)


def _bandwidth() -> float:
    """Returns the bytes per second of the faster of a copy and a sum of a gigabyte."""
    import torch

    if is_interpreted():
        return 1e10
    from triton.testing import do_bench

    source = torch.randn(1 << 28, device="cuda")
    copy = torch.empty_like(source)
    copy_ms, sum_ms = (
        do_bench(f, return_mode="min") for f in (lambda: copy.copy_(source), source.sum)
    )
    return source.nbytes / min(copy_ms / 2, sum_ms) * 1e3
