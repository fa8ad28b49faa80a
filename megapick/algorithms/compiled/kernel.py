"""What the library's kernels share: from a problem to a candidate, and to a prepared call."""

import functools
import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from megapick.algorithms.compiled import blocking, hashing, library, shapes
from megapick.algorithms.compiled.contract import Stage
from megapick.algorithms.compiled.shapes import Conv, Lowered
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm, Attributes, Source, Step
from megapick.core.caching import cached_property
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import layouts, packing
from megapick.runtime.devices import host_memory
from megapick.runtime.prepared import CCall, Operand, PreparedCall, Resize

Operands = tuple[Operand | None, ...]

_OTHER_BLOCKS = (50, 200)


class Knobs(NamedTuple):
    """Neither changes a bit of the result."""

    blocks: int = 100  # their size, in percent of the usual
    compiled: int = 0  # 1 to build the kernel with this problem's sizes as constants


@functools.lru_cache(64)
def _knobs_of(step: Step) -> Knobs:
    stored = json.loads(step.config)
    knobs = Knobs(**{name: int(stored[name]) for name in Knobs._fields if name in stored})
    if not 0 < knobs.blocks <= 1600:
        raise ValueError(f"{step.name} has a knob out of range")
    return knobs


class Kernel(Source):
    """A function of the library. Its name there lacks the ``c_``."""

    files: tuple[str, ...]
    packer: str | None = None  # the library's function that packs the weight
    modules: tuple[str, ...] = (__name__, shapes.__name__, blocking.__name__)
    transform = False
    has_blocks = True
    writes_with_gaps = False
    writes_once = False  # each output of a phase, after it has read that residual
    # For bands.c: it finds its input only by `row_start`, takes a negative padding, and needs no
    # more scratch for fewer rows.
    runs_in_bands = False
    is_for_any_size = takes_scaling = True

    @abstractmethod
    def covers(self, problem: Problem, lowered: Lowered) -> bool: ...

    @abstractmethod
    def divide(self, conv: Conv, threads: int, scale: float) -> dict[str, int]:
        """The `Arguments` that divide the work, and any others that it sets itself.

        `scale` is the size of a block, over the usual one.
        """

    def phases(self, conv: Conv, fields: dict[str, int], is_compiled: bool) -> list[dict[str, int]]:
        """The arguments of each phase, if it does parts of its work in phases of their own.

        A kernel can be compiled for one size only with a single phase.
        """
        return [fields]

    def lower(self, problem: Problem) -> Lowered | None:
        return shapes.lower(problem)

    def lowered(self, problem: Problem) -> Lowered:
        """For a problem that it supports."""
        lowered = self.lower(problem)
        assert lowered is not None
        return lowered

    def own_fields(self, problem: Problem) -> dict[str, int]:
        """The `Arguments` that follow neither from a `Conv` nor from the division."""
        return {}

    def packed_floats(self, conv: Conv) -> int:
        return library.packed_floats(self.packer, conv._asdict()) if self.packer else 0

    def for_packer(self, problem: Problem, weight: torch.Tensor) -> torch.Tensor:
        return weight

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return version_of(self.files, (type(self).__module__, *self.modules))

    def supports(self, problem: Problem) -> bool:
        if problem.device.kind != "cpu" or problem.dtype not in library.FLOATS:
            return False
        lowered = self.lower(problem)
        return bool(lowered and self.covers(problem, lowered) and not library.why_missing())

    def fuses(self, problem: Problem) -> bool:
        return True

    def algorithms(self, problem: Problem) -> Iterable[Algorithm]:
        return [Configured(self, Knobs())] if self.is_promising(problem) else []

    def rebuild(self, problem: Problem, step: Step) -> Algorithm:
        return Configured(self, _knobs_of(step))

    def neighbours(self, problem: Problem, step: Step) -> Iterator[Algorithm]:
        knobs = _knobs_of(step)
        compiled = Configured(self, knobs._replace(compiled=1))
        if len(compiled.arguments(problem)) == 1:
            yield compiled
        if self.has_blocks and not knobs.compiled:
            yield from (Configured(self, Knobs(blocks)) for blocks in _OTHER_BLOCKS)

    def weight_operand(self, problem: Problem, phases: list[library.Fields]) -> Operand:
        lowered = self.lowered(problem)
        assert self.packer is not None
        once = [fields for fields in phases if fields.get("stage", 0) <= Stage.PREPARING]
        pack_in_c, nbytes = library.bind(self.packer, once).function, self.packed_bytes(problem)

        def pack(weight: torch.Tensor) -> torch.Tensor:
            weight = self.for_packer(problem, weight)
            packed = weight.new_empty(nbytes, dtype=torch.uint8)
            host_memory.prefer_huge_pages(packed)
            pack_in_c(0, layouts.address_of(weight), 0, 0, packed.data_ptr(), 0)
            return packed

        # After `for_packer`, only this tells a square weight from its transpose.
        way = problem.op == "matmul" and problem.params
        recipe = (self.packer, way, *(conv.packed_by for conv in lowered.convs))
        kept = packing.packer(problem, recipe, pack, nbytes, hashing.hasher_for(problem))
        return Operand(lowered.operands[1], convert=kept)

    def packed_bytes(self, problem: Problem) -> int:
        return 4 * sum(map(self.packed_floats, self.lowered(problem).convs))


