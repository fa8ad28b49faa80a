"""How much memory a search takes: with the caller's own operands, three times torch's call."""

from megapick.core.algorithm import TORCH
from megapick.core.problem import Problem
from megapick.core.trial import Limits, Trial

TOO_LARGE = "would take over three times torch's memory; workspace_limit admits it"

_LEAST_ALLOWANCE = 256 << 20  # so that a small problem's candidates all fit
_NEGLIGIBLE = 16 << 20  # for less, asking the system for its free memory is not worth it
_LARGEST_PACKED_FORM = 12  # Winograd's, in weights, where most of its pieces are zeros


def _operand_bytes(problem: Problem) -> int:
    counts = (min(spec.numel, spec.span) for spec in problem.operands if spec)
    return sum(counts) * problem.dtype.itemsize


def _needed(problem: Problem) -> int:
    """Private operands, an output, and the known answer, which is at least in float32."""
    answer = problem.output.numel * max(4, problem.dtype.itemsize)
    return _operand_bytes(problem) + problem.nbytes(problem.output) + answer


def shortage(problem: Problem) -> str | None:
    """Why not even torch's operator can be tried now."""
    needed = _needed(problem)
    free = problem.device.free_bytes() if needed > _NEGLIGIBLE else None
    if free is None or needed <= free:
        return None
    return f"tuning it needs {needed >> 20} MiB, and {free >> 20} MiB are free"


def allowance(problem: Problem) -> int:
    """For the candidates' workspaces and packed weights, at any one time."""
    torchs = _operand_bytes(problem) + problem.nbytes(problem.output)
    return max(_LEAST_ALLOWANCE, 3 * torchs - _operand_bytes(problem) - _needed(problem))


def is_too_large(problem: Problem, limits: Limits, trial: Trial) -> bool:
    is_asked_for = limits.workspace_limit is not None or limits.is_forced(trial)
    # Inside a rewrite, torch may reorder the copies once more for oneDNN, and declares nothing.
    copies = 2 if problem.device.kind == "cpu" and trial.plan[-1].name == TORCH else 1
    is_packed = trial.workspace_bytes <= held_by(problem, trial)
    needed = trial.workspace_bytes * (1 if is_packed else copies)
    return needed > allowance(problem) and not is_asked_for


def held_by(problem: Problem, trial: Trial) -> int:
    """Between its calls."""
    packed = _LARGEST_PACKED_FORM * problem.nbytes(problem.weight) * problem.has_constant_weight
    return min(packed, trial.workspace_bytes)
