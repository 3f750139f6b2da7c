"""Tiny checkpoints, scripted drafters and a planner that can be forced."""

import json
import math
import os
import random
import re
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from forerun.api.llm import LLM, service_of
from forerun.api.prompt_files import rows_in
from forerun.api.service import Service
from forerun.backends.model import ForwardInput
from forerun.common.textfiles import read_lines
from forerun.engine.drafter import Drafter
from forerun.engine.loop import Engine
from forerun.engine.planner.cost_model import MAX_ROWS
from forerun.engine.planner.planner import Planner
from forerun.engine.request import RequestState

ROOT = Path(__file__).resolve().parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
VOCABULARY = 101

# No size is a multiple of a tile, so every kernel has a tail.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


# Two sliding layers, a full one, and another sliding one.
GEMMA = {"num_hidden_layers": 4, "sliding_window_pattern": 3, "sliding_window": 16}
GEMMA |= {"head_dim": 20, "query_pre_attn_scalar": 90, "max_position_embeddings": 2048}


def tiny_model(family="llama", seed=0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = dict(SIZES)
    if family == "gpt2":
        del sizes["intermediate_size"], sizes["num_key_value_heads"]
    torch.manual_seed(seed)
    return randomised(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings))
    )


def randomised(model):
    # transformers starts biases at 0 and norms at 1, which would hide a missing one.
    for name, weight in model.requires_grad_(False).named_parameters():
        is_gain = weight.ndim == 1 and "bias" not in name
        weight.normal_(float(is_gain), 0.15)
        if name.endswith("A_log"):  # some heads remember for dozens of tokens
            weight.uniform_(-4, 0)
        if "conv1d" in name:  # with small ones, a query times a key is near 0, and rounding decides
            weight.normal_(0, 1)
        if model.config.model_type.startswith("qwen3_5") and re.search("(?<!attn.)norm", name):
            weight -= 1  # which these norms add again
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias")):
            buffer.normal_(float("scalar" in name), 0.15)
    return model.eval()


def save_tiny(folder, family="llama", seed=0, **settings):
    tiny_model(family, seed, **settings).save_pretrained(folder)
    return folder


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
_PIECES = ["▁", *"helowrd", "▁▁", "▁h", "▁he", "ll", "▁hell", "▁hello", "▁w", "or", "▁wor", "ld"]
_MERGES = ["▁ h", "▁h e", "l l", "▁he ll", "▁hell o", "▁ w", "o r", "▁w or", "l d", "▁ ▁"]


