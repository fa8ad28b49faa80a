"""Tuning a workload on all the ranks of `torch.distributed` together."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from megapick import offline
from megapick import workload as workloads
from megapick.core import state
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.errors import FileError, reraise_if_fatal, summarise
from megapick.selection import pins
from megapick.selection.profiler import Profile
from megapick.store import files, plans
from megapick.store.entry import Entry
from megapick.store.files import Key, open_store
from megapick.workload.job import Job

__all__ = ["tune"]

# Told after each round how many problems are done, and how many there are.
Progress = Callable[[int, int], None]


def tune(workload_path: str | os.PathLike[str], *, timeout: float = 300.0) -> None:
    """Tune a workload once among the ranks, and leave them all with the same choices.

    Every rank must call it. The problems are tuned for each rank's own number of threads. A rank
    that dies, or keeps the others waiting for `timeout` seconds, raises a RuntimeError in them.
    """
    tune_jobs(
        lambda: [replace(job, threads=None) for job in workloads.read(workload_path)], timeout
    )


def tune_jobs(
    read: Callable[[], list[Job]],
    timeout: float,
    again: bool = False,
    progress: Progress = lambda done, total: None,
) -> Counter[int]:
    """Returns how many problems each rank served."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "call torch.distributed.init_process_group first, or run `megapick tune`"
        )
    ranks = _Ranks(timeout)
    jobs: dict[str, Job] = {}

    failures: list[str] = []

    def list_problems() -> dict[str, Any]:
        listed = {}
        for job in read():
            try:
                with offline.instantiated(job) as problem:
                    # Equal only between ranks with equal hardware, versions, flags and limits.
                    name = files.digest([str(Key.of(problem).place), offline.all_limits()[-1].key])
                    jobs[name], listed[name] = (
                        job,
                        [sizes.work(problem), not again and offline.is_tuned(problem)],
                    )
            except RuntimeError as error:
                failures.append(f"{job.op} on {job.kind}: {error}")
        return listed

    def tune_some(names: list[str]) -> dict[str, Any]:
        results = {}
        for name in names:
            with offline.instantiated(jobs[name]) as problem:
                try:
                    results[name] = _tuned(problem, again)
                except (MemoryError, RuntimeError) as error:
                    reraise_if_fatal(error)
                    failures.append(f"{problem}: {summarise(error)}")
        return results

    queues = _share_out(ranks.exchange(list_problems))
    own, done = queues[dist.get_rank()], 0
    # In rounds, so that no wait is longer than one problem, and each result is safe at once.
    for turn in range(max(map(len, queues))):
        for result in ranks.exchange(partial(tune_some, own[turn : turn + 1])):
            for name in jobs.keys() & result:
                _adopt(*plans.parse(result[name]))
                with offline.instantiated(jobs[name]) as problem:
                    for limits in offline.all_limits(problem):
                        pins.Request(problem, limits, state.current.settings).reopen()
            done += len(result)
        progress(done, sum(map(len, queues)))
    state.advance_epoch()
    if failed := [text for texts in ranks.exchange(lambda: failures) for text in texts]:
        raise RuntimeError(f"the rest is tuned, but not {'; '.join(dict.fromkeys(failed))}")
    return Counter(dict(enumerate(map(len, queues))))


def _share_out(lists: list[dict[str, Any]]) -> list[list[str]]:
    """Heaviest first, each to a rank that has its result already, or else to the least busy."""
    holders = defaultdict(list)
    for rank, listed in enumerate(lists):
        for name in listed:
            holders[name].append(rank)
    queues: list[list[str]] = [[] for _ in lists]
    for name in sorted(holders, key=lambda name: (-lists[holders[name][0]][name][0], name)):
        knowing = [rank for rank in holders[name] if lists[rank][name][1]]
        queues[knowing[0] if knowing else min(holders[name], key=lambda r: len(queues[r]))].append(
            name
        )
    return queues


def _tuned(problem: Problem, again: bool) -> dict[str, Any]:
    offline.tune(problem, again=again)
    profile = Profile(problem, offline.all_limits()[-1], state.current.settings)
    if profile.pinned() is None:
        # This rank's store cannot be written, and the exchange takes its place.
        profile.list_new_sources()
        if profile.missing():
            profile.tune()
        if winner := profile.winner:
            profile.entry.pins.setdefault(profile.limits.key, []).append(winner.plan)
    return files.as_data(Key.of(problem), profile.entry)


def _adopt(key: Key, entry: Entry) -> None:
    """Unlike an import, this replaces the rank's own results: all ranks must choose alike."""
    store = open_store(state.current.settings.cache_dir)

    def overwrite(stored: Entry) -> None:
        stored.trials, stored.listed, stored.budgets = entry.trials, entry.listed, entry.budgets
        stored.pins |= entry.pins

    if store.is_unsaved(key) or (store.load(key) != entry and store.update(key, overwrite) is None):
        store.remember(key, entry)


class _Ranks:
    def __init__(self, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        # NCCL would not notice a dead rank until its watchdog ends the process.
        is_gloo = "gloo" in str(dist.get_backend())
        self._group: Any = (
            None if is_gloo else dist.new_group(backend="gloo", timeout=self._timeout)
        )

    def exchange(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` returns on each rank, sent as JSON. If it raises on one, all raise."""
        failure = None
        try:
            message = {"result": work()}
        except Exception as error:
            failure = error
            message = {"error": str(error) if isinstance(error, FileError) else summarise(error)}
        messages = [json.loads(text) for text in self._gather(json.dumps(message).encode())]
        if failure:
            raise failure
        for rank, message in enumerate(messages):
            if "error" in message:
                raise RuntimeError(f"tuning failed on rank {rank}: {message['error']}")
        return [message["result"] for message in messages]

    def _gather(self, payload: bytes) -> list[bytes]:
        lengths = self._all_gather(torch.tensor([len(payload)], device="cpu"))
        padded = bytearray(payload.ljust(int(max(map(int, lengths)))))
        return [
            t.numpy().tobytes()
            for t in self._all_gather(torch.frombuffer(padded, dtype=torch.uint8))
        ]

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
        try:
            work: Any = dist.all_gather(gathered, tensor, self._group, async_op=True)
            work.wait(self._timeout)
        except RuntimeError as error:
            seconds = self._timeout.total_seconds()
            complaint = f"another rank has died, or has not answered in {seconds:g} s"
            raise RuntimeError(f"{complaint}: {summarise(error)}") from error
        return gathered
