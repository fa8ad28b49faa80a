"""`megapick run` and `megapick profile`: a whole program under routing."""

import argparse
import atexit
import contextlib
import importlib.util
import json
import os
import runpy
import sys
from collections.abc import Callable
from functools import partial

from megapick import api, profiling, strategy
from megapick.core.state import counters
from megapick.dispatch import routing
from megapick.report import format_seconds


def run(parsed: argparse.Namespace) -> None:
    program = _prepare(parsed)
    _at_exit(_print_summary)
    program()


def profile(parsed: argparse.Namespace) -> None:
    program, scope = _prepare(parsed), contextlib.ExitStack()
    report = scope.enter_context(profiling.profile())

    def finish() -> None:
        scope.close()
        if parsed.json:
            # The program may have left a line open, or replaced the stream.
            print(f"\n{json.dumps(report.as_data())}", file=sys.__stdout__)
        else:
            sys.stdout.flush()
            print(report, file=sys.stderr)

    _at_exit(finish)
    program()


def _at_exit(function: Callable[[], None]) -> None:
    """So that it comes after the program's threads and its traceback, and not in a forked child."""
    process = os.getpid()
    atexit.register(lambda: function() if os.getpid() == process else None)


def _prepare(parsed: argparse.Namespace) -> Callable[[], object]:
    program = parsed.program[1:] if parsed.program[:1] == ["--"] else parsed.program
    if not program:
        parsed.refuse("name a script, or a module after -m")
    target = program[0]
    # As Python itself sets them.
    sys.argv = program
    sys.path[0] = os.getcwd() if parsed.is_module else os.path.dirname(os.path.realpath(target))
    if parsed.is_module and not importlib.util.find_spec(target.partition(".")[0] or "?"):
        parsed.refuse(f"there is no module named {target!r}")
    if not parsed.is_module and not os.path.exists(target):
        parsed.refuse(f"there is no file {target!r}")

    if parsed.strategy or not os.environ.get(strategy.VARIABLE, "").strip():
        api.set_execution_strategy(parsed.strategy or "PROFILE")
    routing.enable()
    if parsed.is_module:
        return partial(runpy.run_module, target, run_name="__main__", alter_sys=True)
    return partial(runpy.run_path, target, run_name="__main__")


def _print_summary() -> None:
    print(
        f"megapick: saved about {format_seconds(counters.seconds_saved)} in operators, "
        f"spent {format_seconds(counters.tuning_seconds)} tuning "
        f"({counters.problems_profiled} problems tuned, {counters.store_hits} from the store)",
        file=sys.stderr,
    )
