"""From the times of a run's calls to what they gained over torch, and what would gain more."""

import functools
import time
from collections.abc import Callable, Iterator

import torch

from megapick.algorithms.compiled import hashing
from megapick.algorithms.compiled.kernel import Kernel
from megapick.core import state
from megapick.core.algorithm import TORCH
from megapick.core.operators import torch_runner
from megapick.core.problem import Problem
from megapick.errors import suppress
from megapick.profiling.summary import Advice, CallReport, RunReport
from megapick.report import GraphReport, Report
from megapick.runtime import packing, prepared, registry
from megapick.runtime.observation import OPTIMIZING, Tally, Untuned
from megapick.strategy import Strategy
from megapick.tuning import memory
from megapick.tuning.isolation import isolated

_SHARE_FOR_COMPARING, _LEAST_SECONDS_FOR_COMPARING = 0.1, 1.0
_ROUNDS = 3
_LEAST_SHARE_FOR_ADVICE, _MOST_ADVICE = 0.03, 2


def fill(report: RunReport, tallies: list[Tally]) -> None:
    search_seconds = report.tuning_seconds
    report.tuning_seconds += sum(one.seconds for one in tallies if one.subject is OPTIMIZING)
    tallies = [one for one in tallies if one.subject is not OPTIMIZING]
    tallies.sort(key=lambda tally: -tally.seconds)
    allowed = max(_SHARE_FOR_COMPARING * report.seconds, _LEAST_SECONDS_FOR_COMPARING)
    deadline = time.monotonic() + allowed
    report.operators = [_row(tally, deadline) for tally in tallies]
    advice = sorted(_advice(report, tallies, search_seconds), key=lambda one: -one.seconds)
    least = _LEAST_SHARE_FOR_ADVICE * report.seconds
    report.advice = [one for one in advice if one.seconds >= least][:_MOST_ADVICE]


def _row(tally: Tally, deadline: float) -> CallReport:
    subject, gain, why = tally.subject, None, None
    if isinstance(subject, Untuned):
        problem, chosen, why = subject.operator, TORCH, subject.why
    elif isinstance(subject, GraphReport):
        problem, chosen = subject.title, subject.chosen
        gain = _ratio(subject.seconds_before, subject.seconds)
        why = None if chosen == "optimized" else subject.why
    else:
        problem, chosen = str(subject.problem), subject.chosen
        gain = _ratio(subject.torch_seconds, subject.seconds)
        if chosen == TORCH:
            why = "nothing beats torch" if subject.seconds else subject.why
            why = "nothing beats torch at its other sizes" if why.startswith("reused") else why
        elif gain is None and time.monotonic() < deadline:
            gain = _measured_gain(subject)
    torch_seconds = tally.seconds if why else gain and gain * tally.seconds
    return CallReport(
        problem, list(tally.layers), tally.calls, chosen, tally.seconds, torch_seconds, why
    )


def _ratio(before: float | None, after: float | None) -> float | None:
    return before / after if before and after else None


def _measured_gain(report: Report) -> float | None:
    """For a choice that no race has timed at this size. None if there is no room for one."""
    problem = report.problem
    plan = next((trial.plan for trial in report.trials if trial.name == report.chosen), None)
    if problem is None or plan is None or memory.shortage(problem):
        return None
    with suppress(Exception), state.tuning_lock, isolated(problem.device):
        operands = _operands(problem)
        runners = torch_runner(problem), prepared.build(problem, plan)
        times: list[list[float]] = [[], []]
        for _ in range(_ROUNDS):
            for run, own in zip(runners, times, strict=True):
                start = problem.device.now()
                run(*operands)
                problem.device.synchronize()
                own.append(problem.device.now() - start)
        return _ratio(*map(min, times))
    return None


def _operands(problem: Problem) -> list[torch.Tensor | None]:
    location, operands = problem.device.location, list[torch.Tensor | None]()
    for index, spec in enumerate(problem.operands):
        ones = spec and torch.ones(spec.span, dtype=problem.dtype_of(index), device=location)
        operands.append(spec and ones.as_strided(spec.shape, spec.strides))  # type: ignore[union-attr]
    return operands


def _advice(report: RunReport, tallies: list[Tally], search_seconds: float) -> Iterator[Advice]:
    reports = [(t.subject, t.calls) for t in tallies if isinstance(t.subject, Report)]
    problems = [one.problem for one, _ in reports if one.problem]
    if not tallies:
        yield Advice("routing", "no call reached megapick: use routing or convert", report.seconds)
    elif problems and Strategy.PROFILE not in state.current.strategy:
        text = 'HEURISTIC times nothing: set the strategy "PROFILE"'
        yield Advice("PROFILE", text, report.untuned_seconds)
    text = "a second run finds these results stored; `megapick tune` stores them ahead of the first"
    yield Advice("tune ahead", text, search_seconds)
    text = "frozen_weights=True skips the check that packed weights are unchanged"
    yield Advice("frozen_weights", text, sum(calls * _hashing(one) for one, calls in reports))
    is_training = any(
        one.is_gradient or (one.is_linear and not one.has_constant_weight) for one in problems
    )
    may_optimize = not (is_training or state.counters.models_optimized)
    if may_optimize and any(t.layers and isinstance(t.subject, Report) for t in tallies):
        text = "optimize fuses what lies between the layers of a model, and takes Python out"
        # No more than the layers' own time, since the rest may be outside any model.
        in_layers = report.tuned_seconds + report.untuned_seconds
        yield Advice("optimize", text, min(report.other_seconds, in_layers))


def _hashing(report: Report) -> float:
    """The seconds that one call spends on the hash of its weight."""
    problem, sources = report.problem, registry.all_sources()
    if problem is None or problem.weights != "hashed" or report.chosen == TORCH:
        return 0.0
    name = report.chosen.partition(">")[0].partition(":")[0]
    source = next((one for one in sources if one.name == name and one.packed_bytes(problem)), None)
    if source is None:
        return 0.0
    hasher = (
        hashing.hasher_for(problem) if isinstance(source, Kernel) else packing.hash_on_one_thread
    )
    return problem.nbytes(problem.weight) * _seconds_to_hash_a_byte(hasher)


@functools.cache
def _seconds_to_hash_a_byte(hash_weight: Callable[[torch.Tensor], bytes]) -> float:
    data = torch.ones(32 << 20, dtype=torch.uint8, device="cpu")
    start = time.perf_counter()
    hash_weight(data)
    return (time.perf_counter() - start) / len(data)
