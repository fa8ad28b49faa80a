"""Seeing what runs, and why."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from megapick.core import state
from megapick.core.algorithm import TORCH
from megapick.core.state import counters
from megapick.dispatch import lookup
from megapick.report import ModelReport, Report, Stats


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call one of megapick's functions or layers, and report on the algorithm that it ran.

    The current strategy applies: under PROFILE a new problem is tuned first, by a full search.
    """
    before, state.thread.is_explaining = state.thread.is_explaining, True
    try:
        with lookup.listening() as heard:
            function(*args, **kwargs)
    finally:
        state.thread.is_explaining = before
    choices = {choice for thread, choice in heard if thread == threading.get_ident()}
    if len(choices) > 1:
        raise ValueError(f"this call met {len(choices)} problems: use explain_model")
    if not choices:
        return Report(None, TORCH, "the call did not reach megapick, or was passed on untouched")
    return choices.pop().report


def explain_model(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ModelReport:
    """Call a converted model, or any function, and report on every problem met meanwhile."""
    with lookup.listening() as heard:
        model(*args, **kwargs)
    calls = Counter(choice for _, choice in heard)
    return ModelReport(tuple(choice.report for choice in calls), tuple(calls.values()))


def stats() -> Stats:
    return Stats(
        len(state.current.choices),
        counters.problems_profiled,
        counters.store_hits,
        counters.tuning_seconds,
    )
