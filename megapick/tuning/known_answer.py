"""Operands with a known answer, and the check of a candidate against it.

Float64 is computed for a sample of the output channels, at every position. The operands are
built so that each other channel is one of those times a power of two, which is exact. So every
element of the output is checked, for an eighth of the cost of a full reference.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from megapick.core.caching import cached_property
from megapick.core.operators import epilogue, operator_of, torch_runner
from megapick.core.operators.base import PIECE, ChannelAxis
from megapick.core.problem import HALF_DTYPES, Problem, TensorSpec
from megapick.tuning.closeness import distance, largest_error, tolerance
from megapick.tuning.guards import GuardedAllocations, GuardedBuffer
from megapick.tuning.windows import Windows

_FACTORS = (1, -8, 2, -4, -1, 8, -2, 4)  # powers of two, so exact; unlike their neighbours
_FEWEST_SAMPLED_CHANNELS = 16  # a vector's worth, so that swapped lanes show
_OUTPUT_SIZE = 1 / 8  # standard deviation of the sampled channels, and of the bias
_SIZE_FOR_ACTIVATIONS = 3  # the same, where it has to reach the bends of an activation
_LARGEST_INTEGER = 15  # so that float64 holds any sum exactly


class Verdict(NamedTuple):
    complaint: str | None
    error: float | None = None


class _Expectation(NamedTuple):
    actual: torch.Tensor
    expected: torch.Tensor
    size: float  # of such values


class KnownAnswer:
    """Private operands at a problem's real shapes, strides and alignment."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._operator = operator_of(problem)
        self._buffers = [
            spec and GuardedBuffer(spec, problem.dtype_of(index), problem.device.location)
            for index, spec in enumerate(problem.operands)
        ]
        self.operands = [buffer.tensor if buffer else None for buffer in self._buffers]
        self._axis = self._usable_channel_axis()
        self._typical = (
            _OUTPUT_SIZE if problem.activation in (None, "relu") else _SIZE_FOR_ACTIVATIONS
        )
        self._fill()
        self._checksums = [(buffer, buffer.checksum()) for buffer in self._buffers if buffer]
        kept_as = torch.float32 if problem.dtype in (torch.float32, *HALF_DTYPES) else torch.float64
        kept_as = problem.dtype if problem.dtype.is_complex else kept_as
        self._sampled = self._operator.reference(problem, self._sampled_operands(), kept_as)
        self._size = max(self._typical, float(self._sampled.norm()) / self._sampled.numel() ** 0.5)

    def _usable_channel_axis(self) -> ChannelAxis | None:
        axis = self._operator.channel_axis(self._problem)
        return None if axis is None or self._problem.operand(axis.operand).may_overlap else axis

    def _blocks(self) -> Iterator[tuple[int, int, int]]:
        """The start, length and factor of each block of channels. The first is the sample."""
        assert self._axis is not None
        channels = self._problem.output.shape[self._axis.output_axis]
        length = max(_FEWEST_SAMPLED_CHANNELS, math.ceil(channels / len(_FACTORS)))
        for start, factor in zip(range(0, channels, length), _FACTORS, strict=False):
            yield start, min(length, channels - start), factor

    def _fill(self) -> None:
        problem = self._problem
        generator = torch.Generator(problem.device.location).manual_seed(0x5EED)
        for index, buffer in enumerate(self._buffers):
            if buffer is None:
                continue
            target = buffer.elements
            if self._axis is not None and index == self._axis.operand:
                target = self._sampled_operands()[index]
            # Drawn apart, because torch's generator is slow on strided tensors.
            values = target if target.is_contiguous() else target.new_empty(target.shape)
            if not self._operator.draw(problem, index, values, generator):
                self._draw(index, values, generator)
            target.copy_(values)
        if self._axis is not None:
            operand, axis = self.operands[self._axis.operand], self._axis.operand_axis
            assert operand is not None
            for start, length, factor in list(self._blocks())[1:]:
                operand.narrow(axis, start, length).copy_(operand.narrow(axis, 0, length) * factor)

    def _draw(self, index: int, values: torch.Tensor, generator: torch.Generator) -> None:
        """So that the sums of products come out at the typical size, like what is added to them."""
        problem, size = self._problem, self._typical
        if problem.is_integer:
            least = -_LARGEST_INTEGER if problem.dtype.is_signed else 0
            values.random_(least, _LARGEST_INTEGER + 1, generator=generator)
        elif problem.scaling and index == 2:
            scale, shift = values.view(2, -1).uniform_(-1, 1, generator=generator)
            scale += scale.sign() / 2
            shift *= size
        else:
            if index < 2 or problem.is_gradient:
                size = (size**2 / self._operator.reduction_length(problem)) ** 0.25
            values.uniform_(-size * 3**0.5, size * 3**0.5, generator=generator)

    def _sampled_operands(self) -> list[torch.Tensor]:
        operands: list[torch.Tensor] = list(self.operands)  # type: ignore[arg-type]
        if self._axis is not None:
            index, axis, _ = self._axis
            operands[index] = operands[index].narrow(axis, 0, next(self._blocks())[1])
        return operands

    def restore(self) -> bool:
        """Undo any write to the operands or their guard zones, and say whether there was one."""
        if all(torch.equal(buffer.checksum(), before) for buffer, before in self._checksums):
            return False
        for buffer, _ in self._checksums:
            buffer.poison()
        self._fill()
        return True

    @cached_property
    def windows(self) -> Windows:
        return Windows(self._problem, self.operands)

    def keeps_nans(self, call: Callable[[], torch.Tensor]) -> bool:
        """Whether a call has a NaN wherever torch has, which a ReLU by `fmax` has not."""
        assert self._buffers[0] is not None
        input = self._buffers[0].elements
        kept = input.clone() if input.numel() <= PIECE else None
        input.fill_(math.nan)
        try:
            is_nan = call().isnan()
            if is_nan.all():
                return True
            # An output that sees only padding is a number all the same.
            return bool((is_nan | ~torch_runner(self._problem)(*self.operands).isnan()).all())
        finally:
            self._fill() if kept is None else input.copy_(kept)

    def compare(self, output: torch.Tensor, transform: bool) -> Verdict:
        problem = self._problem
        if output.dtype != problem.dtype or output.device != problem.device.location:
            return Verdict(f"returned {output.dtype} on {output.device}")
        storage = output.untyped_storage().data_ptr()
        if any(storage == buffer.bytes.data_ptr() for buffer, _ in self._checksums):
            return Verdict("returned a view of an input")
        return _verdict(self._expectations(output), *tolerance(problem, transform))

    def _expectations(self, output: torch.Tensor) -> Iterator[_Expectation]:
        problem = self._problem
        addends = [
            tensor for tensor in self.operands[3:] if tensor is not None and problem.residual
        ]
        if problem.bias is not None and (bias := self.operands[2]) is not None:
            addends.append(self._operator.broadcast_bias(problem, bias))
        scale = output.new_ones(()).expand(output.shape)
        if problem.scaling and (scaling := self.operands[2]) is not None:
            scale, shift = (self._operator.broadcast_bias(problem, row) for row in scaling)
            addends.append(shift)
        for start, length, factor in self._blocks() if self._axis else [(0, 0, 1)]:
            blocks = (self._block(tensor, start, length) for tensor in (output, scale, *addends))
            sampled = self._block(self._sampled, 0, length)
            for sums, actual, scales, *others in _pieces(sampled, *blocks):
                expected = sums * factor
                if problem.scaling:
                    expected *= scales
                for addend in others:
                    expected += addend
                expected = epilogue.finish(problem, expected, None)
                if problem.is_integer:
                    expected = expected.long().to(problem.dtype).double()  # wraps, as torch does
                yield _Expectation(actual, expected, self._size * abs(factor))

    def _block(self, tensor: torch.Tensor, start: int, length: int) -> torch.Tensor:
        return tensor.narrow(self._axis.output_axis, start, length) if self._axis else tensor


