"""Qwen3.5 and Gemma 4 with their own drafters, on random weights in the shapes of real models."""

import json
import random
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file

from benchmarks import random_gguf
from benchmarks.internals import attended_bytes, cache_prompts, idle_engine, submit, take_turns
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table, megabytes
from forerun.api.loading import Loaded
from forerun.backends.logits import top_k
from forerun.backends.model import ForwardInput, Model
from forerun.common.prefixes import common_length
from forerun.formats.config import Config
from forerun.models.describe import describe
from forerun.models.options import assistant_config
from forerun.models.own_drafter_graphs import ASSISTANT_OUTPUT, assistant_graph

# It has Qwen3.5-4B's width, depth and vocabulary, and as many weights to within 1%.
_LLAMA_4B = random_gguf.QWEN_35_4B | {"model_type": "llama", "intermediate_size": 11264}
_LLAMA_4B |= {"vocab_size": 248320, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA_4B |= {"num_key_value_heads": 8, "head_dim": 128}
_ASSISTANT = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 4}
_ASSISTANT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_TINY = {"vocab_size": 2048, "vocab_size_per_layer_input": 2048, "hidden_size": 256}
_TINY |= {"intermediate_size": 256, "num_hidden_layers": 12, "num_kv_shared_layers": 6}

_ACCEPTANCE = 0.75
_PROMPT_TOKENS, _LONG_TOKENS, _ROUNDS = 512, 16_000, 30
_TREE, _ACCEPTED = [-1, 0, 1, 2, 2, 1, 0, 6], [0, 1, 2, 3]
# As Qwen3.5's does, it opens the thoughts in a reply's header, and leaves them out of past turns.
_TEMPLATE = (
    "{% for m in messages %}<|eot_id|>{{ m.role }}\n{{ m.content }}\n{% endfor %}"
    "<|eot_id|>assistant\n<think>\n"
)


def _load(settings: Settings, name: str, sizes: dict, **options) -> Loaded:
    """Below a --scale of 1 the model is tiny."""
    if settings.scale < 1:
        name, sizes = f"tiny-{name}", sizes | _TINY
    return settings.load(
        model=random_gguf.write(settings.work_file(f"random-{name}.gguf"), sizes), **options
    )


def _timed(call) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


@defaults(max_tokens=192)
def qwen(settings: Settings) -> Table:
    """Times trees, a chat and the MTP layer of a random Qwen3.5-4B (6 GB, with a Llama)."""
    (template := settings.work_file("thinking.jinja")).write_text(_TEMPLATE)
    loaded = _load(settings, "qwen3.5-4b", random_gguf.QWEN_35_4B, chat_template=template)
    own, llama = _tree_costs(settings, [loaded.model, _load(settings, "llama-4b", _LLAMA_4B).model])
    rows = {
        "A tree of 8 rows, relative to one row": own,
        "The same for a Llama of that size": llama,
        "The ratio of the two": own / llama,
        **_tenth_turn(settings, loaded),
        **_drafting(settings, loaded, "mtp"),
    }
    return Table(rows)


def _tree_costs(settings: Settings, models: list[Model]) -> list[float]:
    """Each pass that is timed follows one of its kind, since it replays what that one accepted."""

    def step(model, sequence, parents, path):
        model.forward([ForwardInput(sequence, list(range(len(parents))), parents, len(parents))])
        sequence.commit(path)

    sequences, ratios = [model.new_sequence() for model in models], [[] for _ in models]
    for model, sequence in zip(models, sequences, strict=True):
        model.prefill(sequence, list(range(settings.scaled(_PROMPT_TOKENS))))
    for _ in range(settings.scaled(_ROUNDS)):
        for model, sequence, own in zip(models, sequences, ratios, strict=True):
            steps = [partial(step, model, sequence, *x) for x in (([-1], [0]), (_TREE, _ACCEPTED))]
            _, one_s, _, tree_s = (_timed(each) for each in steps for _ in range(2))
            own.append(tree_s / one_s)
    for sequence in sequences:
        sequence.release()
    return [statistics.median(own) for own in ratios]


def _tenth_turn(settings: Settings, loaded: Loaded) -> dict:
    llm, chat, prompts = loaded.with_draft("auto"), [], []
    for question in (settings.prompts("chat", "qa", per_task=5) * 5)[:10]:
        chat.append({"role": "user", "content": question})
        prompts.append(llm.encode(chat))
        reply = llm.generate(chat, **settings.greedy | {"max_tokens": settings.scaled(16)})
        chat.append({"role": "assistant", "content": reply.text})
    counts = {
        "Tokens in the tenth turn's prompt": len(prompts[9]),
        "Those that differ from the ninth's": len(prompts[9]) - common_length(*prompts[8:]),
        "Those from the ninth reply's header on": len(prompts[9])
        - loaded.tokenizer.header_start(prompts[8]),
        "Those that it reads": len(prompts[9]) - reply.stats.cached_tokens,
    }
    return {label: Figure(count, ",.0f") for label, count in counts.items()}


