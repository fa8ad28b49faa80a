"""Whole models: `optimize` against eager torch, OpenVINO, ONNX Runtime and Inductor with freezing.

Each model has a process of its own, in which all take turns on the same threads. Each contender
is given the first request, and then serves them all. More processes measure the peak memory
of eager, of a loaded program, and of `optimize` in a second start on the warm store.

megapick runs three times: live, once its attributes have been read; live, once its weights have
been handed out, so that each call hashes them; and loaded from a file.
"""

import argparse
import contextlib
import copy
import io
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import peers
import torch
import zoo
from harness import Contender, describe_machine, geomean, interleaved, relative_error, seconds_of

import megapick as mp

OURS, PEERS = "megapick", ("OpenVINO", "ONNX Runtime", "Inductor")
HANDED_OUT, LOADED, NO_COPY = "handed out", "loaded", "copy=False"
# From eager's float32 outputs, as a share of the largest.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.5}


@contextlib.contextmanager
def after_a_pause() -> Iterator[None]:
    """The last contender's threads spin for a while, and would take the cores from the next."""
    time.sleep(0.15)
    yield


def narrowed(inputs: zoo.Inputs, dtype: torch.dtype) -> zoo.Inputs:
    return tuple(t.to(dtype) if t.is_floating_point() else t for t in inputs)


def optimized(
    model: torch.nn.Module, example: zoo.Inputs, dtype: torch.dtype, **options: bool
) -> mp.OptimizedModule:
    model = model if dtype == torch.float32 else copy.deepcopy(model).to(dtype)
    with mp.execution_strategy("PROFILE_REPRODUCIBLE"):
        fast = mp.optimize(model, narrowed(example, dtype), **options)
    print(fast, fast.training, fast.report, file=io.StringIO())  # as a user's program may
    return fast


def taking_float32(module: torch.nn.Module, dtype: torch.dtype) -> peers.Function:
    return module if dtype == torch.float32 else lambda *inputs: module(*narrowed(inputs, dtype))


def handed_out(fast: mp.OptimizedModule) -> mp.OptimizedModule:
    twin = copy.deepcopy(fast)
    twin.state_dict()
    return twin


def saved_and_loaded(fast: mp.OptimizedModule, path: Path) -> torch.nn.Module:
    mp.save(fast, path)
    return mp.load(path)


def serve(function: peers.Function, requests: list[zoo.Inputs]) -> None:
    for inputs in requests:
        function(*inputs)


def first_over_later(function: peers.Function, requests: list[zoo.Inputs]) -> list[float]:
    first, *later = ([seconds_of(partial(function, *x)) for x in requests] for _ in range(4))
    return [new / statistics.median(old) for new, *old in zip(first, *later, strict=True)]


def race(name: str, args: argparse.Namespace) -> dict[str, Any]:
    model, requests = zoo.load(name)
    dtype, file = getattr(torch, args.dtype), Path(args.cache, f"{name}.onnx")
    needs_export = {"OpenVINO", "ONNX Runtime"} & set(args.peers) and not file.exists()
    exporting = seconds_of(partial(peers.export, model, requests, file)) if needs_export else 0
    live, program = cache(partial(optimized, model, requests[0], dtype)), file.with_suffix(".mp")
    makers: dict[str, Callable[[], peers.Function]] = {
        "eager": lambda: model,
        OURS: lambda: taking_float32(live(), dtype),
        HANDED_OUT: lambda: taking_float32(handed_out(live()), dtype),
        LOADED: lambda: taking_float32(saved_and_loaded(live(), program), dtype),
        "OpenVINO": partial(peers.openvino, file, dtype),
        "ONNX Runtime": partial(peers.onnx_runtime, file),
        "Inductor": partial(peers.inductor, model, dynamic=len(requests) > 1),
    }
    functions, row = {}, {"first answer": {}, "errors": {}}
    for who in ("eager", OURS, HANDED_OUT, LOADED, *args.peers):
        start = time.perf_counter() - exporting * (who in ("OpenVINO", "ONNX Runtime"))
        function = functions[who] = makers[who]()
        function(*requests[0])
        row["first answer"][who] = time.perf_counter() - start
        if who == OURS and requests[1:]:
            row["new shape"] = first_over_later(function, requests[1:])
        if who == LOADED:
            torch.save(requests, file.with_suffix(".requests"))
        row["errors"][who] = max(relative_error(function(*x), model(*x)) for x in requests)
    contenders = {
        who: Contender(partial(serve, function, requests), after_a_pause)
        for who, function in functions.items()
    }
    timings = interleaved(contenders, args.rounds, turn_seconds=0.15)
    speedups = {who: timing.speedup for who, timing in timings.items()}
    return row | {"eager seconds": timings["eager"].seconds, "speedups": speedups}


