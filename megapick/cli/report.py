"""`megapick report`: what the store would choose for each problem, why, and what that gains."""

import argparse
import statistics
from dataclasses import replace
from typing import Any

from megapick.cli.common import count, differences, show, store
from megapick.core import state
from megapick.core.algorithm import plan_name
from megapick.core.trial import EAGER, Trial
from megapick.report import format_gain, format_seconds, format_table
from megapick.runtime.prepared import TOO_SHORT
from megapick.store.entry import Entry
from megapick.store.files import Key
from megapick.tuning import picking


def report(parsed: argparse.Namespace) -> None:
    rows = sorted(
        (_row(*found) for found in store().entries()), key=lambda r: -(r["torch_seconds"] or 0)
    )
    cells = [
        (
            row["problem"] + " (other machine)" * (not row["this_machine"]),
            row["chosen"],
            format_seconds(row["torch_seconds"]),
            format_seconds(row["seconds"]),
            format_gain(row["torch_seconds"], row["seconds"]),
            row["why"],
        )
        for row in rows
    ]
    text = format_table(("problem", "chosen", "torch", "time", "gain", "why"), cells, "<<>>><")
    if gains := [row["gain"] for row in rows if row["gain"]]:
        mean = statistics.geometric_mean(gains)
        text += f"\n{count(len(gains), 'timed problem')}, with a geometric mean of {mean:.2f}x"
    show(parsed, rows, text if rows else "the store is empty")


def _row(key: Key, entry: Entry) -> dict[str, Any]:
    limits, trials = state.current.limits(False), list(map(EAGER.priced, entry.trials.values()))
    baseline = next((trial for trial in trials if trial.is_torch), None)
    is_graph = key.problem.get("op") == "graph"
    is_in_graph = key.problem.get("weights") == "fixed"
    pins = entry.pins.get(replace(limits, reproducible=True).key) or [
        plan for plans in entry.pins.values() for plan in plans
    ]
    winner = None if is_graph else picking.winner(limits.admitted(trials), is_in_graph)
    if pins and (winner is None or replace(limits, reproducible=True).key in entry.pins):
        plan, winner = pins[0], baseline if pins[0] == TOO_SHORT else entry.trials.get(pins[0])
        why = "the stored plan" if is_graph else f"pinned; {_why(winner, baseline, trials)}"
    else:
        plan, why = winner.plan if winner else (), _why(winner, baseline, trials)
    before, after = (trial.seconds if trial else None for trial in (baseline, winner))
    return {
        "problem": key.title,
        "this_machine": not differences(key),
        "threads": _threads(key),
        "chosen": plan_name(plan) if plan else "torch",
        "why": why,
        "torch_seconds": before,
        "seconds": after,
        "gain": before / after if before and after else None,
        "disqualified": {trial.name: trial.reason for trial in trials if trial.is_disqualified},
    }


def _threads(key: Key) -> object:
    flags = key.problem.get("switches")
    return flags.get("threads") if isinstance(flags, dict) else None


def _why(winner: Trial | None, baseline: Trial | None, trials: list[Trial]) -> str:
    if winner is None or not winner.is_verified:
        return "nothing was timed at this size"
    rivals = sum(trial.is_verified for trial in trials) - 1
    if winner.is_torch:
        why = f"not clearly beaten by {count(rivals, 'other')}"
    elif baseline and baseline.is_disqualified:
        why = f"torch is {baseline.status}: {baseline.reason}"
    else:
        why = f"the best of {rivals + 1}"
    unfit = sum(trial.is_disqualified for trial in trials)
    return why + f", {unfit} disqualified" * bool(unfit)
