"""`megapick explain`: every candidate for one problem, given by flags."""

import argparse
import os
from typing import Any

from megapick import offline, strategy, workload
from megapick.cli.common import show
from megapick.cli.grammar import SIZES
from megapick.core import state
from megapick.errors import FileError
from megapick.report import Report
from megapick.selection import selector
from megapick.store.fields import FieldError
from megapick.strategy import Strategy

_FIELDS = (*SIZES, "op", "groups", "bias", "activation", "layout", "dtype", "device", "threads")


def explain(parsed: argparse.Namespace) -> None:
    try:
        job = workload.parse({n: v for n in _FIELDS if (v := getattr(parsed, n)) is not None})
    except FieldError as error:
        name = error.field.partition(".")[0].replace("_", "-")
        complaint = (
            "does not apply to this operator"
            if "is unknown" in error.complaint
            else error.complaint
        )
        raise FileError(f"{'--' * (name != 'op')}{name}: {complaint}") from None
    if parsed.strategy or not os.environ.get(strategy.VARIABLE, "").strip():
        state.set_strategy(parsed.strategy or Strategy.PROFILE)
    epoch = state.current
    with offline.instantiated(job) as problem:
        if Strategy.PROFILE in epoch.strategy and epoch.settings.on_miss == "tune":
            reproducible = selector.wants_reproducible(epoch, problem.device)
            selector.check_names(epoch.limits(reproducible))
            report = offline.tune(problem, [epoch.limits(reproducible)]).report
        else:
            report = selector.select(problem, epoch).report
    show(parsed, as_data(report), repr(report))


def as_data(report: Report) -> dict[str, Any]:
    fields = ("name", "status", "seconds", "error", "workspace_bytes", "reason")
    return {
        "problem": str(report.problem),
        "chosen": report.chosen,
        "why": report.why,
        "trials": [{name: getattr(trial, name) for name in fields} for trial in report.trials],
    }
