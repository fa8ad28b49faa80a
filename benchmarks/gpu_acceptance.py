"""Checks and times the CUDA back end on a real GPU, from a bare checkout, in under 8 minutes.

Each part runs in a process of its own, since one illegal access ruins a CUDA context. A part
that fails or runs out of time keeps the rows it had finished, and the next one starts.
With --device cpu the same parts run on small problems, which tests the script itself.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TOTAL_SECONDS = 460
SKIPPED = 77

# Where each part lives, and the seconds kept for it. An earlier part may borrow a third of them.
PARTS = {
    "candidates": ("checks", 75),
    "streams": ("checks", 25),
    "capture": ("checks", 20),
    "arrays": ("checks", 25),
    "processes": ("checks", 45),
    "tune_kernel": ("checks", 20),
    "host_cost": ("speed", 20),
    "convolutions": ("speed", 85),
    "products": ("speed", 80),
    "reported": ("speed", 50),
    "fixtures": ("fixtures", 15),
    "models": ("models", TOTAL_SECONDS),
}
# Compiling its peers takes a whole run, so it has one to itself: --only models.
USUAL = [name for name in PARTS if name != "models"]


def run_here(args: argparse.Namespace) -> None:
    """The child's side: print each row as it comes."""
    import importlib

    from acceptance.common import Run, Skip

    module = importlib.import_module(f"acceptance.{PARTS[args.part][0]}")
    try:
        for row in getattr(module, args.part)(Run(args.device, args.cases, args.models)):
            print("ROW", json.dumps(row), flush=True)
    except Skip as reason:
        print(reason, file=sys.stderr)
        sys.exit(SKIPPED)


def run_part(name: str, seconds: float, args: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, __file__, "--part", name, "--device", args.device]
    command += ["--models", *args.models] if args.models else []
    command += ["--cases", str(args.cases)] if args.cases else []
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as store:
        environment = os.environ | {"PYTHONPATH": str(HERE.parent), "MEGAPICK_CACHE_DIR": store}
        try:
            done = subprocess.run(command, capture_output=True, timeout=seconds, env=environment)
            status = {0: "passed", SKIPPED: "skipped"}.get(done.returncode, "failed")
            out, err = done.stdout, done.stderr
        except subprocess.TimeoutExpired as expired:
            status, out, err = "timed out", expired.stdout or b"", expired.stderr or b""
    lines = out.decode(errors="replace").split("\n")[:-1]
    rows = [json.loads(line[4:]) for line in lines if line.startswith("ROW ")]
    if status == "passed" and any(row.get("ok") is False for row in rows):
        status = "failed"
    elapsed = round(time.monotonic() - start, 1)
    log = err.decode(errors="replace")[-4000:]
    return {"status": status, "seconds": elapsed, "rows": rows, "log": log}


def summary_of(part: dict[str, Any]) -> str:
    rows = part["rows"]
    if rows and "summary" in rows[-1]:
        return rows[-1]["summary"]
    wrong = sum(row.get("ok") is False for row in rows)
    last_words = part["log"].strip().rpartition("\n")[2] if part["status"] != "passed" else ""
    return f"{len(rows)} rows, {wrong} not ok. {last_words[:150]}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu-acceptance.json"))
    parser.add_argument("--cases", type=Path, help="reported cases; see benchmarks/reported.py")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=USUAL, metavar="PART")
    parser.add_argument("--models", nargs="+", help="for that part, some of those in zoo.py")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        return run_here(args)

    results, deadline = {}, time.monotonic() + TOTAL_SECONDS
    for index, name in enumerate(args.only):
        later = [other for other in args.only[index + 1 :] if args.cases or other != "reported"]
        reserved = sum(PARTS[other][1] for other in later if other in USUAL) * 2 / 3
        part = results[name] = run_part(name, deadline - time.monotonic() - reserved, args)
        args.output.write_text(json.dumps(results, indent=1))
        print(
            f"{name:13}{part['status']:10}{part['seconds']:6.1f} s  {summary_of(part)}", flush=True
        )
    print(f"written to {args.output}")
    sys.exit(any(part["status"] not in ("passed", "skipped") for part in results.values()))


if __name__ == "__main__":
    main()
