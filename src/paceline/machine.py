"""The cores and the memory that this process may use."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from paceline.errors import InputError

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Return the number of cores, limited by the process's affinity and a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def usable_memory() -> int:
    """Return the physical memory in bytes, or a container's limit if lower. Swap is not counted."""
    limits = [psutil.virtual_memory().total]
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(limits)


def resident_memory() -> int:
    """Return this process's resident memory, in bytes."""
    return psutil.Process().memory_info().rss


def process_limit() -> float:
    """Return the bytes that `ulimit -v` and `ulimit -d` let one process fill. Only Linux enforces them.

    They also count what is merely reserved, such as libraries and stacks, so that is subtracted.
    """
    limits = [math.inf]
    if sys.platform == "linux":
        import resource

        for kind, counted in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                taken = psutil.Process().memory_info()
                limits.append(limit - max(getattr(taken, counted) - taken.rss, 0))
    return min(limits)


def require_memory(size: float, what: str, advice: str = "", *, here: float | None = None) -> None:
    """Raise InputError unless `size` bytes fit. `here` is what this process reserves, if that differs."""
    here = size if here is None else here
    if size > (memory := usable_memory()):
        shortage = f"this machine has {in_bytes(memory)}"
    elif here > (limit := process_limit()):
        size = here
        shortage = f"ulimit leaves a process {in_bytes(limit)}"
    else:
        return
    raise InputError(f"{what} would take about {in_bytes(size)} of memory, and {shortage}. {advice}".rstrip())


def in_bytes(size: float) -> str:
    """Format a size in kB, MB, GB or TB."""
    for scale, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e3:.0f} kB"


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's Linux control groups (v1 and v2) and of their parents."""
    lines = os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            yield from (_GROUPS / controllers / folder for folder in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Return the numbers in the readable files. `max` and -1 mean no limit, and are left out."""
    words = [word for file in files if os.access(file, os.R_OK) for word in file.read_text("utf-8").split()]
    return [int(word) for word in words if word.isdecimal()]
