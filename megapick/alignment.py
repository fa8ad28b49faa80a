"""Equal bits for equal values, wherever they lie: MKL and cuBLAS order their sums by address."""

from functools import partial
from typing import Any

import torch

from megapick import layouts, packing
from megapick.algorithm import Runner
from megapick.choice import Choice
from megapick.errors import warn_once
from megapick.tuning.isolation import isolated
from megapick.tuning.verify import same_bits

Tensor = torch.Tensor

_FEWEST_OUTPUTS = 256  # with fewer, two orders of summing might agree by chance
_WORTH_A_WARNING = 64 << 20

_copied_bytes = 0


def matters(choice: Choice, operands: tuple[Any, ...]) -> bool:
    """Whether the weight's address shows in the bits. Mapped from a file, few are aligned."""
    problem, (input, weight, bias) = choice.problem, operands
    if problem.device.kind != "cpu":
        return True
    if not problem.dtype.is_floating_point:
        return False
    if problem.output.numel < _FEWEST_OUTPUTS:
        return True
    with isolated(problem.device):
        if 2 * weight.count_nonzero() < weight.numel():  # zeros sum alike in any order
            return True
        noise, calls = layouts.exact_copy(input), choice.calls
        layouts.distinct(noise).uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
        moved = [layouts.aligned(tensor, problem.device) for tensor in (weight, bias)]
        is_same = same_bits(choice.run(noise, weight, bias), choice.run(noise, *moved))
    choice.calls = calls
    return not is_same


def around(run: Runner, choice: Choice) -> Runner:
    problem, device = choice.problem, choice.problem.device
    copy = partial(layouts.aligned, device=device)

    def copy_weight(weight: Tensor) -> Tensor:
        global _copied_bytes
        _copied_bytes += weight.nbytes * problem.has_constant_weight
        if _copied_bytes > _WORTH_A_WARNING:
            why = f"weights are not aligned to {device.alignment} bytes, so equal bits need copies"
            warn_once("alignment", f"{why}, which slow every call: clone the weights once")
        return copy(weight)

    # Kept like a packed weight, or whatever is packed from it would be packed on every call.
    kept_copy = packing.packer(problem, "aligned", copy_weight, problem.nbytes(problem.weight))

    def align_and_run(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not layouts.is_aligned(weight, device):
            with packing.even_without_room():
                weight = kept_copy(weight)
        return run(copy(input), weight, copy(bias))

    return align_and_run
