"""How soon a new process answers. Each time is the median of several processes, taken in turns.

- What `import megapick` adds to `import torch`.
- `mp.load` to the first answer, after imports, against OpenVINO's cached blob.
- `optimize` on a warm store to the first answer, against torch's own trace and lowering of the
  model, with symbolic sizes: `torch.compile` with the back end that compiles nothing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
import torch
from harness import describe_machine, require_close

import megapick as mp

IMPORTING = """
import time, torch
start = time.perf_counter()
import megapick
print(time.perf_counter() - start)
"""
PAIRS = [("load", "OpenVINO"), ("optimize", "torch.compile")]


def set_up(name: str, folder: Path) -> None:
    import zoo

    model, (inputs, *_) = zoo.load(name)
    torch.save((inputs, model(*inputs)), folder / "call.pt")
    peers.export(model, [inputs], folder / "model.onnx")
    peers.openvino(folder / "model.onnx", torch.float32, folder / "blobs")
    fast = mp.optimize(model)
    fast(*inputs)
    mp.save(fast, folder / "model.mp")


def first_answer(name: str, who: str, folder: Path) -> float:
    inputs, expected = torch.load(folder / "call.pt")
    if who == "OpenVINO":
        import openvino  # noqa: F401
    elif who != "load":
        import zoo

        model, _ = zoo.load(name)
    start = time.perf_counter()
    if who == "load":
        function = mp.load(folder / "model.mp")
    elif who == "OpenVINO":
        function = peers.openvino(folder / "model.onnx", torch.float32, folder / "blobs")
    elif who == "optimize":
        function = mp.optimize(model)
    else:
        function = torch.compile(model, backend="aot_eager", dynamic=True)
    output = function(*inputs)
    seconds = time.perf_counter() - start
    require_close(output, expected, 1e-3)
    return seconds


def output_of(*arguments: str, **environment: str) -> float:
    time.sleep(0.15)
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def compare(name: str, rounds: int, folder: str) -> None:
    def child(part: str) -> float:
        return output_of(__file__, "--models", name, "--part", part, MEGAPICK_CACHE_DIR=folder)

    child("set up")
    for ours, theirs in PAIRS:
        times = [(child(ours), child(theirs)) for _ in range(rounds)]
        own, other = map(statistics.median, zip(*times, strict=True))
        ratio = statistics.median(a / b for a, b in times)
        print(f"{name}: {ours} {own:.3f} s, {theirs} {other:.3f} s: {ratio:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["ResNet-50", "MiniLM"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        torch.set_grad_enabled(False)
        mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
        (name,), folder = args.models, Path(os.environ["MEGAPICK_CACHE_DIR"])
        is_set_up = args.part == "set up"
        print(
            json.dumps(set_up(name, folder) if is_set_up else first_answer(name, args.part, folder))
        )
        return
    print(describe_machine())
    added = statistics.median(output_of("-c", IMPORTING) for _ in range(args.rounds))
    print(f"import megapick: {added:.3f} s", flush=True)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, args.rounds, folder)


if __name__ == "__main__":
    main()
