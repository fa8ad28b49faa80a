"""Between tensors and their specs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from megapick.core.device import Device
from megapick.core.problem import FULL_ALIGNMENT, Problem, TensorSpec
from megapick.runtime import torch_internals

_BEYOND_ANY_OFFSET = 1 << 42  # most addresses are, which spares a hit two calls of torch


def alignment_of(tensor: torch.Tensor) -> int:
    address = tensor.data_ptr() | FULL_ALIGNMENT
    return address & -address


def is_aligned(tensor: torch.Tensor | None, device: Device) -> bool:
    return tensor is None or not tensor.data_ptr() % device.alignment


def aligned(tensor: Any, device: Device) -> Any:
    return tensor if is_aligned(tensor, device) else _Moved.apply(tensor)


class _Moved(torch.autograd.Function):
    """Autograd would misjudge the writes to an expanded copy."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return exact_copy(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients


def exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides. Gaps are not written to, so they take no memory on a CPU."""
    return copy_into(tensor.new_empty_strided(tensor.shape, tensor.stride()), tensor)


def copies(leaves: Sequence[Any]) -> list[Any]:
    """Of the tensors among these. One that is there twice is copied once."""
    tensors = (leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor))
    made = (
        exact_copy(t) if t.layout is torch.strided and not t.is_nested else t.clone()
        for t in tensors
    )
    by_id = dict(zip((id(x) for x in leaves if isinstance(x, torch.Tensor)), made, strict=True))
    return [by_id.get(id(leaf), leaf) for leaf in leaves]


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`copy_`, which refuses a target that is expanded."""
    distinct(target).copy_(source[_firsts(target)])
    return target


def distinct(tensor: torch.Tensor) -> torch.Tensor:
    """A view without the repetitions of an expanded tensor."""
    return tensor[_firsts(tensor)]


def _firsts(tensor: torch.Tensor) -> tuple[slice, ...]:
    return tuple(slice(None if step else 1) for step in tensor.stride())


def address_of(tensor: torch.Tensor) -> int:
    """For code that follows the pointer. torch lets a tensor outlive its storage, as FSDP does."""
    address = tensor.data_ptr()  # with no storage, just the offset
    if address < _BEYOND_ANY_OFFSET and address <= tensor.storage_offset() * tensor.itemsize:
        raise RuntimeError("the tensor's storage has been freed")
    return address


def spec_of(tensor: torch.Tensor, device: Device) -> TensorSpec:
    alignment = FULL_ALIGNMENT if device.kind == "cpu" else alignment_of(tensor)
    return TensorSpec(tuple(tensor.shape), tensor.stride(), alignment)


def allocate(problem: Problem, spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(
        spec.shape, spec.strides, dtype=problem.dtype, device=problem.device.location
    )


def laid_out(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """The tensor with exactly these strides, copied only if it has to be."""
    strides = tensor.stride()
    if strides == spec.strides:
        return tensor
    if spec.has_strides(strides):
        return tensor.as_strided(spec.shape, spec.strides)
    copy = torch.empty_strided(spec.shape, spec.strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)


def as_output(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """An algorithm's result as the caller expects it."""
    if tensor.shape != spec.shape:
        raise ValueError(f"the result has shape {tuple(tensor.shape)}, not {spec.shape}")
    tensor = laid_out(tensor, spec)
    # Autograd refuses to track in-place changes to a view that was made behind its back.
    return tensor if torch_internals.base_of(tensor) is None else tensor.detach()


def fitter(problem: Problem) -> Callable[[torch.Tensor, TensorSpec], torch.Tensor]:
    """Makes a tensor into exactly the operand that a spec describes."""
    check_alignment = problem.device.kind != "cpu"
    dtypes = (problem.dtype, *problem.operand_dtypes) if problem.is_narrow else (problem.dtype,)

    def fit(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        if tensor.shape != spec.shape or tensor.dtype not in dtypes:
            raise ValueError(f"an operand of {problem} is {tensor.dtype} {tuple(tensor.shape)}")
        if check_alignment and alignment_of(tensor) < spec.alignment:
            return allocate(problem, spec).copy_(tensor)
        return laid_out(tensor, spec)

    return fit
