"""A candidate's pilot runs, on small pieces of a large problem.

A running kernel cannot be stopped, and some are hundreds of times slower than the leader.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from megapick.core.device import Timer
from megapick.core.operators import convolution, sizes
from megapick.core.problem import Problem, TensorSpec
from megapick.core.trial import Trial
from megapick.errors import reraise_if_fatal
from megapick.runtime import layouts, prepared, registry
from megapick.tuning import brief
from megapick.tuning.verify import after_exception

HOPELESS = "slower on a small piece than the leader is on the whole"

Shape = tuple[int, ...]

_GROWTH = 8  # of the work, from one piece to the next
_HARMLESS_SECONDS = 5e-3  # of the leader's. Hundreds of times this is still within the budget.
# On less, a candidate takes other paths than on the whole.
_FEWEST_ROWS, _LEAST_SIDE, _FEWEST_WINDOWS, _FEWEST_PRODUCTS = 16, 64, 4, 1 << 16


def is_hopeless(
    problem: Problem,
    trial: Trial,
    pieces: list[Problem],
    operands: Sequence[Any],
    timer: Timer,
    leading_seconds: float,
) -> bool:
    if trial.attributes.shape_specific:
        return False
    most_seconds = brief.far_behind(leading_seconds)
    try:
        for piece in pieces:
            plan = registry.for_other_sizes(problem, trial.plan)
            if plan is None:
                return False
            call = partial(prepared.build(piece, plan), *_sliced_operands(piece, operands))
            # The first call may pack a weight, or load a kernel.
            if timer.once(call)[1] > most_seconds and timer.once(call)[1] > most_seconds:
                return True
    except Exception as error:  # it need not take other sizes
        reraise_if_fatal(error)
        after_exception(problem, trial, error)
    return False


def pieces(problem: Problem, leading_seconds: float) -> list[Problem]:
    """The smallest first."""
    found, last = list[Problem](), problem
    piece = problem if problem.is_product and not problem.is_narrow else None
    seconds_per_multiply = leading_seconds / sizes.work(problem)
    while piece and sizes.work(last) * seconds_per_multiply > _HARMLESS_SECONDS:
        piece = _halved(piece)
        if piece and sizes.work(piece) * _GROWTH <= sizes.work(last):
            found.insert(0, last := piece)
    return found


def _sliced_operands(piece: Problem, operands: Sequence[Any]) -> list[Any]:
    fit, corners = layouts.fitter(piece), list(operands)
    for index, spec in enumerate(piece.operands):
        if spec and spec.shape != operands[index].shape:
            corners[index] = fit(operands[index][tuple(map(slice, spec.shape))], spec)
    return corners


def _halved(problem: Problem) -> Problem | None:
    shapes = _halved_convolution(problem) if problem.is_conv else _halved_product(problem)
    if shapes is None or sizes.work(problem) < 2 * _FEWEST_PRODUCTS:
        return None
    specs = [
        TensorSpec.in_order(shape, spec.order) if spec and shape != spec.shape else spec
        for spec, shape in zip(problem.operands, shapes, strict=False)
    ]
    return sizes.like(problem, specs)


def _halved_convolution(problem: Problem) -> list[Shape] | None:
    """The operands' shapes with half of the batch, or else of the longest side."""
    image, weight = list(problem.input.shape), problem.weight.shape
    axis = 0 if image[0] > 1 else image.index(max(image[2:]), 2)
    image[axis] //= 2
    result = convolution.output_shape(image, weight, problem.geometry)
    if axis and min(image[axis], result[axis]) < _FEWEST_WINDOWS * weight[axis]:
        return None
    if problem.is_gradient:
        return [result, tuple(image), weight]
    per_channel = problem.bias or problem.scaling
    return [tuple(image), weight, per_channel.shape if per_channel else (), result]


def _halved_product(problem: Problem) -> list[Shape] | None:
    """The weight stays whole while it can, since how it fits the caches decides much."""
    shapes = [spec.shape if spec else () for spec in problem.operands]
    if min(map(len, shapes[:2])) < 2:
        return None
    last_two = ["mk", "nk" if problem.is_linear else "kn", "mn", "mn"]
    lengths = _by_name(problem.output.shape, "mn") | {"k": shapes[0][-1]}
    least = {"m": _FEWEST_ROWS, "k": _LEAST_SIDE, "n": _LEAST_SIDE}
    long = [name for name, length in lengths.items() if length >= 2 * least.get(name, 1)]
    if not long:
        return None
    axis = max(long, key=lambda name: (name not in ("k", "n"), lengths[name]))
    lengths[axis] //= 2
    return [
        tuple(min(length, lengths[name]) for name, length in _by_name(shape, names).items())
        for shape, names in zip(shapes, last_two, strict=False)
    ]


def _by_name(shape: Shape, last_two: str) -> dict[str, int]:
    """The batch axes are numbered from the right, as they are broadcast."""
    names = [*map(str, range(len(shape), 2, -1)), *last_two]
    return dict(zip(names[len(names) - len(shape) :], shape, strict=True))