def compare_function(
    run: Callable[..., torch.Tensor],
    by_torch: Callable[..., torch.Tensor],
    operands: Sequence[Any],
    places: Iterable[int],
) -> Verdict:
    """For pointwise kernels, pooling and norms on a CPU. Operands at `places` get new values."""
    operands, buffers, generator = list(operands), [], torch.Generator().manual_seed(0x5EED)
    for place in places:
        like = operands[place]
        spec = TensorSpec(tuple(like.shape), like.stride())
        buffers.append(buffer := GuardedBuffer(spec, like.dtype, like.device))
        if like.is_floating_point():
            buffer.elements.uniform_(-1, 3, generator=generator)
        else:
            buffer.elements.random_(0, 3, generator=generator)
        operands[place] = buffer.tensor
    before = [buffer.checksum() for buffer in buffers]
    with GuardedAllocations() as allocations:
        actual = run(*operands)
    after = [buffer.checksum() for buffer in buffers]
    if not (allocations.guards_are_intact() and all(map(torch.equal, before, after))):
        return Verdict("wrote outside its output")
    expected = by_torch(
        *(t.double() if torch.is_tensor(t) and t.is_floating_point() else t for t in operands)
    )
    allowed = torch.finfo(actual.dtype).eps * (32 if actual.dtype == torch.float32 else 1)
    error = distance(actual, expected)
    # An expression may lose digits by its nature, and then torch's operators lose them too.
    if error <= allowed or error <= 8 * distance(by_torch(*operands), expected):
        return Verdict(None, error)
    return Verdict(f"differs from float64 by {error:.1e}; the tolerance is {allowed:.1e}", error)


def _verdict(expectations: Iterable[_Expectation], relative: float, absolute: float) -> Verdict:
    error = excess = 0.0
    for actual, expected, size in expectations:
        error = max(error, largest_error(actual, expected) / size)
        excess = (
            max(excess, largest_error(actual, expected, relative) / size) if relative else error
        )
    if not math.isfinite(error):
        return Verdict("left outputs unwritten, or not finite")
    if excess > absolute:
        complaint = f"differs from float64 by {error:.1e}; the tolerance is {absolute:.1e}"
        return Verdict(complaint, error)
    return Verdict(None, error)


def _pieces(*alike: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    if alike[0].numel() <= PIECE:
        yield alike
        return
    axis = alike[0].shape.index(max(alike[0].shape))
    for halves in zip(*(tensor.chunk(2, axis) for tensor in alike), strict=True):
        yield from _pieces(*halves)
