"""`megapick tune`: a workload, heaviest problem first, alone or under `torchrun`."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megapick import api, distributed, offline, workload
from megapick.cli.common import Failure, count, show, store, tell
from megapick.core import state
from megapick.core.operators import sizes
from megapick.errors import SettingError, reraise_if_fatal, summarise
from megapick.report import format_gain, format_seconds, format_table
from megapick.workload.job import Job


def tune(parsed: argparse.Namespace) -> None:
    if parsed.time_budget is not None:
        api.configure(time_budget=parsed.time_budget)
    if parsed.threads is not None and not 1 <= parsed.threads <= workload.MOST_THREADS:
        raise SettingError(f"--threads must be from 1 to {workload.MOST_THREADS}")

    def read() -> Sequence[Job]:
        jobs = workload.read(parsed.workload, parsed.threads)
        if not jobs:
            tell(f"warning: {parsed.workload} holds no problem; was anything recorded?")
        return jobs

    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ:
        _together(parsed, lambda: list(read()))
    else:
        _alone(parsed, read())


def _alone(parsed: argparse.Namespace, jobs: Sequence[Job]) -> None:
    start, failures, rows = time.monotonic(), [], []
    offline.all_limits()  # refuses a misspelt `force` before any work
    queue = []  # of places in `jobs`, since there may be too many problems to hold
    for index, job in enumerate(jobs):
        try:
            with offline.instantiated(job) as problem:
                queue.append((-sizes.work(problem), index))
        except RuntimeError as error:
            failures.append(f"{job.op} on {job.kind}: {error}")
    queue.sort()
    with _bar() as advance:
        for done, (_, index) in enumerate(queue):
            with offline.instantiated(jobs[index]) as problem:
                advance(done, len(queue), str(problem))
                try:
                    report, was_stored = offline.tune(problem, again=parsed.again)
                except (MemoryError, RuntimeError) as error:
                    reraise_if_fatal(error)
                    failures.append(f"{problem}: {summarise(error)}")
                    continue
            if store().is_unsaved(problem):
                raise Failure(store().last_fault)
            if report.trials and not any(trial.is_verified for trial in report.trials):
                failures.append(f"{problem}: no candidate passed")
            times = {"torch_seconds": report.torch_seconds, "seconds": report.seconds}
            rows.append(
                {
                    "problem": str(problem),
                    "chosen": report.chosen,
                    **times,
                    "was_stored": was_stored,
                }
            )
    stored = sum(bool(row["was_stored"]) for row in rows)
    data = {
        "tuned": len(rows) - stored,
        "already_stored": stored,
        "failures": failures,
        "problems": rows,
    }
    elapsed = format_seconds(time.monotonic() - start)
    closing = f"tuned {count(len(rows) - stored, 'problem')} in {elapsed}; {stored} already stored"
    show(parsed, data, f"{_table(rows)}\n{closing}" if rows else closing)
    if failures:
        raise Failure(f"{count(len(failures), 'problem')} not tuned, such as {failures[0]}")


def _table(rows: list[dict[str, Any]]) -> str:
    cells = [
        (
            r["problem"],
            r["chosen"],
            format_seconds(r["seconds"]),
            format_gain(r["torch_seconds"], r["seconds"]),
        )
        for r in rows
    ]
    return format_table(("problem", "chosen", "time", "gain"), cells, "<<>>")


def _together(parsed: argparse.Namespace, read: Callable[[], list[Job]]) -> None:
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    dist.init_process_group("gloo", timeout=timedelta(seconds=parsed.timeout))
    state.process.shows_progress = False
    if dist.get_rank() == 0:
        with _bar() as advance:
            shares = distributed.tune_jobs(
                read,
                parsed.timeout,
                parsed.again,
                lambda done, total: advance(done, total, "tuned by all ranks together"),
            )
        text = f"{count(shares.total(), 'problem')} shared among {count(len(shares), 'rank')}"
        show(parsed, {"problems_by_rank": list(shares.values())}, text)
    else:
        distributed.tune_jobs(read, parsed.timeout, parsed.again)
    dist.destroy_process_group()
    if store().has_unsaved:
        raise Failure(store().last_fault)


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[int, int, str], None]]:
    """A bar on a terminal, and otherwise a line for each step."""
    if not sys.stderr.isatty():
        yield lambda done, total, what: tell(f"[{done}/{total}] {what}")
        return
    from rich import progress as bars
    from rich.console import Console

    state.process.shows_progress = False
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    # No refresh thread: it would disturb the timing.
    with bars.Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("")
        yield lambda done, total, what: bar.update(
            task, completed=done, total=total, description=what, refresh=True
        )
