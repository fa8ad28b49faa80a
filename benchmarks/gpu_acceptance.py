"""Checks and times the CUDA back end on a real GPU, from a bare checkout, in under 8 minutes.

Each part runs in a process of its own. After an illegal access, which ruins a CUDA context, a new
process goes on from the same step. A part that runs out of time keeps the rows it had finished.
The last lines say which targets for speed were met; a miss does not change the exit status.
With --device cpu the same parts run on small problems, which tests the script itself.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from acceptance import targets
from acceptance.journal import Journal

HERE = Path(__file__).resolve().parent
TOTAL_SECONDS = 460
LAST_ROW_SECONDS = 10
SKIPPED = 77


class Part(NamedTuple):
    module: str
    seconds: float  # kept for it. An earlier part may borrow a third of them.
    about: str


# The most telling come first.
PARTS = {
    "slow_paths": Part("slow_paths", 80, "calls that users reported as slow, against torch"),
    "replay": Part("models", 35, "ResNet-50 as a CUDA graph, against cudnn.benchmark in one"),
    "fixtures": Part("fixtures", 10, "the libraries' answers, for tests without a GPU to replay"),
    "candidates": Part("checks", 55, "every listed candidate against float64"),
    "host_cost": Part("speed", 10, "the smallest calls, against torch"),
    "convolutions": Part("speed", 70, "ResNet-50's layers, against cudnn.benchmark"),
    "products": Part("speed", 40, "transformer layers, against torch and TunableOp"),
    "attention": Part("speed", 15, "against the back end that torch picks"),
    "routing": Part("training", 25, "an unedited training step: its losses and its time"),
    "capture": Part("checks", 15, "forward and backward under a graph capture"),
    "autocast": Part("checks", 10, "the same under autocast"),
    "training": Part("training", 35, "a converted model's step, against cudnn.benchmark"),
    "streams": Part("checks", 10, "threads on side streams"),
    "processes": Part("checks", 25, "equal bits across processes, and no timing on a second start"),
    "arrays": Part("checks", 15, "CuPy arrays"),
    "tune_kernel": Part("checks", 10, "examples/tune_cuda_kernel.py"),
    "reported": Part("slow_paths", 40, "the CUDA rows of --cases"),
    "models": Part("models", TOTAL_SECONDS, "optimize against Inductor; only if named by --only"),
}
# Compiling its peers takes a whole run, so it has one to itself: --only models.
USUAL = [name for name in PARTS if name != "models"]


def run_here(args: argparse.Namespace) -> None:
    """The child's side: print each row as it comes."""
    import importlib

    from acceptance.common import Run, Skip

    module = importlib.import_module(f"acceptance.{PARTS[args.part].module}")
    try:
        run = Run(args.device, args.cases, args.models, args.until)
        for row in getattr(module, args.part)(run):
            print("ROW", json.dumps(row), flush=True)
    except Skip as reason:
        print(reason, file=sys.stderr)
        sys.exit(SKIPPED)


def run_child(command: list[str], store: str, seconds: float) -> tuple[str, list[Any], str]:
    """Its status, its rows, and the end of its log."""
    search_path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "MEGAPICK_CACHE_DIR": store}
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, env=environment)
        status = {0: "passed", SKIPPED: "skipped"}.get(done.returncode, "failed")
        out, err = done.stdout, done.stderr
    except subprocess.TimeoutExpired as expired:
        status, out, err = "timed out", expired.stdout or b"", expired.stderr or b""
    lines = out.decode(errors="replace").split("\n")[:-1]
    rows = [json.loads(line[4:]) for line in lines if line.startswith("ROW ")]
    return status, rows, err.decode(errors="replace")[-4000:]


def run_part(command: list[str], seconds: float) -> dict[str, Any]:
    start, rows, restarts = time.monotonic(), [], []
    with tempfile.TemporaryDirectory() as store:
        while True:
            status, more, log = run_child(command, store, start + seconds - time.monotonic())
            rows += more
            if status != "failed" or not (crashed_step := Journal(Path(store)).blame()):
                break
            restarts.append({"in": crashed_step, "log": log[-1000:]})
    if status == "passed" and any(row.get("ok") is False for row in rows):
        status = "failed"
    elapsed = round(time.monotonic() - start, 1)
    return {"status": status, "seconds": elapsed, "rows": rows, "restarts": restarts, "log": log}


def summary_of(part: dict[str, Any]) -> list[str]:
    rows, speedups = part["rows"], defaultdict(list)
    wrong = [row for row in rows if row.get("ok") is False]
    lines = [f"{len(rows)} rows, {len(wrong)} not ok, {len(part['restarts'])} restarts"]
    for row in rows:
        for who, speedup in row.get("speed-ups", {}).items():
            speedups[f"{row['group']}, {who}"].append(speedup)
    for name, values in speedups.items():
        lines.append(f"{name}: {statistics.geometric_mean(values):.3f}x, worst {min(values):.2f}x")
    if rejected := sum(len(row.get("rejected neighbours", ())) for row in rows):
        lines.append(f"{rejected} unlisted neighbours were rejected, which is no failure")
    if left := sum(row.get("not reached", 0) for row in rows):
        lines.append(f"{left} rows were not reached; --only gives a part all the time")
    lines += [json.dumps(row)[:400] for row in wrong[:3]]
    logs = [restart["log"] for restart in part["restarts"][:3]]
    logs += [part["log"]] * (part["status"] != "passed" and not wrong)
    return lines + [log.strip().rpartition("\n")[2][:300] for log in logs]


def main() -> None:
    parts = (f"  {name:14}{part.about}" for name, part in PARTS.items())
    aims = (f"  {name:14}{gain}x, as a geometric mean" for name, gain in targets.TARGETS.items())
    epilog = ["parts:", *parts, "targets:", *aims, f"  and no row under {targets.FLOOR}x"]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(epilog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu-acceptance.json"))
    parser.add_argument("--cases", type=Path, help="reported cases; see benchmarks/reported.py")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=USUAL, metavar="PART")
    parser.add_argument("--models", nargs="+", help="for that part, some of those in zoo.py")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="for all parts")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--until", type=float, default=math.inf, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        return run_here(args)

    results, deadline = {}, time.monotonic() + args.seconds
    for index, name in enumerate(args.only):
        later = [other for other in args.only[index + 1 :] if args.cases or other != "reported"]
        reserved = sum(PARTS[other].seconds for other in later if other in USUAL) * 2 / 3
        reserved *= min(1, args.seconds / sum(PARTS[other].seconds for other in args.only))
        left = deadline - time.monotonic()
        share = left * PARTS[name].seconds / sum(PARTS[other].seconds for other in (name, *later))
        until = min(args.until, time.time() + min(share, left - reserved - LAST_ROW_SECONDS))
        command = [sys.executable, __file__, *sys.argv[1:], "--part", name, "--until", str(until)]
        part = results[name] = run_part(command, left - reserved)
        args.output.write_text(json.dumps(results, indent=1))
        summary = "\n    ".join(summary_of(part))
        print(f"{name:13}{part['status']:10}{part['seconds']:6.1f} s  {summary}", flush=True)
    rows = [row for part in results.values() for row in part["rows"]]
    title = "targets" if args.device == "cuda" else "targets, which say nothing on a CPU"
    print(title, *targets.verdicts(rows), sep="\n    ")
    print(f"written to {args.output}")
    sys.exit(any(part["status"] not in ("passed", "skipped") for part in results.values()))


if __name__ == "__main__":
    main()
