"""Operators from public bug reports, against torch: each must be right, and should be faster.

    python benchmarks/reported.py cases.json

The file is a JSON list. A row has: device, op (a function's name), pass (forward or backward),
dtype, input, and weight or other (shapes), and kind (slow, wrong or crash). Optional: stride,
padding, dilation, groups, memory_format, weight_memory_format, input_strides, and for einsum
its equation. With vary, such as {"dim": 2, "low": 100, "high": 3000, "calls": 200}, a call is a
pass over so many random lengths of that axis, and its first pass is timed as well.
"""

import argparse
import json
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import (
    Contender,
    describe_machine,
    fresh_store,
    frozen,
    geomean,
    interleaved,
    require_close,
    seconds_of,
)

import megapick as mp

Row = dict[str, Any]

LONGEST_CALL_SECONDS = 3.0
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def load(path: Path, device: str) -> list[Row]:
    rows = json.loads(path.read_text(encoding="utf-8-sig"))
    return [row for row in rows if row["device"] == device]


def operands_of(row: Row) -> list[torch.Tensor]:
    dtype, operands = getattr(torch, row["dtype"]), []
    layout = row.get("memory_format")
    for shape, memory_format in [
        (row["input"], layout),
        (row.get("weight") or row["other"], row.get("weight_memory_format", layout)),
    ]:
        tensor = torch.empty(shape, dtype=dtype, device=row["device"])
        if memory_format == "channels_last":
            tensor = torch.empty_like(tensor, memory_format=torch.channels_last)
        elif "input_strides" in row and not operands:
            tensor = tensor.new_empty_strided(shape, row["input_strides"])
        operands.append(tensor.normal_() if dtype.is_floating_point else tensor.random_(-100, 100))
    return operands


def calls_of(row: Row) -> tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]:
    """torch's call and megapick's. For a backward row, the forward and both gradients."""
    operands = operands_of(row)
    options = {k: row[k] for k in ("stride", "padding", "dilation", "groups") if k in row}

    def run(function: Callable[..., torch.Tensor]) -> torch.Tensor:
        if "equation" in row:
            return function(row["equation"], *operands)
        if row["pass"] == "forward":
            return function(*operands, **options)
        output = function(*(operand.requires_grad_() for operand in operands), **options)
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(output, operands, output.detach())]
        )

    theirs = getattr(F, row["op"], None) or getattr(torch, row["op"])
    return partial(run, theirs), partial(run, getattr(mp, row["op"]))


def measure_varied(row: Row) -> Row:
    """Both meet each length for the first time, and then again."""
    vary, (longest, weight) = row["vary"], operands_of(resized(row, row["vary"]["high"]))
    lengths = random.Random(0).sample(range(vary["low"], vary["high"]), vary["calls"])
    specs = (operands_of(resized(row, n) | {"device": "meta"})[0] for n in lengths)
    inputs = [longest.as_strided(spec.shape, spec.stride()) for spec in specs]
    options = {k: row[k] for k in ("stride", "padding", "dilation", "groups") if k in row}
    theirs, ours = (partial(getattr(owner, row["op"]), **options) for owner in (F, mp))

    def through(function: Callable[..., torch.Tensor]) -> None:
        for input in inputs:
            function(input, weight)

    calls = {"torch": partial(through, theirs), "default": partial(through, ours)}
    cold = seconds_of(calls["torch"]) / seconds_of(calls["default"])
    contenders = {name: Contender(call) for name, call in calls.items()}
    timings = interleaved(contenders | {"frozen": Contender(calls["default"], frozen)}, rounds=3)
    for input in inputs[::10]:
        require_close(ours(input, weight), theirs(input, weight), TOLERANCE[weight.dtype])
    result = {"problem": f"{row['op']} at {len(inputs)} lengths", "from cold": round(cold, 2)}
    return result | {name: round(timings[name].speedup, 2) for name in ("frozen", "default")}


def resized(row: Row, length: int) -> Row:
    """The axes lie in the same order."""
    shape = list(row["input"])
    shape[row["vary"]["dim"]] = length
    if "input_strides" not in row:
        return row | {"input": shape}
    order = sorted(range(len(shape)), key=lambda axis: -row["input_strides"][axis])
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    return row | {"input": shape, "input_strides": strides}


def shrunk(row: Row) -> Row:
    """Halve a product's sizes, or a filtered image's, until torch needs only seconds for it."""
    is_product = row["op"] == "matmul"
    sizes = row["input"] + row["other"] if is_product else row["input"][2:]
    if min(sizes, default=0) < 512:
        return row

    def scaled(divisor: int) -> Row:
        if is_product:
            return row | {key: [size // divisor for size in row[key]] for key in ("input", "other")}
        borders = zip(sizes, (taps - 1 for taps in row["weight"][2:]), strict=True)
        return row | {"input": row["input"][:2] + [(n - b) // divisor + b for n, b in borders]}

    power = 3 if is_product else len(sizes)
    estimate, divisor = Contender(calls_of(scaled(4))[0]).turn(1) * 4**power, 1
    while estimate / divisor**power > LONGEST_CALL_SECONDS:
        divisor *= 2
    return scaled(divisor)


def measure(row: Row) -> Row:
    theirs, ours = calls_of(row)
    reports = mp.explain_model(ours).reports
    result = {"problem": str(reports[0].problem), "kind": row["kind"]}
    if any(t.is_torch and t.status == "wrong" for report in reports for t in report.trials):
        # The tuner has compared both with float64; there is nothing to gain from timing a fault.
        return result | {"torch is wrong; chosen": reports[0].chosen}
    contenders = {
        "torch": Contender(theirs),
        "frozen": Contender(ours, frozen),
        "default": Contender(ours),
    }
    timings = interleaved(contenders, rounds=3 if seconds_of(theirs) > 0.3 else 15)
    expected = theirs()
    for name in ("frozen", "default"):
        with contenders[name].scope():
            require_close(ours(), expected, TOLERANCE.get(expected.dtype, 0))
            chosen = " + ".join(report.chosen for report in mp.explain_model(ours).reports)
        result |= {name: round(timings[name].speedup, 2), f"{name} runs": chosen}
    return result | {"torch ms": round(timings["torch"].seconds * 1e3, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", type=Path)
    parser.add_argument("--strategy", default="PROFILE_REPRODUCIBLE")
    parser.add_argument("--op", help="only the rows of this function")
    parser.add_argument("--all", action="store_true", help="not only the rows of the kind slow")
    args = parser.parse_args()
    print(describe_machine())
    results = []
    with fresh_store(args.strategy):
        for row in load(args.cases, "cpu"):
            is_timed = row["op"] != "optimize" and (args.all or row["kind"] == "slow")
            if is_timed and args.op in (None, row["op"]):
                results.append(measure_varied(row) if "vary" in row else measure(shrunk(row)))
                print(
                    *(f"{key}: {value}" for key, value in results[-1].items()),
                    sep=" | ",
                    flush=True,
                )
    for name in ("frozen", "default"):
        gains = [result[name] for result in results if name in result]
        middle, worst = statistics.median(gains), min(gains)
        print(f"{name}: geomean {geomean(gains):.2f}x, median {middle:.2f}x, worst {worst:.2f}x")


if __name__ == "__main__":
    main()
