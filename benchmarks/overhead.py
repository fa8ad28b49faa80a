"""What megapick itself costs: cache hits on the smallest calls, and the store as it grows.

`--cuda` times the host's part of a CUDA hit, with no GPU. `--against FOLDER` takes turns with
another checkout.
"""

import argparse
import contextlib
import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import (
    Contender,
    describe_machine,
    enabled,
    fresh_store,
    interleaved,
    require_close,
    seconds_of,
)

import megapick as mp
from megapick.store.files import Store


def cache_hits() -> None:
    image, kernel = torch.randn(1, 1, 1, 1), torch.randn(1, 1, 1, 1)
    a, b = torch.randn(1, 1), torch.randn(1, 1)
    conv, linear = torch.nn.Conv2d(1, 1, 1), torch.nn.Linear(1, 1)
    calls = {
        "add": (torch.add, None, (a, b)),
        "conv2d": (F.conv2d, mp.conv2d, (image, kernel)),
        "Conv2d": (conv, mp.convert(copy.deepcopy(conv)), (image,)),
        "linear": (F.linear, mp.linear, (a, b)),
        "Linear": (linear, mp.convert(copy.deepcopy(linear)), (a,)),
        "mm": (torch.mm, mp.mm, (a, b)),
    }
    for strategy in ("HEURISTIC", "PROFILE", "PROFILE_REPRODUCIBLE"):
        for name, (theirs, ours, operands) in calls.items():
            call = partial(theirs, *operands)
            contenders = {
                "torch": Contender(call),
                **({"megapick's": Contender(partial(ours, *operands))} if ours else {}),
                "routing": Contender(call, mp.routing),
                "enable": Contender(call, enabled),
            }
            with fresh_store(strategy):
                timings, expected = interleaved(contenders, 101), call()
                for contender in contenders.values():
                    with contender.scope():
                        require_close(contender.call(), expected)
            seconds = timings.pop("torch").seconds
            ratios = ", ".join(f"{way} {1 / timing.speedup:.2f}" for way, timing in timings.items())
            print(f"{strategy} {name}: torch {seconds * 1e6:.1f} us; over that, {ratios}")


def cuda_hits(checkouts: list[Path]) -> None:
    """Each checkout is a process, which times a turn whenever it is given a line."""
    script = Path(__file__).parent.parent / "tests" / "stubbed_launches.py"
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", script.read_text()],
                    cwd=checkout,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for checkout in checkouts
        ]
        turns: list[list[dict[str, float]]] = [[] for _ in workers]
        for _ in range(41):
            for worker, own in zip(workers, turns, strict=True):
                print(file=worker.stdin, flush=True)
                own.append(json.loads(worker.stdout.readline()))
                time.sleep(0.05)
    for name in turns[0][0]:
        times = [f"{statistics.median(turn[name] for turn in own) * 1e6:.1f} us" for own in turns]
        ratios = [
            ours[name] / theirs[name] for ours, theirs in zip(turns[0], turns[-1], strict=True)
        ]
        share = f": {statistics.median(ratios):.2f} of its time" * (len(turns) > 1)
        print(f"{name}: {' against '.join(times)}{share}")


def store_growth() -> None:
    with fresh_store():
        report = mp.explain(mp.conv2d, torch.randn(1, 32, 8, 8), torch.randn(32, 32, 3, 3))
    flags = report.problem.flags
    problems = [replace(report.problem, flags=flags._replace(threads=n)) for n in range(10_200)]
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder))
        writes = [
            seconds_of(partial(store.update, problem, lambda entry: entry.record(report.trials)))
            for problem in problems
        ]
        read = statistics.median(seconds_of(partial(store.load, p)) for p in problems[::50])
    print(
        f"store: a write takes {statistics.median(writes[:200]) * 1e3:.2f} ms when it is empty and "
        f"{statistics.median(writes[-200:]) * 1e3:.2f} ms with 10,000 entries; "
        f"a read then takes {read * 1e3:.2f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    print(describe_machine())
    if options.cuda:
        cuda_hits([Path(mp.__file__).parent.parent, *filter(None, [options.against])])
    else:
        with torch.no_grad():
            cache_hits()
            store_growth()
