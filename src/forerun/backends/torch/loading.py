"""Loads a checkpoint with transformers. No code from the checkpoint is ever run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from forerun.backends.resources import available_memory
from forerun.backends.source import Source
from forerun.backends.torch.wrapping import check_architecture
from forerun.common.errors import ForerunError, first_line, is_out_of_memory
from forerun.formats.tensors import notice_unused

DTYPES: dict[str, Any] = {"stored": "auto", "f32": torch.float32, "bf16": torch.bfloat16}
_WORKING_BYTES = 512 << 20  # activations, and the cache of a short conversation


def usable_device(name: str | None) -> str:
    """Checks that torch can use a device. The default is a GPU, if there is one."""
    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # the kind of error depends on the device
        raise ForerunError(
            f"torch cannot use the device {name!r:.40}: {first_line(error)}"
        ) from None
    return str(name)


def dtype_for(weights: str, option: str) -> Any:
    if weights not in DTYPES:
        raise ForerunError(
            f"{option} {weights} needs the native back end; torch takes {', '.join(DTYPES)}"
        )
    return DTYPES[weights]


def check_module(source: Source, weights: str, device: str, option: str) -> Any:
    """Refuses a model by its config, before any large download. Returns it without weights."""
    assert source.checkpoint
    dtype, name = dtype_for(weights, option), source.name
    if quantisation := source.config.get("quantization_config"):
        kind = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
        raise ForerunError(
            f"{name} is quantised ({kind!r:.40}): use its unquantised original, or load it with "
            "transformers yourself and pass the model to forerun.load"
        )
    auto: Any = transformers.AutoModelForCausalLM
    with _explained(source):
        folder = source.checkpoint.folder
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            outline = auto.from_config(config, trust_remote_code=False)
        check_architecture(outline, name)
        _require_memory(name, outline.to(dtype) if dtype != "auto" else outline, device)
    return outline


def load_module(source: Source, weights: str, device: str, option: str) -> Any:
    assert source.checkpoint
    outline = check_module(source, weights, device, option)
    source.tensors()  # downloads the files, and checks them
    auto: Any = transformers.AutoModelForCausalLM
    with _explained(source):
        module, report = auto.from_pretrained(
            source.checkpoint.folder,
            dtype=dtype_for(weights, option),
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


def _require_memory(name: str, outline: Any, device: str) -> None:
    needed = sum(parameter.nbytes for parameter in outline.parameters())
    on_gpu = torch.device(device).type == "cuda"
    needed += _WORKING_BYTES * on_gpu
    available = torch.cuda.mem_get_info(device)[0] if on_gpu else available_memory()
    if needed > available:
        raise ForerunError(
            f"{name} needs {needed / 1e9:.1f} GB on {device} and {available / 1e9:.1f} GB is "
            "available: choose a smaller model, or --backend native with --weights int8 or int4"
        )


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
