"""How often each algorithm wins a full search, and so whether it is worth offering.

The problems are a seeded draw: layers of models and of any tables, at several batches, in each
dtype and layout, in inference and in training. A clear win is 3% ahead of every other algorithm.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

import torch
from harness import describe_machine, fresh_store
from operators import Shape, from_model, from_table

import megapick as mp

MODELS = ("resnet50", "mobilenet_v2", "convnext_tiny", "resnext50_32x4d", "swin_t")
DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float64)
CLEAR = 1.03


def reports_of(shape: Shape, draw: random.Random) -> tuple[mp.Report, ...]:
    dtype, use = draw.choice(DTYPES), draw.choice(["hashed", "frozen", "training"])
    input, weight = (torch.randn(size, dtype=dtype) for size in (shape.input, shape.weight))
    if shape.function == "conv2d" and draw.random() < 0.5:
        input, weight = (t.contiguous(memory_format=torch.channels_last) for t in (input, weight))

    def call() -> None:
        operands = [t.requires_grad_(use == "training") for t in (input, weight)]
        output = getattr(mp, shape.function)(*operands, **dict(shape.options))
        if use == "training":
            output.backward(torch.ones_like(output))

    with fresh_store("PROFILE"), mp.options(effort="full", frozen_weights=use == "frozen"):
        return mp.explain_model(call).reports


def best_times(report: mp.Report) -> dict[str, float]:
    """By algorithm, whatever its configuration, and whatever a rewrite has inside."""
    times: dict[str, float] = {}
    for trial in sorted((t for t in report.trials if t.is_verified), key=lambda t: t.seconds):
        times.setdefault(trial.plan[0].source, trial.seconds)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, nargs="*", default=[], help="as for operators.py")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(describe_machine())
    with torch.no_grad():
        shapes = [shape for name in MODELS for n in (1, 4) for shape in from_model(name, n)]
    shapes += [shape for table in args.table for shape in from_table(table, "inference")]
    shapes = [shape for shape in dict.fromkeys(shapes) if shape.function in ("conv2d", "linear")]
    draw, offered, clear = random.Random(args.seed), Counter(), Counter()
    for shape in draw.choices(shapes, k=args.count):
        for report in reports_of(shape, draw):
            times, dtype = best_times(report), str(report.problem.dtype).removeprefix("torch.")
            offered.update({(trial.plan[0].source, dtype) for trial in report.trials})
            (first, best), *others = times.items()
            if others and others[0][1] > CLEAR * best:
                clear[first, dtype] += 1
                problem = f"{report.problem} {report.problem.weights}"
                print(f"{first} by {others[0][1] / best:.2f}x: {problem}", flush=True)
    print("clear wins, of the problems that it was offered:")
    for name, dtype in sorted(offered):
        print(f"{name:24} {dtype:9} {clear[name, dtype]:4} of {offered[name, dtype]}")


if __name__ == "__main__":
    main()
