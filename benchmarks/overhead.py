"""What megapick itself costs: a cache hit on the smallest calls, and the store as it grows."""

import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import Contender, describe_machine, fresh_store, interleaved, require_close, seconds_of

import megapick as mp
from megapick.store.files import Store


def cache_hits() -> None:
    convolved = (torch.randn(1, 1, 1, 1), torch.randn(1, 1, 1, 1))
    multiplied = (torch.randn(1, 1), torch.randn(1, 1))
    image, layer = convolved[0], torch.nn.Conv2d(1, 1, 1)
    converted = mp.Conv2d(1, 1, 1)
    converted.load_state_dict(layer.state_dict())
    pairs = {
        "conv2d": (partial(F.conv2d, *convolved), partial(mp.conv2d, *convolved)),
        "Conv2d": (partial(layer, image), partial(converted, image)),
        "linear": (partial(F.linear, *multiplied), partial(mp.linear, *multiplied)),
    }
    for strategy in ("HEURISTIC", "PROFILE_REPRODUCIBLE"):
        for name, (theirs, ours) in pairs.items():
            with fresh_store(strategy):
                timings = interleaved({"torch": Contender(theirs), "ours": Contender(ours)}, 101)
                require_close(ours(), theirs())
            print(
                f"{strategy} {name}: torch {timings['torch'].seconds * 1e6:.1f} us, megapick "
                f"{timings['ours'].seconds * 1e6:.1f} us: {1 / timings['ours'].speedup:.2f}x"
            )


def store_growth() -> None:
    with fresh_store():
        report = mp.explain(mp.conv2d, torch.randn(1, 32, 8, 8), torch.randn(32, 32, 3, 3))
    flags = report.problem.flags
    problems = [replace(report.problem, switches=flags._replace(threads=n)) for n in range(10_200)]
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
    print(describe_machine())
    with torch.no_grad():
        cache_hits()
        store_growth()