def sentencepiece_tokenizer():
    """As Llama 2's tokenizer.json is built, with byte fallback and 281 tokens."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_PIECES]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(merge.split()) for merge in _MERGES]
    built = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    built.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    built.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    built.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    return built


def with_tokenizer(folder, template=CHATML, generation=None, seed=0, **settings):
    """A tiny model with that tokenizer. `settings` go into tokenizer_config.json."""
    built = sentencepiece_tokenizer()
    save_tiny(folder, seed=seed, vocab_size=built.get_vocab_size())
    built.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def save_adapter(folder, base, seed=0, size=0.1, **settings):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    settings = {
        "target_modules": ["q_proj", "up_proj", "down_proj"],
        "layers_to_transform": [2, 3],
    } | settings
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **settings))
    for name, weight in model.requires_grad_(False).named_parameters():
        if "lora_B" in name:
            weight.normal_(0, size)
    model.save_pretrained(folder)
    return folder


def shared_data(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{path} is absent")
    return path


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def held_pages(model):
    states = vars(own).values() if (own := getattr(model, "state_pools", None)) else ()
    return sum(len(pool.holders) for pool in (*model.pools, *states))


def logits_of(model, tokens):
    sequence = model.new_sequence()
    logits = model.forward([ForwardInput.chain(sequence, tokens, len(tokens))])[0].logits
    sequence.release()
    return np.asarray(logits)


def typical_error(found, expected):
    """The median row's, relative to the logits' spread. Rounding sends a few to other experts."""
    return np.median((found - expected).std(axis=1)) / expected.std()


def random_ids(count, seed=0, below=VOCABULARY):
    return np.random.default_rng(seed).integers(0, below, count).tolist()


class FreeRows:
    """Costs under which up to `rows` rows are free, so the planner takes every draft token it
    can."""

    def __init__(self, rows=MAX_ROWS):
        self._curve = [1.0 + 10 * max(0, n - rows) for n in range(MAX_ROWS + 1)]

    def record(self, rows, seconds, prefill):
        pass

    def expected(self, rows):
        return self._curve[rows]

    def curve(self):
        return self._curve


def eager(loaded, *drafters, chain=None, rows=MAX_ROWS, cache_bytes=math.inf):
    """An engine to which drafting costs nothing."""
    planner = Planner(loaded.model, drafters, chain, FreeRows(rows), clock=lambda: 0.0)
    engine = Engine(loaded.target, planner, cache_bytes)
    return LLM(Service(engine, loaded.tokenizer, loaded.generation_config), "")


def engine_of(llm):
    service_of(llm).worker.wait()
    return service_of(llm).engine


def state_of(llm, request, listener=lambda event: None):
    return RequestState(request, listener, llm.context_length)


def run_together(llm, prompts, after_step=lambda engine: None, **options):
    """Submits all prompts at once, steps the engine on this thread, and returns the replies."""
    engine, service = engine_of(llm), service_of(llm)
    reqs = [state_of(llm, service.request(prompt, options)) for prompt in prompts]
    for req in reqs:
        engine.submit(req)
    while engine.requests:
        engine.step()
        after_step(engine)
    return [req.reply(engine.target) for req in reqs]


def simulated_speedup(target, drafter, costs, prompts, **options):
    """The target's pass costs 1 for up to 8 rows. `costs` has the same for the drafter's models."""
    now, llm = [0.0], eager(target)

    def charged(run, cost):
        def forward(batch, *layers):
            now[0] += cost * max(1, sum(len(rows.tokens) for rows in batch) / 8)
            return run(batch, *layers)

        return forward

    for model, cost in {target.model: 1, **costs}.items():
        model.forward = charged(model.forward, cost)
    engine = Engine(target.target, Planner(target.model, [drafter], clock=lambda: now[0]))
    reqs = [state_of(llm, service_of(llm).request(prompt, options)) for prompt in prompts]
    for req in reqs:
        engine.submit(req)
        while engine.requests:
            engine.step()
    return sum(req.stats.tokens for req in reqs) / now[0]


class Oracle(Drafter):
    """Knows the replies. At each depth it offers `width` tokens, and with probability `right` the
    true token is among them, at any rank."""

    def __init__(self, replies, right=1.0, width=1, depth=4, seed=0, below=VOCABULARY):
        self.replies = replies  # by prompt, as a tuple
        self._right, self._width, self._depth, self._below = right, width, depth, below
        self._random = random.Random(seed)

    def propose(self, drafts):
        for draft in drafts:
            if 0 in draft.frontier:
                self._propose(draft)

    def _propose(self, draft):
        tokens, start = draft.context.tokens, draft.context.prompt_length
        future = self.replies[tuple(tokens[:start])][len(tokens) - start :]
        node = 0
        for truth in future[: self._depth]:
            offsets = self._random.sample(range(1, self._below), self._width)
            rank = self._random.randrange(self._width)
            if self._random.random() < self._right:
                offsets[rank] = 0
            draft_tokens = [(truth + offset) % self._below for offset in offsets]
            shares = [0.95 / self._width * 0.9**place for place in range(self._width)]
            children = [
                draft.add(node, *draft_token)
                for draft_token in zip(draft_tokens, shares, strict=True)
            ]
            if self._width > 1:
                draft.add(children[rank - 1], truth)  # a cousin, which no row may attend to
            node = children[rank]


class Coverage(Counter):
    """Guards a suite against comparing plain decoding with itself."""

    def add(self, reply):
        self.update(accepted=reply.stats.accepted, rejected=reply.stats.rejected)
        for step in reply.trace:
            node = -1
            for token in step.kept[:-1]:
                children = [i for i, parent in enumerate(step.parents) if parent == node]
                node = next(i for i in children if step.draft[i] == token)
                self["later child"] += node != children[0]

    def check(self):
        assert min(self[kind] for kind in ("accepted", "rejected", "later child")) > 0, self


def slow(*values):
    """A further case of a test, left to `make test-full`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def read_records(path):
    return [(row.number, row.record) for row in rows_in(read_lines(path), str(path))[1]]
