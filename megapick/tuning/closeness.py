"""How far numbers are from the right ones, and how far they may be. Every check compares here."""

import math

import torch

from megapick.core.operators import OPERATORS
from megapick.core.problem import HALF_DTYPES, Problem


def errors(actual: torch.Tensor, expected: torch.Tensor, relative: float = 0.0) -> torch.Tensor:
    """Each distance, less `relative` times the expected value.

    Equal infinities, and two NaNs, are 0 apart. Anything else is infinitely far from them.
    """
    if not (is_continuous(actual) or is_continuous(expected)):
        return torch.where(actual == expected, 0.0, math.inf)
    wide = torch.promote_types(torch.result_type(actual, expected), torch.float32)
    distance = (actual - expected.to(wide)).abs()
    if relative:
        distance.sub_(expected.abs(), alpha=relative)
    if distance.numel() and not distance.max().isfinite():
        is_same = (actual == expected) | (actual.isnan() & expected.isnan())
        distance.nan_to_num_(math.inf, math.inf).masked_fill_(is_same, 0)
    return distance


def largest_error(actual: torch.Tensor, expected: torch.Tensor, relative: float = 0.0) -> float:
    return float(errors(actual, expected, relative).max())


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """As a share of the largest expected value; for integers, the share that differs."""
    if actual.shape != expected.shape or not expected.numel():
        return 0.0 if actual.shape == expected.shape else math.inf
    if not is_continuous(expected):
        return float((actual != expected).sum()) / expected.numel()
    error, size = largest_error(actual, expected), float(expected.abs().nan_to_num(0, 0, 0).max())
    return error and (error / size if size else math.inf)


def is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def tolerance(problem: Problem, transform: bool) -> tuple[float, float]:
    """The error allowed: a share of each value, plus a share of the size of the values."""
    if problem.is_integer:
        return 0.0, 0.0
    accumulator = torch.float64 if problem.dtype.to_real() == torch.float64 else torch.float32
    length = OPERATORS[problem.op].reduction_length(problem)
    # Rounding errors in a sum grow like a random walk.
    summation = torch.finfo(accumulator).eps * (32 + 6 * math.sqrt(length))
    if transform:
        summation *= 8
    if problem.dtype in HALF_DTYPES:
        # torch rounds again after the bias and, on a GPU, between the parts of a split sum.
        roundings = 3 if problem.device.kind == "cpu" else 6
        eps = torch.finfo(problem.dtype).eps
        if problem.flags.precision == "float16":
            summation += 2 * eps * math.sqrt(length)
        return eps, summation + roundings * eps
    allowed = "bf16" if problem.precision == "bfloat16" else problem.flags.precision
    narrowing = {"tf32": 8 * 2.0**-10, "bf16": 4 * 2.0**-7}.get(allowed, 0.0)
    return 0.0, summation + narrowing


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_complex() and second.is_complex():
        return same_bits(torch.view_as_real(first), torch.view_as_real(second))
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(bits), second.view(bits))