@defaults(max_tokens=192)
def gemma(settings: Settings) -> Table:
    """Times the assistant of a random Gemma 4 E4B (5 GB), and weighs a long context."""
    loaded = _load(settings, "gemma-4-e4b", random_gguf.GEMMA_4_E4B)
    brief = settings._replace(max_tokens=settings.max_tokens // 4 + 3)
    whole = _drafting(brief, loaded, _assistant(settings, loaded, clustered=False))
    rows = _drafting(settings, loaded, folder := _assistant(settings, loaded, clustered=True))
    rows["One step without clusters, as from a GGUF file"] = next(iter(whole.values()))
    return Table(rows | _long_context(settings, loaded.with_draft(folder), loaded.model))


def _assistant(settings: Settings, target: Loaded, clustered: bool) -> Path:
    config, generator = target.source.model_config, np.random.default_rng(0)
    text = _ASSISTANT | {"vocab_size": config.vocab_size, "sliding_window_pattern": 4}
    own = {
        "model_type": "gemma4_assistant",
        "text_config": text,
        "use_ordered_embeddings": clustered,
    }
    own["backbone_hidden_size"] = config.hidden_size
    layers = describe(assistant_config(Config("", own)))
    shapes = assistant_graph("", layers, config, (2048, 32)).tensor_shapes()
    shapes[f"{layers.names.embedding}.weight"] = shapes.pop(f"{ASSISTANT_OUTPUT}.weight")
    tensors = {
        name: np.float16(generator.standard_normal(shape, np.float32) / 50 + (len(shape) == 1))
        for name, shape in shapes.items()
    }
    tensors["masked_embedding.token_ordering"] = generator.permutation(config.vocab_size)
    (folder := settings.work_file("random-assistant")).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(own))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _long_context(settings: Settings, llm, model: Model) -> dict:
    def private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared  # leaves out what the system caches of the file

    length, draw = settings.scaled(_LONG_TOKENS), random.Random(0).randrange
    llm.generate(
        [draw(1000) for _ in range(model.prefill_rows)], max_tokens=16
    )  # for scratch space
    (engine := idle_engine(llm)).cache.clear()
    prompt, before, most = [draw(1000) for _ in range(length - 16)], private_bytes(), 0
    submit(llm, prompt, {"max_tokens": 16, "temperature": 0})
    while engine.requests:
        engine.step()
        most = max(most, engine.cache.size())
    needed = attended_bytes(model, length)
    return {
        "What the windows need at 16,000 tokens, MB": megabytes(needed),
        "The KV cache at its largest, MB": megabytes(most),
        "The growth of the process, MB": megabytes(grown := private_bytes() - before),
        "The larger of the two, relative to that need": max(most, grown) / needed,
    }


def _drafting(settings: Settings, loaded: Loaded, choice: str | Path) -> dict:
    """Runs the real drafter and the real planner, but replaces each draft token with one that is
    right by chance, since random weights predict nothing."""
    plain, steps = loaded.with_draft("none"), []
    prompt = plain.encode(settings.long_prompts(plain, _PROMPT_TOKENS)[1], raw=True)
    text = prompt + plain.generate(prompt, **settings.greedy).token_ids
    # Exactly the share is right, since chance would move the figure more than the machine does.
    count = len(text) - len(prompt)
    wrong = {
        *random.Random(0).sample(range(len(prompt), len(text)), round((1 - _ACCEPTANCE) * count))
    }
    llms, rounds = [plain, loaded.with_draft(choice)], []
    propose = (drafter := idle_engine(llms[1]).drafters.all[-1]).propose

    def add_logits(draft, parent, logits):
        top_k(logits, 16)
        at = len(draft.context.tokens) + draft.depth(parent)
        return [draft.add(parent, text[at] ^ (at in wrong), _ACCEPTANCE)] if at < len(text) else []

    def simulate(drafts):
        for draft in drafts:
            draft.add_logits = partial(add_logits, draft)
        steps.append(_timed(partial(propose, drafts)))

    drafter.propose = simulate
    for llm in llms:
        cache_prompts(llm, [prompt])
    for _ in range(3):
        steps.clear()
        plain_s, drafted_s = take_turns(llms, [prompt], settings.greedy)
        rounds.append((statistics.mean(steps or [0]) / (plain_s / count), plain_s / drafted_s))
    step, speedup = map(statistics.median, zip(*rounds, strict=True))
    return {
        "One step of the drafter, relative to a pass": Figure(step, ".1%"),
        "Speed-up, with acceptance simulated at 75%": speedup,
    }
