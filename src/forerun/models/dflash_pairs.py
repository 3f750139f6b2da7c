"""The published DFlash drafters that `--draft auto` fetches.

A drafter reads its target's states, so it suits only those weights. That is why targets are told by
their names, and not by their configs.
"""

import re

_NAMED_AFTER_THEIR_TARGETS = (
    "Qwen/Qwen3-Coder-30B-A3B-Instruct",
    "Qwen/Qwen3.5-4B",
    "Qwen/Qwen3.5-9B",
    "Qwen/Qwen3.5-27B",
    "Qwen/Qwen3.5-35B-A3B",
    "Qwen/Qwen3.5-122B-A10B",
    "Qwen/Qwen3.6-27B",
    "Qwen/Qwen3.6-35B-A3B",
    "google/gemma-4-26B-A4B-it",
    "google/gemma-4-31B-it",
    "openai/gpt-oss-20b",
    "openai/gpt-oss-120b",
)
_LLAMA = "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"

DFLASH = {
    **{
        target: f"z-lab/{target.partition('/')[2].removesuffix('-Instruct')}-DFlash"
        for target in _NAMED_AFTER_THEIR_TARGETS
    },
    "Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    "Qwen/Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA,
    "meta-llama/Meta-Llama-3.1-8B-Instruct": _LLAMA,  # its first name
}


def dflash_for_id(repository: str) -> str | None:
    return next(
        (own for target, own in DFLASH.items() if target.lower() == repository.lower()), None
    )


def dflash_for_gguf(name: str) -> str | None:
    """Takes a file's general.name, which the converter makes from a folder's: "Qwen3 8B", or with
    the owner, "Qwen_Qwen3 8B"."""
    for target, own in DFLASH.items():
        if _plain(name) in (_plain(target), _plain(target.partition("/")[2])):
            return own
    return None


def _plain(name: str) -> str:
    return re.sub(r"[-_/ ]", "", name.lower())
