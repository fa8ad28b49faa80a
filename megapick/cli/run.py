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

from megapick import api, enabling, profiling, strategy
from megapick.cli.common import count
from megapick.core import state
from megapick.core.state import counters
from megapick.report import format_seconds

_TUNING_SHARE = 0.05


def run(parsed: argparse.Namespace) -> None:
    program = _prepare(parsed)
    _at_exit(partial(_print_summary, parsed.optimize))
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
    if parsed.precision and not parsed.optimize:
        parsed.refuse("--precision needs --optimize")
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
    if state.current.settings.tuning_share is None:
        api.configure(tuning_share=_TUNING_SHARE)
    enabling.enable(optimize=parsed.optimize, precision=parsed.precision)
    if parsed.is_module:
        return partial(runpy.run_module, target, run_name="__main__", alter_sys=True)
    return partial(runpy.run_path, target, run_name="__main__")


def _print_summary(may_optimize: bool) -> None:
    if workload := state.current.settings.record:
        print(f"megapick: the problems that are not tuned yet are in {workload}", file=sys.stderr)
        return
    verb = "saved" if counters.seconds_saved >= 0 else "lost"
    saved = f"{verb} about {format_seconds(abs(counters.seconds_saved))} in operators"
    if models := counters.models_optimized:
        more = counters.seconds_saved_by_optimize
        verb = "saved" if more >= 0 else "lost"
        saved += f", {verb} {format_seconds(abs(more))} by optimizing {count(models, 'model')}"
    elif may_optimize:
        saved += ", met no model that ran long enough to be optimized"
    tuned = count(counters.problems_profiled, "problem")
    problems = f"{tuned} tuned, {counters.store_hits} from the store"
    if waiting := counters.problems_waiting:
        problems += f", {waiting} left to a longer run or to megapick tune"
    basis = "Savings are estimated from each choice's measured lead over torch"
    if counters.seconds_not_compared:
        basis += f"; {format_seconds(counters.seconds_not_compared)} of calls had nothing to go by"
    tuning = f"spent {format_seconds(counters.tuning_seconds)} tuning ({problems})"
    print(f"megapick: {saved}, {tuning}. {basis}.", file=sys.stderr)
