"""Changing shapes: 300 sequence lengths from cold, memory over 10,000, and `batch_invariant`."""

import gc
import random
import resource
from functools import partial

import torch
from harness import Contender, describe_machine, fresh_store, interleaved, require_close, seconds_of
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
        eager = timings["eager"].seconds
        print(
            f"{name}, {strategy}: eager {eager:.2f} s; from cold {cold / eager:.2f} times that, "
            f"{profiled} problems profiled; later passes {timings['ours'].speedup:.2f}x as fast"
        )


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
                "tuned": Contender(partial(ours, x), partial(mp.options, tuned_sizes=3)),
                "invariant": Contender(partial(ours, x), invariant),
            }
            timings = interleaved(contenders)
            with invariant():
                require_close(ours(x), theirs(x))
        gains = (f"{who} {timings[who].speedup:.2f}x" for who in ("tuned", "invariant"))
        print(f"{theirs} on {shape}: {', '.join(gains)}")


if __name__ == "__main__":
    print(describe_machine())
    with torch.no_grad():
        memory()
        changing_lengths("PROFILE")
        changing_lengths("PROFILE_REPRODUCIBLE")
        cost_of_invariance()
