"""Random convolutions from the whole space that users call, by their distance from the roofline.

The roofline is the longer of the time for the multiplications at the measured peak, and the time
to move each operand once at the measured bandwidth. A problem is **good** if it is within twice
that, or twice as fast as torch. Each has a brief search, as under default settings. A gradient is
timed alone, through autograd.
"""

import argparse
import contextlib
import math
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from harness import (
    Contender,
    describe_machine,
    fresh_store,
    interleaved,
    relative_error,
    seconds_of,
)
from peak import peak_loop

import megapick as mp
from megapick.algorithms.compiled import library
from megapick.dispatch import call_cache

LEAST_SECONDS = 1e-3  # of torch's
MOST_PRODUCTS, MOST_BYTES = 1 << 31, 96 << 20
DTYPES = [torch.float32] * 7 + [torch.bfloat16, torch.float16, torch.float64]
TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-9, torch.bfloat16: 0.05, torch.float16: 0.01}
PASSES = ["forward", "forward", "input gradient", "weight gradient"]


class Case(NamedTuple):
    input: tuple[int, ...]
    weight: tuple[int, ...]
    options: dict[str, Any]
    is_transposed: bool
    is_last: bool
    dtype: torch.dtype
    which: str
    interface: str

    def __str__(self) -> str:
        name = f"conv{'_transpose' * self.is_transposed}{len(self.input) - 2}d"
        shapes = ("x".join(map(str, shape)) for shape in (self.input, self.weight))
        options = (f"{key}={value}" for key, value in self.options.items() if value != 1)
        kind = [*["last"] * self.is_last, str(self.dtype).removeprefix("torch."), self.which]
        return " ".join([name, *shapes, *options, *kind, f"({self.interface})"])


class Row(NamedTuple):
    distance: float  # its time over the roofline's
    speedup: float
    seconds: float

    @property
    def is_good(self) -> bool:
        return self.distance <= 2 or self.speedup >= 2


