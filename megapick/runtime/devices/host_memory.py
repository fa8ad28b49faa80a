"""The memory that this process may use: the machine's, and that of each cgroup around it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from megapick.runtime.devices.cgroups import PROC, folders, read

# By file system: the files that hold a group's limits, and the statistic of what cannot be evicted.
_FILES = {
    "cgroup": (("memory.limit_in_bytes",), "total_rss"),
    "cgroup2": (("memory.max", "memory.high"), "anon"),
}


def total_bytes(proc: Path = PROC) -> int | None:
    known = [limit for limit, _ in _cgroups(proc)]
    if hasattr(os, "sysconf"):
        known.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(known, default=None)


def free_bytes(proc: Path = PROC) -> int | None:
    known = [max(0, limit - used) for limit, used in _cgroups(proc)]
    if (kibibytes := _field(proc / "meminfo", "MemAvailable:")) is not None:
        known.append(kibibytes * 1024)
    return min(known, default=None)


def _cgroups(proc: Path) -> Iterator[tuple[int, int]]:
    """The limit and the use of the process's own group, and of each group above it."""
    for kind, folder in folders("memory", proc):
        limits, statistic = _FILES[kind]
        for name in limits:
            if (limit := read(folder / name).strip()).isdecimal():  # or "max"
                yield int(limit), _field(folder / "memory.stat", statistic) or 0


def _field(path: Path, name: str) -> int | None:
    match = re.search(rf"^{name}\s+(\d+)", read(path), re.M)
    return int(match[1]) if match else None
