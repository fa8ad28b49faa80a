"""Changing shapes: a service, 300 sequence lengths, the store, memory, and `batch_invariant`."""

import argparse
import copy
import gc
import itertools
import random
import resource
import tempfile
from functools import partial

import torch
import zoo
from harness import (
    Contender,
    describe_machine,
    fresh_store,
    geomean,
    interleaved,
    require_close,
    seconds_of,
)
from torch import nn

import megapick as mp

# A layer, and the shape of its input at a length.
LAYERS = {
    "Linear 768 to 3072": (partial(nn.Linear, 768, 3072), lambda length: (1, length, 768)),
    "Linear 768 to 768": (partial(nn.Linear, 768, 768), lambda length: (1, length, 768)),
    "Conv1d 384, 3 taps": (partial(nn.Conv1d, 384, 384, 3), lambda length: (1, 384, length)),
    "Conv2d 64, 3x3, 32 high": (partial(nn.Conv2d, 64, 64, 3), lambda length: (1, 64, 32, length)),
}


def twins(make: partial[nn.Module]) -> tuple[nn.Module, nn.Module]:
    theirs, ours = make(), mp.convert(make())
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def through(layer: nn.Module, inputs: list[torch.Tensor]) -> None:
    for x in inputs:
        layer(x)


def against_tuned_alone(layer: nn.Module, x: torch.Tensor) -> float:
    with tempfile.TemporaryDirectory() as folder:
        in_full = partial(mp.options, cache_dir=folder, effort="full")
        call = partial(layer, x)
        timings = interleaved({"alone": Contender(call, in_full), "reused": Contender(call)})
    return timings["reused"].speedup


def changing_lengths(strategy: str) -> None:
    for name, (make, shape) in LAYERS.items():
        inputs = [torch.randn(shape(n)) for n in random.Random(0).sample(range(16, 513), 300)]
        theirs, ours = twins(make)
        passes = {
            who: partial(through, layer, inputs)
            for who, layer in [("eager", theirs), ("ours", ours)]
        }
        with fresh_store(strategy):
            before = mp.stats().problems_profiled
            passes["eager"]()
            cold = seconds_of(passes["ours"])
            profiled = mp.stats().problems_profiled - before
            timings = interleaved({who: Contender(call) for who, call in passes.items()}, rounds=5)
            for x in inputs:
                require_close(ours(x), theirs(x))
            alone = geomean(against_tuned_alone(ours, x) for x in inputs[-5:])
        eager = timings["eager"].seconds
        print(
            f"{name}, {strategy}: eager {eager:.2f} s; from cold {cold / eager:.2f} times that, "
            f"{profiled} problems profiled; later passes {timings['ours'].speedup:.2f}x as fast, "
            f"and {alone:.2f} of the speed of a size that is tuned alone"
        )


def service() -> None:
    """Both meet each size for the first time. They share oneDNN's cache, so they lead in turns."""
    theirs, (example,) = zoo.load("ResNet-18")
    ours, choose = mp.convert(copy.deepcopy(theirs)), random.Random(0).randint
    times = []
    theirs(*example)
    with fresh_store(), mp.options(frozen_weights=True):
        for request in range(150):
            x = torch.randn(choose(1, 4), 3, choose(128, 320), choose(128, 320))
            order = (theirs, ours) if request % 2 else (ours, theirs)
            taken = {model: seconds_of(partial(model, x)) for model in order}
            times.append((taken[theirs], taken[ours]))
            require_close(ours(x), theirs(x))
    total, last = (
        sum(before for before, _ in part) / sum(after for _, after in part)
        for part in (times, times[-50:])
    )
    slowest = max(after / before for before, after in times[1:])
    print(
        f"ResNet-18 on 150 requests: {total:.2f}x with tuning, {last:.2f}x on the last 50; "
        f"the first takes {times[0][1] / times[0][0]:.0f} times eager's, "
        f"and the slowest other {slowest:.1f}"
    )


def store_size() -> None:
    layer = mp.Conv2d(16, 16, 3)
    with fresh_store():
        for height, width in itertools.product(range(8, 68), range(8, 58)):
            layer(torch.randn(1, 16, height, width))
        files = sum(path.is_file() for path in mp.get_settings().cache_dir.rglob("*"))
    print(f"3,000 sizes of one layer: {files} files")


def memory() -> None:
    layer, rows = mp.Linear(16, 16), torch.randn(10_000, 16)
    with fresh_store("PROFILE"):
        for length in range(1, 10_001):
            layer(rows[:length])
            if length in (100, 2500, 5000, 10_000):
                gc.collect()
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
                print(f"{length} shapes: peak {peak} MiB, {mp.stats().cached_choices} choices")


def cost_of_invariance() -> None:
    linear, conv = partial(nn.Linear, 768, 3072), partial(nn.Conv2d, 128, 128, 3, padding=1)
    cases = [(linear, (rows, 768)) for rows in (1, 16, 512)]
    for make, shape in [*cases, (conv, (1, 128, 28, 28)), (conv, (16, 128, 28, 28))]:
        (theirs, ours), x = twins(make), torch.randn(shape)
        with fresh_store(), mp.options(frozen_weights=True):
            invariant = partial(mp.options, batch_invariant=True)
            contenders = {
                "eager": Contender(partial(theirs, x)),
                "tuned": Contender(partial(ours, x), partial(mp.options, batch_invariant=False)),
                "invariant": Contender(partial(ours, x), invariant),
            }
            timings = interleaved(contenders)
            with invariant():
                require_close(ours(x), theirs(x))
        gains = (f"{who} {timings[who].speedup:.2f}x" for who in ("tuned", "invariant"))
        print(f"{theirs} on {shape}: {', '.join(gains)}")


PARTS = {
    "memory": memory,
    "service": service,
    "lengths": partial(changing_lengths, "PROFILE"),
    "reproducible-lengths": partial(changing_lengths, "PROFILE_REPRODUCIBLE"),
    "store": store_size,
    "invariance": cost_of_invariance,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().only
    print(describe_machine())
    with torch.no_grad():
        for part in parts:
            PARTS[part]()
