"""What `--draft auto` fetches: an assistant, the family's smallest model, or a general one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forerun.formats.config import Config
from forerun.models.families import FAMILIES
from forerun.models.options import options_of, text_config


class Pair(NamedTuple):
    model_type: str
    vocab_sizes: tuple[int, ...]  # with and without the embedding's padding
    min_width: int  # a narrower target is too cheap for this draft to pay
    parameters: float  # the draft's
    instruct: str
    base: str

    def draft(self, chats: bool) -> str:
        return self.instruct if chats else self.base


_SMOL = "HuggingFaceTB/SmolLM2-135M"

# The first match wins. Families are told by their configs, so fine-tunes and folders match too.
PAIRS = (
    Pair("llama", (49152,), 960, 135e6, f"{_SMOL}-Instruct", _SMOL),
    Pair("gpt2", (50257,), 1024, 124e6, "openai-community/gpt2", "openai-community/gpt2"),
    Pair("qwen2", (151936, 152064), 1536, 494e6, "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B"),
    Pair("qwen3", (151936,), 2048, 596e6, "Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base"),
    Pair("qwen3_5_text", (248320,), 4096, 752e6, "Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-0.8B-Base"),
    # Meta's and Google's own copies are gated, and these hold the same weights.
    Pair("llama", (128256,), 3072, 1236e6, "unsloth/Llama-3.2-1B-Instruct", "unsloth/Llama-3.2-1B"),
    Pair(
        "gemma3_text",
        (262144, 262145, 262208),
        1152,
        268e6,
        "unsloth/gemma-3-270m-it",
        "unsloth/gemma-3-270m",
    ),
)

# A target whose pass reads fewer bytes is too quick for a draft with another tokenizer to pay.
LEAST_BYTES_FOR_GENERAL = 750e6


# Gemma 4's assistants, by the hidden size of their targets.
_SIZES = {1536: "E2B", 2560: "E4B", 3840: "12B", 2816: "26B-A4B", 5376: "31B"}
ASSISTANTS = {width: f"google/gemma-4-{size}-it-assistant" for width, size in _SIZES.items()}


def _family_and_options(config: Config) -> tuple[str, Mapping[str, Any]]:
    kind = str((text := text_config(config)).get("model_type"))
    return kind, options_of(text, FAMILIES[kind]).values if kind in FAMILIES else {}


def assistant_for(config: Config) -> str | None:
    kind, values = _family_and_options(config)
    width = values.get("hidden_size")
    return ASSISTANTS.get(width) if kind.startswith("gemma4") and type(width) is int else None


def pairs_like(config: Config) -> list[Pair]:
    """Returns the pairs that would match, if the target had their vocabulary."""
    kind, values = _family_and_options(config)
    width = values.get("hidden_size")
    return [
        p for p in PAIRS if kind == p.model_type and type(width) is int and width >= p.min_width
    ]


def pair_for(config: Config) -> Pair | None:
    size = _family_and_options(config)[1].get("vocab_size")
    return next((pair for pair in pairs_like(config) if size in pair.vocab_sizes), None)


def general_draft(bytes_per_pass: float, chats: bool) -> str | None:
    if bytes_per_pass < LEAST_BYTES_FOR_GENERAL:
        return None
    return f"{_SMOL}-Instruct" if chats else _SMOL