def alone(name: str, args: argparse.Namespace) -> dict[str, float]:
    dtype, file = getattr(torch, args.dtype), Path(args.cache, f"{name}.mp")
    if args.part == LOADED:  # it has no use for the model
        requests, start = torch.load(file.with_suffix(".requests")), time.perf_counter()
        function = taking_float32(mp.load(file), dtype)
    else:
        (function, requests), start = zoo.load(name), time.perf_counter()
    if args.part in (OURS, NO_COPY):
        fast = optimized(function, requests[0], dtype, copy=args.part == OURS)
        function = taking_float32(fast, dtype)
    function(*requests[0])
    seconds = time.perf_counter() - start
    serve(function, requests * 2)
    assert mp.stats().problems_profiled == 0
    return {"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def measure(name: str, folder: str, parts: list[str]) -> dict[str, Any]:
    def child(part: str) -> Any:
        caches = {"MEGAPICK_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        command = [sys.executable, *sys.argv, "--models", name, "--part", part, "--cache", folder]
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    return child("race") | {part: child(part) for part in parts}


def describe(row: dict[str, Any]) -> str:
    words = [f"eager {row['eager seconds'] * 1e3:.1f} ms"]
    words += [
        f"{who} {gain:.2f}x (first answer {row['first answer'][who]:.0f} s, "
        f"error {row['errors'][who]:.0e})"
        for who, gain in row["speedups"].items()
        if who != "eager"
    ]
    if ratios := row.get("new shape"):
        words.append(f"a new shape {statistics.median(ratios):.2f}x (worst {max(ratios):.2f}x)")
    if OURS in row:
        words.append(f"second start {row[OURS]['seconds']:.1f} s")
        for who in OURS, NO_COPY, LOADED:
            words.append(f"peak memory of {who} {row[who]['peak'] / row['eager']['peak']:.2f}x")
    return ", ".join(words)


def lead(row: dict[str, Any], rivals: list[str], who: str = OURS) -> float:
    return row["speedups"][who] / max(row["speedups"][peer] for peer in rivals)


def draw(rows: dict[str, Any], rivals: list[str], dtype: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "megapick", "font.size": 9}
    figure, (speed, wait) = plt.subplots(
        ncols=2, sharey=True, figsize=(9, 5.6), width_ratios=(3, 1), layout="constrained"
    )
    best = [max(rivals, key=row["speedups"].get) for row in rows.values()]
    for shift, colour, names in (-0.2, "#0b6bcb", [OURS] * len(best)), (0.2, "#9aa5b1", best):
        places = [place + shift for place in range(len(best))]
        for axes, key, label in (speed, "speedups", "{:.2f} {}"), (wait, "first answer", "{:.0f}"):
            values = [row[key][who] for row, who in zip(rows.values(), names, strict=True)]
            bars = axes.barh(places, values, 0.38, color=colour)
            axes.bar_label(bars, list(map(label.format, values, names)), fontsize=7.5, padding=2)
            axes.spines[["top", "right"]].set_visible(False)
            axes.margins(x=0.18, y=0.01)
    speed.axvline(1, color="black", linewidth=0.6, linestyle=":")
    speed.set_yticks(range(len(rows)), list(rows))
    speed.invert_yaxis()
    speed.set_xlabel("speed-up over eager torch: megapick, and the fastest peer")
    wait.set_xlabel("seconds to the first answer")
    figure.suptitle(f"Inference in {dtype}: {describe_machine()}", fontsize=9)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(zoo.MODELS), help="or torchvision's")
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--race-only", action="store_true", help="no memory and no second start")
    parser.add_argument("--cache", help="a folder for all that is kept; by default all start cold")
    parser.add_argument("--chart", type=Path, help="an .svg file to draw the results in")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.dtype != "float32":
        args.peers = ["OpenVINO"]  # the only one that is given a precision
    torch.set_grad_enabled(False)
    if args.part:
        print(json.dumps((race if args.part == "race" else alone)(*args.models, args)))
        return

    print(describe_machine())
    rows = {}
    for name in args.models:
        with tempfile.TemporaryDirectory() as cold:
            parts = [] if args.race_only else ["eager", OURS, NO_COPY, LOADED]
            row = measure(name, args.cache or cold, parts)
        print(f"{name}: {lead(row, args.peers):.2f}x the best peer; {describe(row)}", flush=True)
        if not max(row["errors"].values()) < TOLERANCE[getattr(torch, args.dtype)]:
            raise SystemExit(f"the outputs differ: {row['errors']}")
        rows[name] = row
    for (title, suite), who in itertools.product(zoo.SUITES.items(), (OURS, HANDED_OUT, LOADED)):
        if leads := [lead(row, args.peers, who) for name, row in rows.items() if name in suite]:
            print(f"{title}, {who}: {geomean(leads):.2f}x the best peer, worst {min(leads):.2f}x")
    if args.chart:
        draw(rows, args.peers, args.dtype, args.chart)


if __name__ == "__main__":
    main()
