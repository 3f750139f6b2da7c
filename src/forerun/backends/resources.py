"""Finds out how many cores and how much memory this process may use."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
WORKING_BYTES = 300 << 20  # beside the weights: scratch space, and a short conversation's cache


def usable_cores() -> int:
    """Counts physical cores within the affinity mask and any CPU quota, which spinning uses up."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform != "darwin":  # macOS has no affinity masks
        limits.append(len(psutil.Process().cpu_affinity()))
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
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []
