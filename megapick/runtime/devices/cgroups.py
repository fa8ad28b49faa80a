"""The Linux control groups around this process, of versions 1 and 2."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from megapick.errors import suppress

PROC = Path("/proc")


def folders(controller: str, proc: Path = PROC) -> Iterator[tuple[str, Path]]:
    """Of the process's own group and each above it, with their kind: "cgroup" or "cgroup2"."""
    groups = {}
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)$", read(proc / "self/cgroup"), re.M):
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, mount, kind, options in re.findall(mounts, read(proc / "self/mountinfo"), re.M):
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have only its own group mounted.
            is_below = groups[kind].is_relative_to(root)
            own = groups[kind].relative_to(root) if is_below else PurePosixPath()
            yield from ((kind, Path(mount, group)) for group in (own, *own.parents))


def read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
