"""Picks the draft model for `--draft auto`: the family's smallest with the same tokenizer."""

from typing import NamedTuple

from forerun.formats.config import Config


class Pair(NamedTuple):
    model_type: str
    vocab_sizes: tuple[int, ...]
    min_width: int  # a narrower target is too cheap for this draft to pay
    instruct: str
    base: str


# The first match wins. Families are told by their configs, so fine-tunes and folders match too.
PAIRS = (
    Pair(
        "llama", (49152,), 960, "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
    ),
    Pair("gpt2", (50257,), 1024, "openai-community/gpt2", "openai-community/gpt2"),
    # Meta's own copies are gated, and these hold the same weights.
    Pair("llama", (128256,), 3072, "unsloth/Llama-3.2-1B-Instruct", "unsloth/Llama-3.2-1B"),
    Pair("qwen2", (151936, 152064), 1536, "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B"),
    Pair("qwen3", (151936,), 2048, "Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base"),
)


def draft_for(config: Config, has_chat_template: bool) -> str | None:
    width = config.get("hidden_size", config.get("n_embd", 0))
    for pair in PAIRS:
        same_family = config.get("model_type") == pair.model_type
        if same_family and config.get("vocab_size") in pair.vocab_sizes and width >= pair.min_width:
            return pair.instruct if has_chat_template else pair.base
    return None
