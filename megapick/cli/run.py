"""`megapick run`: a whole program under routing."""

import argparse
import atexit
import importlib.util
import os
import runpy
import sys
from functools import partial
from typing import Any

from megapick import api, strategy
from megapick.cli.common import parse_strategy
from megapick.core.state import counters
from megapick.dispatch import routing
from megapick.report import format_seconds


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a Python program with its convolutions and products tuned",
        usage="megapick run [--strategy STRATEGY] (script.py | -m module) [argument ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--strategy",
        type=parse_strategy,
        help=f"such as PROFILE_REPRODUCIBLE (default: ${strategy.VARIABLE}, or else PROFILE)",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")
    parser.set_defaults(command=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, parsed: argparse.Namespace) -> None:
    program = parsed.program[1:] if parsed.program[:1] == ["--"] else parsed.program
    if not program:
        parser.error("name a script, or a module after -m")
    target = program[0]
    # As Python itself sets them.
    sys.argv = program
    sys.path[0] = os.getcwd() if parsed.is_module else os.path.dirname(os.path.realpath(target))
    if parsed.is_module and not importlib.util.find_spec(target.partition(".")[0] or "?"):
        parser.error(f"there is no module named {target!r}")
    if not parsed.is_module and not os.path.exists(target):
        parser.error(f"there is no file {target!r}")

    if parsed.strategy or not os.environ.get(strategy.VARIABLE, "").strip():
        api.set_execution_strategy(parsed.strategy or "PROFILE")
    routing.enable()
    # At exit, so that it comes after the program's threads, and after its traceback.
    atexit.register(_print_summary, os.getpid())
    if parsed.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def _print_summary(process: int) -> None:
    if os.getpid() == process:
        print(
            f"megapick: saved about {format_seconds(counters.seconds_saved)} in operators, "
            f"spent {format_seconds(counters.tuning_seconds)} tuning "
            f"({counters.problems_profiled} problems tuned, {counters.store_hits} from the store)",
            file=sys.stderr,
        )
