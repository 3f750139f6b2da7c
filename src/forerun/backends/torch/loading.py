"""Loads a checkpoint with transformers. No code from the checkpoint is ever run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from forerun.backends.model import probe_tokens
from forerun.backends.source import Source
from forerun.backends.torch.device import DTYPES, lacks_bf16, require_memory
from forerun.backends.torch.wrapping import check_architecture
from forerun.common.errors import ForerunError, first_line, is_out_of_memory
from forerun.formats.quantisation import method_of, original_of
from forerun.formats.tensors import notice_unused

_WEIGHTS = ("stored", "f32", "bf16")


def dtype_for(weights: str, option: str) -> Any:
    if weights not in _WEIGHTS:
        raise ForerunError(
            f"{option} {weights} needs the native back end; torch takes {', '.join(_WEIGHTS)}"
        )
    return DTYPES.get(weights, "auto")


def check_module(source: Source, weights: str, device: str, option: str) -> Any:
    """Refuses a model by its config, before any large download. Returns it without weights."""
    assert source.checkpoint
    dtype, name = dtype_for(weights, option), source.name
    if kind := method_of(source.config):
        native = "give --backend native, " * (source.graph_refusal is None)
        raise ForerunError(
            f"{name} is quantised ({kind!r:.40}): {native}use {original_of(name)}, or load it with "
            "transformers yourself and pass the model to forerun.load"
        )
    auto: Any = transformers.AutoModelForCausalLM
    with _explained(source):
        folder = source.checkpoint.folder
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            outline = auto.from_config(config, trust_remote_code=False)
        check_architecture(outline, name)
        parameters = (outline.to(dtype) if dtype != "auto" else outline).parameters()
        require_memory(name, sum(parameter.nbytes for parameter in parameters), device)
    return outline


def load_module(source: Source, weights: str, device: str, option: str) -> Any:
    outline = check_module(source, weights, device, option)
    source.tensors()  # downloads the files, and checks them
    # Such a GPU's tensor cores take only f16, which has too small a range for some models.
    halves = weights == "stored" and source.stored_format == "bf16" and lacks_bf16(device)
    if halves and _has_headroom(module := _loaded(source, outline, torch.float16, device)):
        return module
    module = None  # frees it first
    return _loaded(source, outline, dtype_for(weights, option), device)


def _has_headroom(module: Any) -> bool:
    """Returns whether a probe's hidden states stay well inside the range of f16."""
    tokens = probe_tokens(module.get_input_embeddings().num_embeddings)
    with torch.no_grad():
        result = module(torch.tensor([tokens], device=module.device), output_hidden_states=True)
    most = torch.finfo(torch.float16).max / 2
    return all(each.abs().max() < most for each in (*result.hidden_states, result.logits))


def _loaded(source: Source, outline: Any, dtype: Any, device: str) -> Any:
    assert source.checkpoint
    auto: Any = transformers.AutoModelForCausalLM
    with _explained(source):
        module, report = auto.from_pretrained(
            source.checkpoint.folder,
            dtype=dtype,
            # A config may name an implementation that is fetched from the hub as code.
            attn_implementation="sdpa" if outline._supports_sdpa else "eager",
            # Forerun reads that file itself, and transformers would refuse some that it takes.
            generation_config=transformers.GenerationConfig(),  # type: ignore[no-untyped-call]
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        module.to(device)
    if missing := sorted(report["missing_keys"]):
        raise ForerunError(f"{source.name} lacks the tensor {missing[0]} that its config calls for")
    notice_unused(source.name, report["unexpected_keys"])
    return module.eval()


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except Exception as error:  # transformers has no one kind of error for a bad checkpoint
        if isinstance(error, ForerunError) or is_out_of_memory(error):
            raise
        kind = source.config.get("model_type")
        raise ForerunError(
            f"{source.name} ({kind!r:.40}) cannot be loaded: {first_line(error)}"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    logging: Any = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
