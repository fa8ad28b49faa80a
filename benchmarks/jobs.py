"""Whole jobs: unedited under `megapick run`, with `--optimize`, and with a line written in.

That line is `mp.optimize`, or one that puts OpenVINO in float32 in the network's place.

Each contender is a process with an empty store. Its first pass counts everything after the model is
loaded: tracing, tuning and the job itself. Passes then go on until it no longer tunes or traces,
and after that the contenders take turns. "Claimed" is the closing line's saving on those turns,
over the measured one.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import numpy as np
import peers
from harness import describe_machine
from workloads import JOBS

import megapick as mp
from megapick.core.state import counters

LAUNCHERS = {
    "eager": [],
    "run": ["-m", "megapick", "run"],
    "run --optimize": ["-m", "megapick", "run", "--optimize"],
    "optimize": [],
    "OpenVINO": [],
}
# `generation.py` races the peers that generate.
LEFT_OUT = {"Trainer": list(LAUNCHERS)[2:], "Whisper": ["OpenVINO"], "T5": ["OpenVINO"]}
TOLERANCE = 2e-3
LONGEST_WARM_UP = 75  # seconds


class Pass(NamedTuple):
    seconds: float
    saved: float  # by the closing line
    is_warm: bool
    result: list[float]


def serve(name: str, who: str) -> None:
    """Runs a pass for each line that it is given."""
    optimize, job = JOBS[name]()
    for _ in sys.stdin:
        before, start = read_counters(), time.perf_counter()
        if who == "optimize" and optimize:
            mp.set_execution_strategy("PROFILE")
            optimize(mp.optimize)
        elif who == "OpenVINO" and optimize:
            optimize(peers.with_openvino_inside)
        result, optimize = job(), None
        seconds = time.perf_counter() - start
        saved, tuning, models = (
            new - old for new, old in zip(read_counters(), before, strict=True)
        )
        has_switched = who != "run --optimize" or (counters.models_optimized and not models)
        is_warm = bool(tuning < 0.02 * seconds and has_switched)
        print(json.dumps([seconds, saved - tuning, is_warm, result.tolist()]), flush=True)


def read_counters() -> tuple[float, float, float]:
    saved = counters.seconds_saved + counters.seconds_saved_by_optimize
    return saved, counters.tuning_seconds, counters.models_optimized


class Worker:
    """A contender's process. Its progress bars and warnings are shown only if it fails."""

    def __init__(self, name: str, who: str, folder: str) -> None:
        command = [sys.executable, *LAUNCHERS[who], __file__, "--jobs", name, "--serve", who]
        environment = os.environ | {"MEGAPICK_CACHE_DIR": f"{folder}/{who}"}
        self.log = Path(folder, f"{who}.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, text=True, stdin=PIPE, stdout=PIPE, stderr=log
            )

    def one_pass(self) -> Pass:
        time.sleep(0.15)  # the others' threads spin for a while
        print(file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise SystemExit(f"{self.log.stem} failed:\n{self.log.read_text()}")
        return Pass(*json.loads(line))


def compare(name: str, args: argparse.Namespace, folder: str) -> None:
    workers, firsts = {}, {}
    for who in ["eager", *(one for one in args.who if one not in LEFT_OUT.get(name, ()))]:
        workers[who] = Worker(name, who, folder)
        firsts[who] = workers[who].one_pass()
        deadline = time.perf_counter() + LONGEST_WARM_UP
        quiet = 0  # passes in a row
        while args.rounds and who != "eager" and quiet < 2 and time.perf_counter() < deadline:
            quiet = quiet + 1 if workers[who].one_pass().is_warm else 0
    orders = [random.sample(list(workers), len(workers)) for _ in range(args.rounds)]
    rounds = [{who: workers[who].one_pass() for who in order} for order in orders]
    for worker in workers.values():
        worker.process.communicate()
    eager = firsts.pop("eager")
    print(f"{name}: eager {eager.seconds:.1f} s")
    for who, first in firsts.items():
        expected = np.array(eager.result)
        error = np.abs(first.result - expected).max() / np.abs(expected).max()
        if not error < TOLERANCE:
            raise SystemExit(f"{name}: the results of {who} differ by {error:.1e}")
        words = [f"from cold {first.seconds / eager.seconds:.2f} of eager's time"]
        if rounds:
            gain = statistics.median(one["eager"].seconds / one[who].seconds for one in rounds)
            words.append(f"warm {gain:.2f}x")
        if rounds and LAUNCHERS[who]:
            measured = sum(one["eager"].seconds - one[who].seconds for one in rounds)
            words.append(f"claimed {sum(one[who].saved for one in rounds) / measured:.2f}")
        print(f"  {who:15} {', '.join(words)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--who", nargs="+", default=list(LAUNCHERS)[1:], choices=LAUNCHERS)
    parser.add_argument("--rounds", type=int, default=3, help="0 for the first pass alone")
    parser.add_argument("--serve", choices=LAUNCHERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.jobs, arguments.serve)
    else:
        print(describe_machine())
        for job_name in arguments.jobs:
            with tempfile.TemporaryDirectory() as scratch:
                compare(job_name, arguments, scratch)