def draw(choose: random.Random) -> Case:
    def between(least: int, most: int) -> int:
        """Evenly in octaves, and mostly a round number."""
        value = round(math.exp(choose.uniform(math.log(least), math.log(most))))
        return 2 ** round(math.log2(value)) if choose.random() < 0.6 else value

    rank = choose.choice([1, 1, 2, 2, 2, 3])
    channels, filters, groups = between(1, 2048), between(1, 2048), 1
    if (grouping := choose.random()) < 0.2:
        channels, filters, groups = 1, choose.choice([1, 1, 1, 2]), between(2, 2048)
    elif grouping < 0.4:
        channels, filters, groups = between(2, 64), between(2, 64), between(2, 32)
    window = choose.choice(
        [[1, 3, 3, 4, 5, 7, 9, 16, 31], [1, 1, 2, 3, 3, 3, 4, 5, 7], [1, 2, 3, 3]][rank - 1]
    )
    stride = choose.choice([1, 1, 1, 2, 2, 4]) if window > 1 else choose.choice([1, 1, 1, 2])
    dilation = choose.choice([1, 1, 1, 1, 2, 4]) if window > 1 else 1
    reach = dilation * (window - 1) + 1
    options = {"stride": stride, "padding": choose.choice([0, reach // 2]), "dilation": dilation}
    side = max(reach, between(2, [500_000, 1024, 96][rank - 1]))
    is_transposed = choose.random() < 0.25
    counts = (groups * channels, filters) if is_transposed else (groups * filters, channels)
    return Case(
        (between(1, 4096), groups * channels, *[side] * rank),
        (*counts, *[window] * rank),
        options | {"groups": groups},
        is_transposed,
        rank > 1 and choose.random() < 0.4,
        choose.choice(DTYPES),
        choose.choice(PASSES),
        choose.choice(["function", "layer", "routing"]),
    )


def function_of(case: Case, home: Any) -> Callable[..., torch.Tensor]:
    name = f"conv{'_transpose' * case.is_transposed}{len(case.input) - 2}d"
    return partial(getattr(home, name), **case.options)


def work_of(case: Case) -> tuple[int, int]:
    """Its multiplications and its bytes."""
    input, weight = (torch.empty(shape, device="meta") for shape in (case.input, case.weight))
    output = function_of(case, F)(input, weight)
    products = (input if case.is_transposed else output).numel() * math.prod(case.weight[1:])
    return products, case.dtype.itemsize * (input.numel() + weight.numel() + output.numel())


def calls_of(case: Case) -> dict[str, Contender]:
    torch.manual_seed(0)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if case.is_last else {}
    layout = formats.get(len(case.input), torch.contiguous_format)
    input, weight = (torch.randn(s).to(case.dtype, memory_format=layout) for s in case[:2])
    input.requires_grad_(case.which == "input gradient")
    weight = torch.nn.Parameter(weight / weight[0].numel() ** 0.5, case.which == "weight gradient")
    ours = partial(function_of(case, F if case.interface == "routing" else mp), input, weight)
    if case.interface == "layer":
        kind = getattr(mp, f"Conv{'Transpose' * case.is_transposed}{len(case.input) - 2}d")
        sizes = (case.input[1], case.options["groups"], case.weight[2:])
        layer = kind(*sizes, **case.options, bias=False, device="meta")
        layer.weight = weight
        ours = partial(layer, input)
    scope = mp.routing if case.interface == "routing" else contextlib.nullcontext
    forwards = {"torch": partial(function_of(case, F), input, weight), "megapick": ours}
    contenders = {}
    for (who, call), own_scope in zip(
        forwards.items(), (contextlib.nullcontext, scope), strict=True
    ):
        if case.which != "forward":
            with own_scope():
                output = call()
            gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            gradient, leaf = (
                torch.empty_like(output).copy_(gradient),
                input if input.requires_grad else weight,
            )
            call = partial(gradient_of, output, leaf, gradient)
        contenders[who] = Contender(call, own_scope)
    return contenders


def gradient_of(output: torch.Tensor, leaf: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(output, leaf, gradient, retain_graph=True)[0]


def machine_speeds() -> tuple[float, float]:
    """Multiplications and bytes a second."""
    loop, flops = peak_loop()
    source, target = torch.ones(2, MOST_BYTES // 4)
    multiplying = min(seconds_of(loop.call) for _ in range(9))
    copying = min(seconds_of(partial(target.copy_, source)) for _ in range(99))
    return flops / 2 / multiplying, 2 * source.nbytes / copying


def least_seconds(case: Case, products_a_second: float, bytes_a_second: float) -> float:
    speeds = {torch.float64: 0.5, torch.bfloat16: 2 if library.has("pairs") else 1}
    products, nbytes = work_of(case)
    return max(products / products_a_second / speeds.get(case.dtype, 1), nbytes / bytes_a_second)


def is_in_range(case: Case) -> bool:
    with contextlib.suppress(RuntimeError):  # its output would be empty
        products, nbytes = work_of(case)
        # torch's slow paths for these take minutes on the largest.
        is_slow = case.dtype in (torch.float16, torch.float64)
        return 1 << 20 < products < MOST_PRODUCTS >> 5 * is_slow and nbytes < MOST_BYTES
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--only", type=int, nargs="+", help="these numbers, from an earlier run")
    args = parser.parse_args()
    print(describe_machine())
    speeds, choose, timed = [], random.Random(args.seed), []
    cases = filter(is_in_range, iter(partial(draw, choose), None))
    for number, case in enumerate(cases):
        if len(timed) == args.count or (args.only and number > max(args.only)):
            break
        if args.only and number not in args.only:
            continue
        if number % 50 == 0 or not speeds:  # a busy moment must not lower the roofline
            speeds.append(machine_speeds())
        with fresh_store("PROFILE"):
            contenders = calls_of(case)
            theirs, ours = contenders.values()
            if theirs.turn(1) < LEAST_SECONDS and not args.only:
                continue
            with ours.scope(), call_cache.listening() as heard:
                result = ours.call()
            error = relative_error(result, theirs.call())
            timing = interleaved(contenders, rounds=3)["megapick"]
        chosen = [one.choice.report.chosen.partition(":")[0] for one in heard if one.choice]
        timed.append((case, timing, f"{number:3} {case}: {chosen[0] if chosen else 'torch'}"))
        if not error < TOLERANCE[case.dtype]:  # torch may be the one that is wrong
            print(f"the outputs differ by {error:.1e}: {timed[-1][-1]}")
    peak, bandwidth = map(max, zip(*speeds, strict=True))
    print(f"peak {peak / 5e8:.0f} GFLOP/s, copying {bandwidth / 1e9:.0f} GB/s")
    rows = [
        (Row(one.seconds / least_seconds(case, peak, bandwidth), one.speedup, one.seconds), title)
        for case, one, title in timed
    ]
    for row, title in sorted(rows, key=lambda pair: (pair[0].is_good, -pair[0].distance)):
        times = (
            f"{row.distance:5.1f} rooflines, {row.speedup:5.2f}x torch, {row.seconds * 1e3:6.1f} ms"
        )
        print(f"{' ' if row.is_good else '!'} {times} {title}")
    good, speedups = sum(row.is_good for row, _ in rows), [row.speedup for row, _ in rows]
    print(f"good: {good} of {len(rows)}; median {statistics.median(speedups):.2f}x torch")
    print(f"under 0.95x torch: {sum(one < 0.95 for one in speedups)}; worst {min(speedups):.2f}x")


if __name__ == "__main__":
    main()
