"""A candidate's first two runs: is it right, and does it repeat its bits?"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from megapick.core.algorithm import TORCH
from megapick.core.device import Timer
from megapick.core.operators import attention
from megapick.core.operators.base import PIECE
from megapick.core.problem import Problem
from megapick.core.trial import POSTPONED, Status, Trial
from megapick.errors import (
    DeviceLostError,
    is_out_of_memory,
    is_passing,
    logger,
    reraise_if_fatal,
    summarise,
    warn_once,
)
from megapick.runtime import prepared, registry
from megapick.runtime.c_compiler import CompilerFault
from megapick.tuning import brief, row_invariance, windows
from megapick.tuning.closeness import same_bits
from megapick.tuning.guards import GuardedAllocations, checksum
from megapick.tuning.known_answer import KnownAnswer, Verdict
from megapick.tuning.picking import ROUGH_NOISE

Call = Callable[[], torch.Tensor]

STRAYED = "changed its inputs, or wrote beside them"

_SMALL_WORKSPACE = 64 << 20  # for less, the free memory is not asked for
# Faults of the hardware, and of the caller's own kernels, such as an index out of range.
_FAULTS_OF_OTHERS = re.compile(r"\b(ECC|NVLink)\b|busy or unavailable|shutting down|side assert")


class UnexpectedLayout(Exception):
    """torch's output is not laid out as predicted, so no other algorithm can stand in for it."""


def after_exception(problem: Problem, trial: Trial, error: Exception) -> Trial:
    """The verdict on a candidate that raised. If it took the GPU with it, that is raised."""
    reraise_if_fatal(error)
    try:
        problem.device.raise_if_lost()
    except DeviceLostError as lost:
        raise _blaming(problem, trial, summarise(lost.__cause__ or lost)) from error
    if is_passing(error):
        if not isinstance(error, CompilerFault):  # which has had its warning
            warn_once(
                ("postponed", trial.plan[0].source),
                f"{trial.name} is tried later: {summarise(error)}",
            )
        return trial.disqualified("untried", POSTPONED + summarise(error))
    status: Status = "out_of_memory" if is_out_of_memory(error) else "failed"
    return trial.disqualified(status, summarise(error))


def _blaming(problem: Problem, trial: Trial, cause: str) -> DeviceLostError:
    summary = (
        f"{problem.device} became unusable while {trial.name} was tried on {problem}: {cause}."
    )
    if _FAULTS_OF_OTHERS.search(cause):
        return DeviceLostError(f"{summary} Restart the process.")
    advice = f"Restart the process with MEGAPICK_DENY='{trial.name}'."
    error = DeviceLostError(f"{summary} {advice}")
    reason = f"left the GPU unusable: {cause}"
    error.crashed_trial = trial.disqualified("failed", reason)
    return error


def verify(
    problem: Problem,
    trial: Trial,
    answer: KnownAnswer,
    timer: Timer,
    most_seconds: float = math.inf,
) -> tuple[Trial, Call | None]:
    """Verify a candidate, and return it with a rough time and a call to time it by.

    There is no call if it is unfit, or if it takes over `most_seconds`: it then stays untried.
    """
    # Logged first: a kernel that crashes leaves no other trace of its name.
    logger.debug("trying %s on %s", trial.name, problem)
    trial = Trial(trial.plan, trial.attributes, trial.workspace_bytes)
    try:
        _check_memory(problem, trial)
        run = prepared.build(problem, trial.plan)
        call: Call | None
        trial, call = _run_twice(
            problem, trial, answer, timer, lambda: run(*answer.operands), most_seconds
        )
        if call and windows.applies(problem, trial):
            is_suspect = _may_transform(problem, trial) or registry.runs_users_code(trial.plan)
            trial = replace(trial, keeps_windows=True)
            if complaint := answer.windows.complaint(trial.plan, run, is_suspect):
                trial, call = _wrong(trial, complaint), None
        if call and row_invariance.is_tile(problem):
            trial = replace(trial, row_invariant=row_invariance.holds(run, answer.operands))
        if call and problem.in_graph and problem.residual:
            call = _overwriting(problem, trial, answer) or call
        has_strayed = answer.restore()  # this waits for the GPU, so a late error shows here
    except UnexpectedLayout:
        raise
    except Exception as error:
        reraise_if_fatal(error)
        trial, call = after_exception(problem, trial, error), None
        has_strayed = answer.restore()
    if has_strayed:
        return _wrong(trial, STRAYED), None
    return trial, call


