"""llama.cpp's logits for every position, from the shared library that a llama-server links to.

The server gives only the last position's, and llama-perplexity clips them.
"""

import ctypes
import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p
from pathlib import Path

import numpy as np

from forerun import ForerunError


class _Options(ctypes.Structure):
    """Holds llama.cpp's default options. Their layout changes, so they are only handed back."""

    _fields_ = (("room", c_void_p * 128),)


class _Batch(ctypes.Structure):
    _fields_ = (("count", c_int32), ("arrays", c_void_p * 5), ("wants_logits", c_char_p))


_Callback = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_SIGNATURES = {  # the result, and then the arguments
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "llama_log_set": (None, _Callback, c_void_p),
    "llama_model_default_params": (_Options,),
    "llama_context_default_params": (_Options,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _Options),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_init_from_model": (c_void_p, c_void_p, _Options),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_batch_get_one": (_Batch, POINTER(c_int32), c_int32),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (POINTER(c_float), c_void_p),
    "llama_free": (None, c_void_p),
}


def library_of(server: Path) -> Path:
    folder = server.resolve().parent
    for library in (folder / "libllama.so", folder.parent / "lib/libllama.so"):
        if library.is_file():
            return library
    raise ForerunError(f"{server} has no libllama.so beside it: give a build with shared libraries")


def logits(library: Path, file: Path, texts: list[list[int]], threads: int) -> list[np.ndarray]:
    """Runs texts of up to 512 tokens, in a process that has no other OpenMP and may crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_logits, library, file, texts, threads).result()
        except (BrokenExecutor, OSError, AttributeError) as error:
            raise ForerunError(f"{library} failed, so try another build: {error}") from None


def _logits(library: Path, file: Path, texts: list[list[int]], threads: int) -> list[np.ndarray]:
    llama, results, quiet = ctypes.CDLL(str(library)), [], _Callback(lambda *message: None)
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(llama, name).restype, getattr(llama, name).argtypes = result, arguments
    llama.llama_log_set(quiet, None)
    llama.ggml_backend_load_all_from_path(bytes(library.parent))
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    if not model:
        raise OSError(f"it cannot load {file}")
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    for ids in texts:
        context = llama.llama_init_from_model(model, llama.llama_context_default_params())
        llama.llama_set_n_threads(context, threads, threads)
        tokens = (c_int32 * len(ids))(*ids)
        batch = llama.llama_batch_get_one(tokens, len(ids))
        batch.wants_logits = b"\1" * len(ids)
        if status := llama.llama_decode(context, batch):
            raise OSError(f"llama_decode returned {status}")
        rows = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(ids), vocab_size))
        results.append(rows.copy())
        llama.llama_free(context)
    llama.llama_log_set(_Callback(), None)  # Python's callback is gone before the library is
    return results
