"""The work of elementwise.c: fused pointwise operators on strided tensors, or a copy of one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from megapick.algorithms.compiled import blocking, contract, library
from megapick.algorithms.compiled.contract import Constant, Operation
from megapick.core.operators.epilogue import ACTIVATIONS
from megapick.core.problem import TensorSpec

DTYPES = (torch.float32, torch.bfloat16)
READ_DTYPES = (*DTYPES, torch.int64)  # which it converts, as positions are
MOST_INPUTS = Constant.MOST_INPUTS

_LONGEST_PROGRAM = 128
_ELEMENTS_PER_TASK = 1 << 13
_ELEMENTS_PER_THREAD = 1 << 13
_WIDEST_TRANSPOSED_PATCH = 128


class Instruction(NamedTuple):
    """The contract's, as a value that can be compared and saved."""

    operation: int
    first: int = 0
    second: int = 0
    number: float = 0.0


_BY_TORCH: dict[int, Callable[..., torch.Tensor]] = {
    Operation.ADD: torch.add,
    Operation.SUBTRACT: torch.sub,
    Operation.MULTIPLY: torch.mul,
    Operation.DIVIDE: torch.div,
    Operation.MAXIMUM: torch.maximum,
    Operation.MINIMUM: torch.minimum,
    Operation.MAGNITUDE: torch.abs,
    Operation.ROOT: torch.sqrt,
    Operation.EXP: torch.exp,
    Operation.SIGMOID: torch.sigmoid,
    Operation.TANH: torch.tanh,
    Operation.SINE: torch.sin,
    Operation.COSINE: torch.cos,
}


def by_torch(program: Sequence[Instruction], inputs: list[torch.Tensor]) -> torch.Tensor:
    """For a shape that the kernel does not take, and to verify it by."""
    values = list(inputs)
    for operation, first, second, number in program:
        if operation == Operation.NUMBER:
            values.append(inputs[0].new_full((), number))
        elif operation == Operation.ACTIVATION:
            values.append(ACTIVATIONS[str(library.ACTIVATIONS[second])](values[first].clone()))
        else:
            operands = (first, second) if operation <= Operation.MINIMUM else (first,)
            values.append(_BY_TORCH[operation](*(values[place] for place in operands)))
    return values[-1] if program else values[0].clone()


def is_valid(program: Sequence[Instruction], inputs: int) -> bool:
    """Whether each instruction reads only the values before it."""
    for known, (operation, first, second, _) in enumerate(program, start=inputs):
        seconds = (
            range(3, len(library.ACTIVATIONS))
            if operation == Operation.ACTIVATION
            else range(known)
        )
        if (
            operation not in range(len(Operation))
            or first not in range(known)
            or second not in seconds
        ):
            return False
    return 0 < inputs <= MOST_INPUTS and len(program) <= _LONGEST_PROGRAM


def threads_for(elements: int, threads: int) -> int:
    return max(1, min(threads, elements // _ELEMENTS_PER_THREAD))


@functools.lru_cache(256)
def bind(
    program: tuple[Instruction, ...],
    specs: tuple[TensorSpec, ...],
    dtypes: tuple[torch.dtype, ...],
    threads: int,
    target: object,
    out_start: int = 0,
) -> library.Bound | None:
    """None if the axes are too many. The output comes last.

    Kept for each target.
    """
    axes, lanes = _axes(specs), library.known_target().lanes
    if len(axes) > Constant.AXES:
        return None
    axes = [(1,) + (0,) * len(specs)] * (Constant.AXES - len(axes)) + axes
    width = axes[-1][0]
    vectors = min(Constant.CHUNK, math.ceil(width / lanes))
    rows, across = Constant.CHUNK // vectors, min(width, _ELEMENTS_PER_TASK)
    for input in range(1, len(specs)):
        along = [axis for axis in axes[:-1] if axis[input] == 1]
        if axes[-1][input] > 1 and along:
            axes.remove(along[0])
            axes.insert(-1, along[0])
            rows, vectors, across = lanes, 1, min(width, _WIDEST_TRANSPOSED_PATCH)
            break
    sizes, *strides = zip(*axes, strict=True)
    down = blocking.round_up(max(1, _ELEMENTS_PER_TASK // across), rows)
    fields = {
        "out_start": out_start,
        "patch_height": down,
        "patch_width": across,
        "threads": threads_for(math.prod(sizes), threads),
    }
    unused, kinds = MOST_INPUTS + 1 - len(specs), list(map(library.DTYPES.index, dtypes))
    details = contract.Pointwise(
        size=sizes,
        step=(*strides[:-1], *[()] * unused, strides[-1]),
        dtype=(*kinds[:-1], *[0] * unused, kinds[-1]),
        inputs=len(specs) - 1,
        instructions=len(program),
        chunk_rows=rows,
        chunk_vectors=vectors,
    )
    instructions = (contract.Instruction(*instruction) for instruction in program)
    return library.bind("elementwise", [fields], details, *instructions)


def _axes(specs: tuple[TensorSpec, ...]) -> list[tuple[int, ...]]:
    """The length of each, and every tensor's step along it. Neighbours merge where they can."""
    output = specs[-1]
    axes: list[tuple[int, ...]] = []
    for axis in output.order:
        length, back = output.shape[axis], axis - len(output.shape)
        if length == 1:
            continue
        strides = [
            s.strides[back] if len(s.shape) >= -back and s.shape[back] > 1 else 0 for s in specs
        ]
        if axes and list(axes[-1][1:]) == [step * length for step in strides]:
            length *= axes.pop()[0]
        axes.append((length, *strides))
    is_dense = bool(axes) and axes[-1][-1] == 1
    return axes if is_dense else [*axes, (1,) + (0,) * len(specs)]
