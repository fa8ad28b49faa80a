"""The memory that this process may use: the machine's, and that of each cgroup around it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from megapick.errors import reraise_if_fatal

_PROC = Path("/proc")

# By file system: the files that hold a group's limits, and the statistic of what cannot be evicted.
_FILES = {
    "cgroup": (("memory.limit_in_bytes",), "total_rss"),
    "cgroup2": (("memory.max", "memory.high"), "anon"),
}


def total_bytes(proc: Path = _PROC) -> int | None:
    known = [limit for limit, _ in _cgroups(proc)]
    if hasattr(os, "sysconf"):
        known.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(known, default=None)


def free_bytes(proc: Path = _PROC) -> int | None:
    known = [max(0, limit - used) for limit, used in _cgroups(proc)]
    if (kibibytes := _field(proc / "meminfo", "MemAvailable:")) is not None:
        known.append(kibibytes * 1024)
    return min(known, default=None)


def _cgroups(proc: Path) -> Iterator[tuple[int, int]]:
    """The limit and the use of the process's own group, and of each group above it."""
    for kind, mount, group in _memberships(proc):
        limits, statistic = _FILES[kind]
        for folder in (mount / part for part in (group, *group.parents)):
            for name in limits:
                if (limit := _read(folder / name).strip()).isdecimal():  # or "max"
                    yield int(limit), _field(folder / "memory.stat", statistic) or 0


def _memberships(proc: Path) -> Iterator[tuple[str, Path, PurePosixPath]]:
    """For each hierarchy that limits memory: its kind, its mount, and the group's path in that."""
    groups = {}
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)$", _read(proc / "self/cgroup"), re.M):
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, mount, kind, options in re.findall(mounts, _read(proc / "self/mountinfo"), re.M):
        if kind in groups and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container may have only its own group mounted.
            is_below = groups[kind].is_relative_to(root)
            yield kind, Path(mount), groups[kind].relative_to(root) if is_below else PurePosixPath()


def _field(path: Path, name: str) -> int | None:
    match = re.search(rf"^{name}\s+(\d+)", _read(path), re.M)
    return int(match[1]) if match else None


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError as error:
        reraise_if_fatal(error)
        return ""
