"""Seeing what runs, and why."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from megapick.core import state
from megapick.core.algorithm import TORCH
from megapick.core.state import counters
from megapick.dispatch import call_cache
from megapick.dispatch.call_cache import Heard
from megapick.dispatch.routing import routing
from megapick.report import ModelReport, Report, Stats
from megapick.runtime import torch_internals
from megapick.selection.winner import CHOICES

_NOT_SEEN = (
    "it ran no convolution, product or attention that megapick sees; "
    "LSTMs are fused, and an optimized model has a report of its own"
)
_IF_ROUTED = "torch's own call gets this only under routing, or after convert"


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Make a call of one convolution or product, and report on the algorithm that it ran.

    `function` is a function or a layer, megapick's or torch's own. torch's is routed for this call.
    The current strategy applies: under PROFILE a new problem is tuned first, by a full search.
    If the call goes to torch untouched, the report's `why` gives the reason.

    >>> print(mp.explain(torch.nn.functional.conv2d, x, w, padding=1))
    """
    with call_cache.explaining():
        heard, is_routed_now = _listen_to(function, args, kwargs)
    heard = [call for call in heard if call.is_own]
    choices = {call.choice for call in heard if call.choice}
    # Of a block with one product, that is what is asked about, and not its BatchNorm.
    choices = {choice for choice in choices if choice.problem.is_product} or choices
    if len(choices) > 1:
        raise ValueError(f"this call met {len(choices)} problems: use explain_model")
    if not choices:
        reasons = dict.fromkeys(call.why_not_covered or "" for call in heard)
        return Report(None, TORCH, "; ".join(reasons) or _NOT_SEEN)
    report = choices.pop().report
    return replace(report, why=f"{report.why}; {_IF_ROUTED}") if is_routed_now else report


def explain_model(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ModelReport:
    """Call a model, or any function, and report on every problem met meanwhile.

    A model that does not use megapick is routed for this call, to show what it would gain.

    >>> print(mp.explain_model(model, x))
    """
    heard, _ = _listen_to(model, args, kwargs)
    calls = Counter(call.choice for call in heard if call.choice)
    return ModelReport(tuple(choice.report for choice in calls), tuple(calls.values()))


def _listen_to(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[Heard], bool]:
    """The calls that megapick gets, and whether it gets them only because it is asked now."""
    is_routed = state.routing.is_enabled or torch_internals.is_thread_routed()
    must_route = not is_routed and not _uses_megapick(function)
    with call_cache.listening() as heard, routing() if must_route else nullcontext():
        function(*args, **kwargs)
    direct = [call for call in heard if not call.is_routed or call.routing_blocks > 1]
    if must_route and direct:
        return direct, False
    return heard, must_route


def _uses_megapick(function: object) -> bool:
    parts = function.modules() if isinstance(function, torch.nn.Module) else [function]
    owners = (type(part) if isinstance(part, torch.nn.Module) else part for part in parts)
    return any(str(getattr(owner, "__module__", "")).startswith("megapick.") for owner in owners)


def stats() -> Stats:
    """How much this process has tuned, and how many choices it holds."""
    return Stats(
        len(state.current.caches[CHOICES]),
        counters.problems_profiled,
        counters.store_hits,
        counters.tuning_seconds,
    )
