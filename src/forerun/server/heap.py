"""Makes glibc return freed memory. It keeps the holes that calls leave, unless it is asked."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Call it before any thread starts. glibc gives each a heap, whose end it would never trim."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def give_memory_back() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
