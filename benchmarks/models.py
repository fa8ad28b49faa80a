"""Whole models: `optimize` against eager torch, Inductor with freezing and ONNX Runtime.

Each model has a process of its own, in which all four take turns on the same threads. Two more
processes then time a second start, of `optimize` and of Inductor, each with its cache warm.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peers
import torch
import zoo
from harness import Contender, describe_machine, geomean, interleaved, relative_error

import megapick as mp

PEERS = {"Inductor": peers.inductor, "ONNX Runtime": peers.onnx_runtime}


@contextlib.contextmanager
def after_a_pause() -> Iterator[None]:
    """The last contender's threads spin for a while, and would take the cores from the next."""
    time.sleep(0.15)
    yield


def ours(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> peers.Call:
    with mp.execution_strategy("PROFILE_REPRODUCIBLE"):
        optimized = mp.optimize(model, inputs)
    return lambda: optimized(*inputs)


def race(name: str, args: argparse.Namespace) -> dict[str, Any]:
    model, inputs = zoo.load(name)
    calls = {"eager": lambda: model(*inputs), "megapick": ours(model, inputs)}
    row: dict[str, Any] = {"tuning seconds": mp.stats().tuning_seconds}
    calls |= {peer: PEERS[peer](model, inputs) for peer in args.peers}
    row["errors"] = {who: relative_error(call(), model(*inputs)) for who, call in calls.items()}
    contenders = {who: Contender(call, after_a_pause) for who, call in calls.items()}
    timings = interleaved(contenders, args.rounds, turn_seconds=0.15)
    row["eager seconds"] = timings["eager"].seconds
    return row | {"speedups": {who: timing.speedup for who, timing in timings.items()}}


def second_start(name: str, who: str) -> float:
    model, inputs = zoo.load(name)
    start = time.perf_counter()
    (PEERS | {"megapick": ours})[who](model, inputs)()
    assert mp.stats().problems_profiled == 0
    return time.perf_counter() - start


def measure(name: str, args: argparse.Namespace, folder: str) -> dict[str, Any]:
    def child(part: str) -> Any:
        caches = {"MEGAPICK_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        command = [sys.executable, *sys.argv, "--models", name, "--part", part]
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    row = child("race")
    if "Inductor" in args.peers:
        row["second start"] = {who: child(who) for who in ("megapick", "Inductor")}
    return row


def draw(rows: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    colours = {"megapick": "#0b6bcb", "Inductor": "#9aa5b1", "ONNX Runtime": "#52606d"}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "megapick", "font.size": 9}
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    for index, (who, colour) in enumerate(colours.items()):
        speedups = [row["speedups"].get(who, 0) for row in rows.values()]
        places = [place + 0.28 * (index - 1) for place in range(len(rows))]
        bars = axes.bar(places, speedups, 0.26, color=colour, label=who)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xticks(range(len(rows)), [name.replace(", ", "\n") for name in rows])
    axes.set_ylabel("speed-up over eager torch")
    axes.set_title(f"Inference in float32: {describe_machine()}", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(zoo.MODELS), help="or torchvision's")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--cache", help="a folder for both caches; by default each starts cold")
    parser.add_argument("--chart", type=Path, help="an .svg file to draw the speed-ups in")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.part:
        (name,) = args.models
        print(
            json.dumps(race(name, args) if args.part == "race" else second_start(name, args.part))
        )
        return

    print(describe_machine())
    rows = {}
    for name in args.models:
        with tempfile.TemporaryDirectory() as cold:
            row = rows[name] = measure(name, args, args.cache or cold)
        words = [f"{who} {gain:.2f}x" for who, gain in row["speedups"].items() if who != "eager"]
        words += [f"error {row['errors']['megapick']:.1e}", f"tuning {row['tuning seconds']:.0f} s"]
        words += [f"restart of {who} {s:.1f} s" for who, s in row.get("second start", {}).items()]
        print(f"{name}: eager {row['eager seconds'] * 1e3:.0f} ms, {', '.join(words)}", flush=True)
        if not max(row["errors"].values()) < 1e-4:
            raise SystemExit(f"the outputs differ: {row['errors']}")
    for peer in args.peers:
        gains = [row["speedups"]["megapick"] / row["speedups"][peer] for row in rows.values()]
        print(f"against {peer}: geomean {geomean(gains):.2f}x, worst {min(gains):.2f}x")
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
