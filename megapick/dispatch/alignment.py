"""Equal bits for equal values, wherever they lie: MKL and cuBLAS order their sums by address."""

from functools import partial
from typing import Any

import torch

from megapick.core import state
from megapick.core.algorithm import Runner
from megapick.core.device import Device
from megapick.core.problem import TensorSpec
from megapick.errors import warn_once
from megapick.runtime import layouts, packing, torch_internals
from megapick.runtime.devices.cpu import Cpu
from megapick.runtime.prepared import Choice
from megapick.tuning.closeness import same_bits
from megapick.tuning.isolation import isolated

Tensor = torch.Tensor

_FEWEST_OUTPUTS = 256  # with fewer, two orders of summing might agree by chance
_MOST_DRAWS = 8  # to come by that many
_PERIOD = 65537  # of the noise, since copying is quicker than drawing; a prime
_WORTH_A_WARNING = 64 << 20

_REALIGNED_BYTES = state.Slot(int)


def matters(choice: Choice, operands: tuple[Any, ...]) -> bool:
    """Whether the weight's address shows in the bits. Mapped from a file, few are aligned."""
    problem = choice.problem
    if problem.is_integer:
        return False
    if problem.device.kind != "cpu" or problem.output.numel * _MOST_DRAWS < _FEWEST_OUTPUTS:
        return True

    def agree(generator: torch.Generator) -> bool:
        input, weight, bias = (t if t is None else _noise_like(t, generator) for t in operands)
        moved = [layouts.aligned(tensor, problem.device) for tensor in (weight, bias)]
        return same_bits(choice.run(input, weight, bias), choice.run(input, *moved))

    with isolated(problem.device):
        generator = torch.Generator().manual_seed(0)
        return not all(agree(generator) for _ in range(0, _FEWEST_OUTPUTS, problem.output.numel))


def _noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """As misaligned. The caller's values will not do: the verdict serves other weights too."""
    offset = tensor.data_ptr() % Cpu.alignment // tensor.itemsize
    spec = TensorSpec(tuple(tensor.shape), tensor.stride())
    noise = tensor.new_empty(offset + spec.span).as_strided(*spec[:2], offset)
    if not spec.is_contiguous:
        layouts.distinct(noise).uniform_(-1, 1, generator=generator)
        return noise
    first, *rest = noise.view(-1).split(_PERIOD)
    first.uniform_(-1, 1, generator=generator)
    for part in rest:
        part.copy_(first[: len(part)])
    return noise


def with_aligned_gradient(run: Runner, device: Device) -> Runner:
    """A gradient may arrive as a slice of another, as from a concatenation."""

    def align(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(layouts.aligned(g, device) if _has_address(g) else g for g in gradients)

    def run_and_hook(*operands: Any) -> Tensor:
        output = run(*operands)
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(align)
        return output

    return run_and_hook


def _has_address(gradient: object) -> bool:
    return type(gradient) is Tensor and torch_internals.has_storage(gradient)


def around(run: Runner, choice: Choice, are_parameters: tuple[bool, bool]) -> Runner:
    problem, device = choice.problem, choice.problem.device
    copy = partial(layouts.aligned, device=device)

    def copy_weight(weight: Tensor) -> Tensor:
        state.process[_REALIGNED_BYTES] += weight.nbytes
        if state.process[_REALIGNED_BYTES] > _WORTH_A_WARNING:
            why = f"weights are not aligned to {device.alignment} bytes, so equal bits need copies"
            advice = "if they are mapped from a file, clone the weights once"
            warn_once("alignment", f"{why}, which slow every call: {advice}")
        return copy(weight)

    copy_first = copy_weight if are_parameters[0] else copy
    copy_second = copy_weight if are_parameters[1] or problem.has_constant_weight else copy
    # Kept like a packed weight, or whatever is packed from it would be packed on every call.
    kept_copy = packing.packer(problem, "aligned", copy_second, problem.nbytes(problem.weight))

    def align_and_run(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not layouts.is_aligned(weight, device):
            with packing.even_without_room():
                weight = kept_copy(weight)
        if not layouts.is_aligned(input, device):
            input = copy_first(input)
        return run(input, weight, copy(bias))

    return align_and_run