def _overwriting(problem: Problem, trial: Trial, answer: KnownAnswer) -> Call | None:
    """The call as a graph makes it, where the residual is seldom needed again."""
    run, residual = prepared.build_overwriting(problem, trial.plan), answer.operands[3]
    if run is None or residual is None:
        return None
    call = partial(run, *answer.operands[:3], residual.clone())
    call()  # packs the weight
    return call


def _check_memory(problem: Problem, trial: Trial) -> None:
    if trial.workspace_bytes > _SMALL_WORKSPACE:
        free = problem.device.free_bytes()
        if free is not None and trial.workspace_bytes > free:
            raise MemoryError(f"needs {trial.workspace_bytes} bytes, and {free} are free")


def _wrong(trial: Trial, reason: str) -> Trial:
    return trial.disqualified("wrong", reason)


def _may_transform(problem: Problem, trial: Trial) -> bool:
    """torch lets cuDNN pick Winograd or FFT, and does not say when."""
    is_cudnns = problem.device.kind == "cuda" and problem.is_conv
    return trial.attributes.transform or (is_cudnns and trial.plan[-1].name == TORCH)


def _run_twice(
    problem: Problem, trial: Trial, answer: KnownAnswer, timer: Timer, call: Call, most: float
) -> tuple[Trial, Call | None]:
    allocations = GuardedAllocations()

    def guarded_call() -> torch.Tensor:
        with allocations:
            return call()

    def compare(output: torch.Tensor) -> Verdict:
        if trial.is_torch and problem.mask and problem.device.kind == "cuda":
            # Where torch hands attention to cuDNN, it may mask by a finite number.
            output = attention.without_blind_queries(output, answer.operands[3])
        return answer.compare(output, _may_transform(problem, trial))

    # Only a bound: it may load a kernel, compile, or run `cudnn.benchmark`'s own search.
    first, longest = timer.once(guarded_call)
    if trial.is_torch and not problem.output.has_strides(first.stride()):
        raise UnexpectedLayout(f"torch gave strides {first.stride()}")
    if not allocations.guards_are_intact():
        return _wrong(trial, "wrote outside its output or workspace"), None
    verdict = compare(first) if longest <= most else None
    if verdict and verdict.complaint:
        return _wrong(replace(trial, error=verdict.error), verdict.complaint), None
    # A large result is let go, unless it may be a user's own buffer, which must then be found out.
    held = first if registry.runs_users_code(trial.plan) or first.numel() <= PIECE else None
    bits = checksum(first) if held is None else held
    del first

    second, seconds = timer.once(call)
    if held is not None and second.data_ptr() == held.data_ptr():
        return _wrong(trial, "returns the same buffer on every call"), None
    repeats_bits = torch.equal(checksum(second), bits) if held is None else same_bits(held, second)
    if verdict is None:
        if seconds > most and not timer.was_disturbed:
            return replace(trial, reason=brief.FAR_BEHIND), None
        if not repeats_bits:  # so the second result cannot stand for the first
            return replace(trial, reason=brief.LEFT_OUT), None
        verdict = compare(second)
    trial = replace(trial, error=verdict.error)
    if verdict.complaint:
        return _wrong(trial, verdict.complaint), None
    if not repeats_bits and (complaint := compare(second).complaint):
        return _wrong(trial, f"on its second run, {complaint}"), None
    del second
    if problem.activation and not trial.is_torch:
        trial = replace(trial, keeps_nans=answer.keeps_nans(call))
    rough = replace(trial, seconds=seconds, loop_seconds=seconds, noise=ROUGH_NOISE, samples=0)
    return replace(rough, status="ok", repeats_bits=repeats_bits), call
