"""Chooses the kernels, and makes the pool of threads that runs them."""

import os
from dataclasses import dataclass

from forerun import _native
from forerun.backends.resources import usable_cores
from forerun.common.errors import ForerunError


@dataclass(frozen=True)
class Machine:
    """One set of kernels and one pool of threads, shared by a target and its drafters."""

    kernels: str
    pool: _native.ThreadPool

    @classmethod
    def detect(cls, threads: int | None = None) -> "Machine":
        sets = _native.instruction_sets()
        kernels = os.environ.get("FORERUN_KERNELS") or default_kernels(
            [name for name in sets if name != "amx" or _may_use_amx()], _native.is_intel()
        )
        if kernels not in sets:
            raise ForerunError(
                f"FORERUN_KERNELS is {kernels!r}, but this processor runs {', '.join(sets)}"
            )
        if threads is None:
            threads = usable_cores()
        if type(threads) is not int or not 1 <= threads <= _native.MAX_THREADS:
            raise ForerunError(f"threads must be from 1 to {_native.MAX_THREADS}, not {threads!r}")
        return cls(kernels, _native.ThreadPool(threads))


def _may_use_amx() -> bool:
    """Asks Linux, which refuses a process that has a small stack for signals."""
    try:
        _native.Matrix("amx", _native.Format.f32, 1, 1)
    except ValueError:
        return False
    return True


def default_kernels(sets: list[str], intel: bool) -> str:
    """Chooses kernels by the processor, and never by timing, since the choice decides the bits.

    The bf16 dot product is slower than widening the weights on Intel's cores, and faster on AMD's.
    """
    return next(name for name in sets if not (intel and name == "avx512_bf16"))
