"""`optimize` in this checkout against another, such as a release's, on the models of zoo.py.

Each is a process with an empty store. They tune one after the other, and then take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import zoo
from harness import Contender, describe_machine, fresh_store, geomean, relative_error, seconds_of
from models import TOLERANCE

import megapick as mp


def serve(name: str, dtype: torch.dtype) -> None:
    """Prints what tuning took, in eager passes, and then times a turn for each line it is given."""
    model, requests = zoo.load(name)
    model.to(dtype)
    requests = [tuple(t.to(dtype) if t.is_floating_point() else t for t in x) for x in requests]

    def answer(function: Callable[..., Any]) -> list[Any]:
        return [function(*inputs) for inputs in requests]

    with fresh_store():
        eager = statistics.median(seconds_of(lambda: answer(model)) for _ in range(7))
        start = time.perf_counter()
        optimized = mp.optimize(model, requests[0])
        seconds = time.perf_counter() - start
        if not max(map(relative_error, answer(optimized), answer(model))) < TOLERANCE[dtype]:
            raise SystemExit(f"{name}: the outputs differ")
        print(json.dumps([seconds, seconds / eager]), flush=True)
        for _ in sys.stdin:
            print(Contender(lambda: answer(optimized)).turn(1 + int(0.3 / eager)), flush=True)


def compare(name: str, checkouts: list[Path], dtype: str, rounds: int) -> float:
    workers, colds = [], []
    for checkout in checkouts:
        workers.append(
            subprocess.Popen(
                [
                    sys.executable,
                    __file__,
                    str(checkout),
                    "--serve",
                    "--dtype",
                    dtype,
                    "--models",
                    name,
                ],
                env=os.environ | {"PYTHONPATH": str(checkout)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        colds.append("{:.0f} s ({:.0f} passes)".format(*json.loads(workers[-1].stdout.readline())))

    def turn(worker: subprocess.Popen[str]) -> float:
        time.sleep(0.15)  # the other's threads spin for a while
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    gain = statistics.median(turn(workers[1]) / turn(workers[0]) for _ in range(rounds))
    for worker in workers:
        worker.communicate()
    print(f"{name}: {gain:.2f}x as fast; from cold {' against '.join(colds)}", flush=True)
    return gain


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--models", nargs="+", default=list(zoo.CLASSIC))
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.serve:
        serve(*args.models, getattr(torch, args.dtype))
    else:
        print(describe_machine())
        both = [Path(mp.__file__).parent.parent, args.other.resolve()]
        gains = [compare(name, both, args.dtype, args.rounds) for name in args.models]
        print(f"geomean {geomean(gains):.2f}x")
