"""The host's memory: large blocks of it, and what the machine and its cgroups leave free."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megapick.errors import suppress
from megapick.runtime.devices.cgroups import PROC, folders, read

_HUGE_PAGE = 2 << 20
LARGE = 2 * _HUGE_PAGE  # so many bytes hold a whole huge page, wherever they start
_WORTH_RETURNING = 16 << 20
# By file system: the files that hold a group's limits, and the statistics of what cannot be
# evicted. Shared memory, such as a DataLoader's batches, is not counted as anonymous.
_FILES = {
    "cgroup": (("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
    "cgroup2": (("memory.max", "memory.high"), ("anon", "shmem")),
}


def allocate(size: int) -> torch.Tensor:
    """Bytes on huge pages where the system has them: they spare page faults and TLB misses."""
    with torch.inference_mode(False):
        if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        pages = mmap.mmap(-1, (size // _HUGE_PAGE + 2) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        block = torch.frombuffer(pages, dtype=torch.uint8)
        return block.narrow(0, -block.data_ptr() % _HUGE_PAGE, size)


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """For a new dense tensor that is about to be filled.

    The C library gives large blocks back to the system, so most come as fresh pages. A fault for
    each small page can take longer than the kernel that fills it.
    """
    start = tensor.data_ptr()
    first, end = start + -start % _HUGE_PAGE, (start + tensor.nbytes) // _HUGE_PAGE * _HUGE_PAGE
    if first < end and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(first, end - first, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Any:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))


@contextlib.contextmanager
def returning_memory() -> Iterator[None]:
    """Afterwards, give the C library's free pages back, if the process has grown meanwhile.

    glibc keeps them, and seldom finds a later tensor to fit, so each phase would add its peak.
    """
    before = _resident_bytes()
    yield
    if _resident_bytes() > before + _WORTH_RETURNING and (trim := _malloc_trim()):
        trim(0)


def _resident_bytes() -> int:
    _, pages, *_ = read(PROC / "self/statm").split() or (0, 0)
    return int(pages) * mmap.PAGESIZE


@functools.cache
def _malloc_trim() -> Any:
    with suppress(OSError, TypeError):  # Windows has no handle for the whole process
        return getattr(ctypes.CDLL(None), "malloc_trim", None)
    return None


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
        limits, statistics = _FILES[kind]
        for name in limits:
            if (limit := read(folder / name).strip()).isdecimal():  # or "max"
                used = (_field(folder / "memory.stat", one) or 0 for one in statistics)
                yield int(limit), sum(used)


def _field(path: Path, name: str) -> int | None:
    match = re.search(rf"^{name}\s+(\d+)", read(path), re.M)
    return int(match[1]) if match else None
