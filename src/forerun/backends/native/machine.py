"""Finds out which kernels, how many cores and how much memory this process may use."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from forerun import _native
from forerun.common.errors import ForerunError

CGROUP_ROOT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    """One set of kernels and one pool of threads, shared by a target and its drafters."""

    kernels: str
    pool: _native.ThreadPool

    @classmethod
    def detect(cls, threads: int | None = None) -> "Machine":
        sets = _native.instruction_sets()
        kernels = os.environ.get("FORERUN_KERNELS") or default_kernels(sets, _native.is_intel())
        if kernels not in sets:
            raise ForerunError(
                f"FORERUN_KERNELS is {kernels!r}, but this processor runs {', '.join(sets)}"
            )
        if threads is None:
            threads = usable_cores()
        if type(threads) is not int or not 1 <= threads <= _native.MAX_THREADS:
            raise ForerunError(f"threads must be from 1 to {_native.MAX_THREADS}, not {threads!r}")
        return cls(kernels, _native.ThreadPool(threads))


def default_kernels(sets: list[str], intel: bool) -> str:
    """Chooses kernels by the processor, and never by timing, since the choice decides the bits.

    The bf16 dot product is slower than widening the weights on Intel's cores, and faster on AMD's.
    """
    return next(name for name in sets if not (intel and name == "avx512_bf16"))


def usable_cores() -> int:
    """Counts physical cores within the affinity mask and any CPU quota, which spinning uses up."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return max(1, min(limits))


def available_memory() -> int:
    limits = [psutil.virtual_memory().available]
    used = psutil.Process().memory_info().rss
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [limit - used for limit in _numbers(group / name)]
    return max(0, int(min(limits)))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's control groups and their ancestors, in versions 1 and 2."""
    for line in _words(Path("/proc/self/cgroup")):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / part for part in (relative, *relative.parents))


def _numbers(path: Path) -> list[int]:
    """Reads a file's numbers. There are none for "max" and -1, which mean no limit."""
    words = _words(path)
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
