"""Convolutions in which each lane of a vector takes another tile: an image, or a part of one.

A task transposes its tiles into scratch (a `Box`), multiplies, and transposes back. A cut is its
share of the weight, and a span its share of the tiles in a weight's gradient. A pass is pixels
that meet the same taps. tiles.py has the geometry, and tiling.py chooses the sizes.
"""

import array
import functools
import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from megapick.algorithms.compiled import blocking, contract, hashing, library, shapes, tiles, tiling
from megapick.algorithms.compiled.tiles import ConvAxis, Offsets
from megapick.algorithms.compiled.tiling import Convolution, Tiling
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm, Runner
from megapick.core.caching import cached_property
from megapick.core.operators import sizes, torch_runner
from megapick.core.operators.convolution import known_operands, solved_for
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import packing
from megapick.runtime.prepared import Operand, PreparedCall

_PIXELS_IN_A_PASS = 64  # of a gradient: their features stay in the nearest cache
_MOST_TAPS, _MOST_WINDOW_BYTES = 1 << 10, 2 << 20
_FEW_CHANNELS = _FEW_PIXELS = 64
_FEWEST_PRODUCTS = 1 << 19  # on fewer, to prepare it takes longer than many calls


def _operands(problem: Problem) -> list[Operand]:
    """The source, and then the filter or the features."""
    places = known_operands(problem)
    roles = [role for role in ("image", "features", "filter") if role in places]
    return [
        Operand(places[role], shapes.dense_image(problem.operand(places[role]))) for role in roles
    ]


def _with_three_sides(image: TensorSpec) -> TensorSpec:
    spare = (1,) * (5 - len(image.shape))
    shape, strides = image.shape, image.strides
    return TensorSpec((*shape[:2], *spare, *shape[2:]), (*strides[:2], *spare, *strides[2:]))


def _sum_dtype(problem: Problem) -> torch.dtype:
    return torch.promote_types(problem.dtype, torch.float32)


def _work(problem: Problem) -> Convolution:
    is_gradient, built_for = solved_for(problem) == "filter", library.known_target()
    source, other = (operand.layout for operand in _operands(problem))
    target = other if is_gradient else problem.output
    assert source is not None
    assert target is not None
    lengths = (source.shape[2:], target.shape[2:], problem.weight.shape[2:], *problem.geometry[:3])
    is_transposed = solved_for(problem) == "image"
    sides = [ConvAxis._make((*side, is_transposed)) for side in zip(*lengths, strict=True)]
    return Convolution(
        _with_three_sides(source),
        _with_three_sides(target),
        (*[ConvAxis()] * (3 - len(sides)), *sides),
        problem.geometry.groups,
        is_gradient,
        built_for.lanes * 4 // _sum_dtype(problem).itemsize,
        built_for.lanes * 4,
        contract.Constant.WIDEST_GRADIENT_TILE if is_gradient else built_for.registers // 4,
        blocking.threads_for(problem, sizes.work(problem)),
    )


