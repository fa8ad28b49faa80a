"""What the benchmarks share: interleaved timing, a fresh store, and the comparison of outputs."""

import contextlib
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import NamedTuple

import torch

import megapick as mp


class Contender(NamedTuple):
    call: Callable[[], object]
    # Entered around each of its turns; an untimed call then rebuilds what the change cleared.
    scope: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    thread: Executor | None = None  # to run on, if not the caller's

    def turn(self, repeats: int) -> float:
        def work() -> float:
            with self.scope():
                self.call()
                return seconds_of(self.call, repeats)

        return work() if self.thread is None else self.thread.submit(work).result()


class Timing(NamedTuple):
    seconds: float
    speedup: float  # over the first contender: the median of the ratios within each round
    noise: float  # the standard error of that, as a share of it


def frozen() -> contextlib.AbstractContextManager[None]:
    return mp.options(frozen_weights=True)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    mp.enable()
    try:
        yield
    finally:
        mp.disable()


@contextlib.contextmanager
def fresh_store(strategy: str = "PROFILE_REPRODUCIBLE") -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mp.options(cache_dir=folder),
        mp.execution_strategy(strategy),
    ):
        yield


def seconds_of(call: Callable[[], object], repeats: int = 1) -> float:
    gpu = torch.cuda.is_initialized()
    if gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(
    contenders: Mapping[str, Contender], rounds: int = 11, turn_seconds: float = 0.005
) -> dict[str, Timing]:
    """Time the contenders in shuffled rounds, after a first call in which any tuning happens."""
    repeats = {name: math.ceil(turn_seconds / one.turn(1)) for name, one in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            times[name].append(contenders[name].turn(repeats[name]))
    baseline = next(iter(times.values()))
    timings = {}
    for name, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(baseline, own, strict=True)]
        speedup = statistics.median(ratios)
        deviation = statistics.median(abs(ratio / speedup - 1) for ratio in ratios)
        timings[name] = Timing(statistics.median(own), speedup, 1.85 * deviation / rounds**0.5)
    return timings


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    # In pieces, because a float64 copy of a large output may not fit.
    pieces = zip(*(t.detach().flatten().split(1 << 24) for t in (actual, expected)), strict=True)
    extremes = [
        torch.stack([(a.double() - e).abs().max(), e.double().abs().max()]) for a, e in pieces
    ]
    distance, size = torch.stack(extremes).amax(0)
    return float(distance / size)


def require_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-4) -> None:
    error = relative_error(actual, expected)
    if not error <= tolerance:
        raise SystemExit(f"the outputs differ by {error:.1e}")


def geomean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)


def describe_machine() -> str:
    processor = torch.cpu.get_capabilities().get("cpu_name")
    processor = f"{processor} with {torch.backends.cpu.get_cpu_capability()}"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
