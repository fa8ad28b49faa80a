"""Whether other work on the machine, or in this process, held up a measurement."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from megapick.errors import suppress
from megapick.runtime.devices import cgroups

_MOST_QUEUED = 0.2  # of the time, for any thread
_LEAST_RUNNING = 0.5  # for this one, which may sleep while a slower core finishes its share
_LEAST_SHARE = 0.48  # of the cores, for all threads together; two may share one by chance
_GRAIN = 1e-4  # a shorter loss cannot be told from nothing
_LONGEST_TICK = 0.03  # CPU clocks advance by 10 ms under gVisor, and by 15.6 ms on Windows


class Reading(NamedTuple):
    """Seconds so far."""

    queued: dict[str, float]  # by thread: ready to run, with no core free. Known on Linux only.
    clock: float
    running: float  # less than the clock under a rival for the interpreter, or a hypervisor
    all_running: float  # summed over the threads


def reading() -> Reading:
    queued = {}
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                queued[thread] = int(file.read().split()[1]) / 1e9
    return Reading(queued, time.perf_counter(), time.thread_time(), time.process_time())


def is_disturbed(before: Reading, after: Reading, threads: int, cores: float) -> bool:
    elapsed, running = after.clock - before.clock, after.running - before.running
    # An exact clock never stands still. One that ticks shows, from its first tick on, at least
    # half of the true time, which is all that is asked of it here.
    unseen = _GRAIN if running else _LONGEST_TICK
    waits = (seconds - before.queued.get(t, seconds) for t, seconds in after.queued.items())
    is_queued = max(waits, default=0) > _MOST_QUEUED * elapsed + _GRAIN
    if threads <= cores:
        return is_queued or running + unseen < _LEAST_RUNNING * elapsed
    # torch's own threads hold each other up, and will do so after tuning as well.
    is_starved = after.all_running - before.all_running + unseen < _LEAST_SHARE * cores * elapsed
    is_held_up = running + unseen < _LEAST_RUNNING * elapsed * (cores / threads) ** 2
    return (is_queued and is_starved) or is_held_up


def cores(proc: Path = cgroups.PROC) -> float:
    """How many this process can keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits: list[float] = [allowed or 1]
    for kind, folder in cgroups.folders("cpu", proc):
        names = ["cpu.max"] if kind == "cgroup2" else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = " ".join(cgroups.read(folder / name) for name in names).split()
        if len(words) == 2 and words[0].isdecimal():  # or "max", or -1
            limits.append(int(words[0]) / int(words[1]))
    return min(limits)