def _passes(chosen: Tiling) -> Iterator[tuple[Offsets, Offsets, bool]]:
    """Their pixels and taps, and whether they are the first. No sum in the registers grows long."""
    work, taps_at_once = chosen.work, chosen.work.taps_in_a_sum
    for pixels, taps in tiles.pixels_by_taps(work.sides, chosen.tile, chosen.source, chosen.target):
        if work.is_gradient:
            at_once = blocking.block_size(len(pixels), _PIXELS_IN_A_PASS)
            for first in range(0, len(pixels) if taps else 0, at_once):
                yield pixels[first : first + at_once], taps, False
        else:
            # By their places in the filter, so that those left out change no bit.
            parts = itertools.groupby(taps, lambda tap: tap[1] // taps_at_once)
            for index, part in enumerate([list(part) for _, part in parts] or [[]]):
                yield pixels, part, index == 0


def _details(chosen: Tiling) -> tuple[contract.Tiling, bytes]:
    passes, offsets = list[contract.Pass](), Offsets()
    for pixels, taps, is_first in _passes(chosen):
        if is_first or chosen.work.is_gradient:
            first_pixel = len(offsets)
            offsets += pixels
        passes.append(contract.Pass(first_pixel, len(pixels), len(offsets), len(taps), is_first))
        offsets += taps
    boxes = (contract.Box(**box.fields()) for box in (chosen.source, chosen.target))
    channels = (chosen.channels, chosen.work.channels_in_a_subtotal)
    counts = (*channels, chosen.filters, chosen.work.width, len(passes))
    tables = b"".join([*passes, array.array("q", itertools.chain.from_iterable(offsets))])
    return contract.Tiling(*boxes, chosen.tiles, *counts), tables


_tiling = functools.lru_cache(16)(tiling.best_for)


@functools.lru_cache(16)
def _bound(
    name: str, work: Convolution, dtype: torch.dtype, activation: str | None, loaded: object
) -> library.Bound:
    """`loaded` only keys the cache, so that another library is bound anew."""
    chosen = _tiling(work)
    as_products = int(chosen.cycles) * work.threads * work.lanes
    fields = {
        "images": work.source.shape[0],
        "groups": work.groups,
        "channels": work.channels,
        "filters": work.filters,
        "kernel": tuple(side.kernel for side in work.sides),
        "dtype": library.DTYPES.index(dtype),
        "activation": library.ACTIVATIONS.index(activation),
        "threads": work.threads,
        "steals_from": blocking.threads_to_steal_from(work.threads, as_products),
        "groups_at_once": chosen.groups,
        "splits": chosen.spans,
    }
    return library.bind(name.removeprefix("c_"), [fields], *_details(chosen))


class Interleaved(Algorithm):
    name = "c_interleaved"
    ops: tuple[str, ...] = ("conv", "conv_input_grad")
    is_for_any_size = packs_weight = True

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        files = ("interleaving.h", f"{self.name.removeprefix('c_')}.c")
        return version_of(files, (__name__, tiles.__name__, tiling.__name__))

    def supports(self, problem: Problem) -> bool:
        if problem.op not in self.ops or problem.device.kind != "cpu" or library.why_missing():
            return False
        is_double = problem.dtype == torch.float64
        if not (is_double or problem.dtype in library.FLOATS) or len(problem.geometry.stride) > 3:
            return False
        work = _work(problem)
        return (
            work.taps <= _MOST_TAPS
            and work.window_bytes <= _MOST_WINDOW_BYTES
            and max(work.source.strides[0], work.target.strides[0]) < tiles.MOST_ELEMENTS
            and (problem.dtype != torch.float32 or work.is_gradient or work.is_accurate_in_float32)
        )

    def fuses(self, problem: Problem) -> bool:
        return problem.dtype != torch.float64

    def is_promising(self, problem: Problem) -> bool:
        """Where the other kernels' vectors are partly empty, or there is no other kernel."""
        work = _work(problem)
        if problem.dtype == torch.float64:
            return True
        if sizes.work(problem) < _FEWEST_PRODUCTS:
            return False
        has_batch = work.source.shape[0] >= work.lanes
        if problem.in_graph and not (has_batch or problem.geometry.transposed):
            return False  # the graph's layout suits the others
        is_tiny = math.prod(work.source.shape[2:]) <= _FEW_PIXELS
        return min(work.channels, work.filters) < _FEW_CHANNELS or (has_batch and is_tiny)

    def bound(self, problem: Problem) -> library.Bound:
        return _bound(self.name, _work(problem), problem.dtype, problem.activation, library.load())

    def packed_bytes(self, problem: Problem) -> int:
        work = _work(problem)
        filters = work.groups * blocking.round_up(work.filters, work.width)
        return filters * work.channels * work.taps * _sum_dtype(problem).itemsize

    def workspace_bytes(self, problem: Problem) -> int:
        copied = (
            layout
            for place, layout, _ in _operands(problem)
            if layout and not problem.operand(place).has_strides(layout.strides)
        )
        held = self.bound(problem).scratch_bytes + self.packed_bytes(problem)
        return held + problem.nbytes(*copied)

    def prepare(self, problem: Problem) -> Runner:
        work, dtype = _work(problem), _sum_dtype(problem)
        is_transposed = solved_for(problem) == "image"

        def pack(weight: torch.Tensor) -> torch.Tensor:
            weight = weight.to(dtype).flatten(2).unflatten(0, (work.groups, -1))
            weight = weight.transpose(1, 2) if is_transposed else weight
            if spare := -work.filters % work.width:
                weight = F.pad(weight, (0, 0, 0, 0, 0, spare))
            return weight.unflatten(1, (-1, work.width)).transpose(2, 4).contiguous()

        recipe = (self.name, is_transposed, work.groups, work.width)
        nbytes, hasher = self.packed_bytes(problem), hashing.hasher_for(problem)
        source, weight = _operands(problem)
        bias = problem.bias if problem.op == "conv" else None
        inputs = (
            source,
            Operand(weight.place, convert=packing.packer(problem, recipe, pack, nbytes, hasher)),
            bias and Operand(2, TensorSpec.dense(bias.shape)),
            problem.residual and Operand(3, problem.output),
        )
        function, scratch_bytes = self.bound(problem)
        return PreparedCall(
            function, inputs, problem.output, scratch_bytes, problem.dtype, problem.device.location
        )


class InterleavedGradient(Interleaved):
    name, ops = "c_interleaved_gradient", ("conv_weight_grad",)
    packs_weight = False

    def packed_bytes(self, problem: Problem) -> int:
        return 0

    def _spans(self, problem: Problem) -> TensorSpec:
        return TensorSpec.dense((_tiling(_work(problem)).spans, *problem.output.shape))

    def workspace_bytes(self, problem: Problem) -> int:
        spans = self._spans(problem).numel * _sum_dtype(problem).itemsize
        return super().workspace_bytes(problem) + spans

    def spans_call(self, problem: Problem) -> PreparedCall:
        function, scratch_bytes = self.bound(problem)
        inputs, spans = (*_operands(problem), None, None), self._spans(problem)
        return PreparedCall(
            function, inputs, spans, scratch_bytes, _sum_dtype(problem), problem.device.location
        )

    def prepare(self, problem: Problem) -> Runner:
        sum_spans = self.spans_call(problem)
        chosen = _tiling(_work(problem))
        sides = zip(chosen.work.sides, chosen.tile, strict=True)
        is_ragged = any(side.target % size for side, size in sides)

        def run(*operands: torch.Tensor) -> torch.Tensor:
            gradient = sum_spans(*operands).sum(0)
            # The zeros that fill up a last tile would carry a NaN to taps that never meet it.
            if is_ragged and not gradient.sum().isfinite():
                return torch_runner(problem)(*operands)
            return gradient.to(problem.dtype)

        return run
