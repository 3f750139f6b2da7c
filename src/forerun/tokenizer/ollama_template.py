"""Finds a chat template for an Ollama model whose file has none in Jinja."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from forerun.common.errors import ForerunError, MachineError
from forerun.formats.gguf import Gguf
from forerun.formats.hub import Checkpoint, HubName, cached_checkpoint, locate
from forerun.formats.ollama_layers import OllamaLayers
from forerun.tokenizer import tokenizer_files
from forerun.tokenizer.template import ChatTemplate, Message


class Lender(NamedTuple):
    """A public model whose template suits the files that have its family's form of turns."""

    architecture: str
    markers: tuple[str, ...]
    model: str
    vocab_size: int | None = None  # for a form that many families of the architecture share
    widths: tuple[int, ...] = ()  # for a template that only some sizes have


_CHATML = ("<|im_start|>", "<|im_end|>")
_HARMONY = ("<|start|>", "<|channel|>")
# Meta's and Google's own copies are gated.
LENDERS = (
    Lender("llama", ("<|start_header_id|>", "<|eot_id|>"), "unsloth/Llama-3.2-1B-Instruct"),
    Lender("llama", _CHATML, "HuggingFaceTB/SmolLM2-135M-Instruct", 49152),
    Lender("qwen2", _CHATML, "Qwen/Qwen2.5-0.5B-Instruct"),
    Lender("qwen3", _CHATML, "Qwen/Qwen3-0.6B"),
    Lender("qwen3moe", _CHATML, "Qwen/Qwen3-30B-A3B"),
    *(Lender(name, _HARMONY, "openai/gpt-oss-20b") for name in ("gptoss", "gpt-oss")),
    Lender("mistral3", ("[INST]", "[SYSTEM_PROMPT]"), "mistralai/Ministral-3-3B-Instruct-2512"),
    Lender("phi3", ("<|user|>", "<|end|>"), "microsoft/Phi-3.5-mini-instruct", 32064),
    Lender("phi3", ("<|user|>", "<|end|>"), "microsoft/Phi-4-mini-instruct", 200064),
    Lender("phi3", ("<|im_start|>", "<|im_sep|>"), "microsoft/phi-4", 100352),
    Lender("gemma3", ("<start_of_turn>", "<end_of_turn>"), "unsloth/gemma-3-1b-it"),
    # Ollama writes these families' turns with code of its own, so they have no markers to check.
    Lender("gemma4", (), "google/gemma-4-E4B-it", widths=(1536, 2560)),
    Lender("gemma4", (), "google/gemma-4-31B-it"),
    *(Lender(name, (), "Qwen/Qwen3.5-9B") for name in ("qwen35", "qwen35moe")),
    *(Lender(name, (), "LiquidAI/LFM2.5-1.2B-Instruct") for name in ("lfm2", "lfm2moe")),
)

# A base model's template is the prompt alone, perhaps with a branch for filling in code.
_BARE = re.compile(r"({{\.Prompt}})?|{{if\.Suffix}}.*{{else}}{{\.Prompt}}{{end}}")


def has_turns(ollama: OllamaLayers) -> bool:
    return bool(ollama.renderer) or not _BARE.fullmatch(re.sub(r"[\s-]", "", ollama.template or ""))


class BorrowedTemplate(ChatTemplate):
    """The family's own template. It is fetched at its first use, which a raw prompt is not."""

    def __init__(self, gguf: Gguf, ollama: OllamaLayers, special_tokens: Mapping[str, str]) -> None:
        super().__init__("", special_tokens)
        go_template = "" if ollama.renderer else ollama.template or ""
        self._name, self._lender = gguf.name, _lender_for(gguf, go_template)
        self._problem = ""

    @cached_property
    def source(self) -> str:
        """The template's text, which is empty if there is none to be had."""
        if self._lender is None:
            return ""
        try:
            settings = tokenizer_files.read_settings(_checkpoint(self._lender))
        except ForerunError as error:
            self._problem = f", and that of {self._lender} cannot be had ({error})"
            return ""
        return tokenizer_files.default_template(settings) or ""

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], now: datetime | None = None
    ) -> str:
        if not self.source:  # no request is at fault, so a batch must stop and store no results
            raise MachineError(
                f"{self._name} has its chat template only in Go's language{self._problem}: pass "
                "--chat-template FILE with the original model's Jinja template, or use --raw"
            )
        return super().render(messages, variables, now)


def _lender_for(gguf: Gguf, go_template: str) -> str | None:
    embedding = gguf.tensors.get("token_embd.weight")
    for lender in LENDERS:
        if (
            lender.architecture == str(gguf.metadata.get("general.architecture"))
            and lender.vocab_size in (None, embedding and embedding.shape[0])
            and (not lender.widths or (embedding and embedding.shape[-1] in lender.widths))
            and all(marker in go_template for marker in lender.markers)
        ):
            return lender.model
    return None


def _checkpoint(model: str) -> Checkpoint:
    """Finds the model, and unlike `locate` trusts a cached copy that has no weights."""
    return cached_checkpoint(HubName(model)) or locate(model)