class Configured(Algorithm):
    def __init__(self, kernel: Kernel, knobs: Knobs) -> None:
        words = [f"blocks{knobs.blocks}"] * (knobs.blocks != 100) + ["compiled"] * knobs.compiled
        self.name = f"{kernel.name}:{'_'.join(words) or 'any_size'}"
        self._kernel, self._knobs = kernel, knobs

    @property
    def step(self) -> Step:
        kernel = self._kernel
        return Step(kernel.name, kernel.version, self.name, json.dumps(self._knobs._asdict()))

    def supports(self, problem: Problem) -> bool:
        return self._kernel.supports(problem)

    def attributes(self, problem: Problem) -> Attributes:
        is_compiled = bool(self._knobs.compiled)
        return Attributes(
            transform=self._kernel.transform,
            compiled=is_compiled,
            shape_specific=is_compiled,
            on_request=is_compiled,
        )

    def arguments(self, problem: Problem) -> list[library.Fields]:
        return _arguments(self._kernel, self._knobs, problem, library.target())

    def bound(self, problem: Problem) -> library.Bound:
        return library.bind(self._kernel.name.removeprefix("c_"), self.arguments(problem))

    def workspace_bytes(self, problem: Problem) -> int:
        lowered = self._kernel.lowered(problem)
        is_copied = not problem.operand(lowered.operands[0]).has_strides(lowered.input.strides)
        copy = problem.nbytes(lowered.input) if is_copied else 0
        return self.bound(problem).scratch_bytes + self._kernel.packed_bytes(problem) + copy

    def prepare(self, problem: Problem) -> PreparedCall:
        third = problem.operands[2] if problem.op in ("conv", "matmul") else None
        constants = (
            self._kernel.weight_operand(problem, self.arguments(problem)),
            third and Operand(2, TensorSpec.dense(third.shape)),
            problem.residual and Operand(3, problem.output),
        )
        # Which part of a transposed filter a phase reads can depend on the size.
        is_simple = not self._knobs.compiled and (problem.op == "matmul" or is_forward(problem))
        resize = functools.partial(self._resized, problem, constants) if is_simple else None
        return self._call(problem, constants, resize)

    def _resized(self, like: Problem, constants: Operands, problem: Problem) -> PreparedCall | None:
        kernel, lowered = self._kernel, self._kernel.lower(problem)
        if not lowered or problem.operands[1:] != like.operands[1:]:
            return None
        is_fit = kernel.covers(problem, lowered) and kernel.is_promising(problem)
        return self._call(problem, constants) if is_fit else None

    def _call(
        self, problem: Problem, constants: Operands, resize: Resize | None = None
    ) -> PreparedCall:
        kernel, (function, scratch_bytes) = self._kernel, self.bound(problem)
        lowered = kernel.lowered(problem)
        if self._knobs.compiled:
            function = library.for_one_size(kernel.name.removeprefix("c_"), kernel.files, function)
        return PreparedCall(
            function,
            (Operand(lowered.operands[0], lowered.input), *constants),
            problem.output,
            scratch_bytes,
            problem.dtype,
            problem.device.location,
            resize,
            functools.partial(self._into, problem) if kernel.writes_with_gaps else None,
            runs_in_bands=self._runs_in_bands(problem),
            may_overwrite_residual=kernel.writes_once and len(lowered.convs) == 1,
        )

    def _runs_in_bands(self, problem: Problem) -> bool:
        if not self._kernel.runs_in_bands or self._knobs.compiled or not is_forward(problem):
            return False
        conv = self._kernel.lowered(problem).convs[0]
        is_as_given = math.prod(conv.in_size) == math.prod(problem.input.shape[2:])
        is_image = len(problem.output.shape) == 4 and conv.out_channel == 1
        return is_image and is_as_given and len(self.arguments(problem)) == 1

    def _into(self, problem: Problem, place: TensorSpec) -> CCall | None:
        is_alike = place.order == problem.output.order and place.strides[place.order[-1]] == 1
        if problem.op != "conv" or problem.residual or not is_alike or self._knobs.compiled:
            return None
        pixels = TensorSpec.dense(place.shape[2:]).strides
        if place.strides[2:] != tuple(step * place.strides[-1] for step in pixels):
            return None  # the kernels may count the pixels of an image as one row
        return self.bound(replace(problem, output=place)).function


@functools.lru_cache(16)
def _arguments(
    kernel: Kernel, knobs: Knobs, problem: Problem, target: object
) -> list[library.Fields]:
    """Kept for each target, since a new size asks twice: for its memory, and to be prepared."""
    phases: list[library.Fields] = []
    packed_start = 0
    for conv in kernel.lowered(problem).convs:
        products = conv.pixels * (conv.weights or conv.groups * conv.filters)
        threads = blocking.threads_for(problem, products)
        own = {
            "packed_start": packed_start,
            "activation": library.ACTIVATIONS.index(problem.activation),
            "dtype": library.DTYPES.index(problem.dtype),
            "is_scaled": bool(problem.scaling or problem.is_narrow),
            "threads": threads,
            "steals_from": blocking.threads_to_steal_from(threads, products),
        }
        own |= kernel.own_fields(problem)
        fields = conv._asdict() | own | kernel.divide(conv, threads, knobs.blocks / 100)
        phases += kernel.phases(conv, fields, bool(knobs.compiled))
        packed_start += kernel.packed_floats(conv)
    return phases
