"""What the C kernels share: from a template and a choice of knobs to a candidate."""

import ctypes
import functools
import hashlib
import inspect
import json
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megapick.algorithms.compiled import shapes, tiling
from megapick.algorithms.compiled.tiling import Knobs, round_up, vectors
from megapick.core.algorithm import Algorithm, Attributes, Source, Step
from megapick.core.problem import Problem, TensorSpec
from megapick.runtime import c_compiler, layouts, packing, torch_internals
from megapick.runtime.prepared import CFunction, Operand, PreparedCall

FLAGS = ("-O2", "-ffp-contract=fast", "-fno-strict-aliasing")
HEADERS = ("vectors.h", "threads.h", "activations.h", "sums.h")
_MOST = {"ROWS": 32, "VECTORS": 8, "COLUMNS": 8, "BAND": 1 << 30}  # other knobs: 1024


class Build(NamedTuple):
    """A template filled in for one problem."""

    macros: dict[str, Any]
    threads: int
    # Where the input and the weight stand among the operands, and the input's layout.
    operands: tuple[int, int]
    input: TensorSpec
    scratch_bytes: int = 0  # for each thread
    packed_bytes: int = 0  # by the template's `pack`, or by `rearrange`
    packed_by: tuple[Any, ...] = ()  # all that the packed form depends on, besides the weight
    rearrange: Callable[[torch.Tensor], torch.Tensor] | None = None


class Template(Source):
    """A C file that exports `run`, and perhaps `pack`."""

    files: tuple[str, ...]
    modules: tuple[str, ...] = (__name__, shapes.__name__, tiling.__name__)  # that make macros
    transform = False

    @abstractmethod
    def covers(self, problem: Problem) -> bool: ...

    @abstractmethod
    def knobs(self, problem: Problem) -> list[list[Knobs]]:
        """Independent choices. The first of each makes the default; the rest are its neighbours."""

    @abstractmethod
    def build(self, problem: Problem, knobs: Knobs) -> Build: ...

    @functools.cached_property
    def text(self) -> str:
        return read_sources(*HEADERS, *self.files)

    @property
    def version(self) -> str:  # type: ignore[override]
        """Other C, other macros or another compiler make a kernel that must be verified anew."""
        compiler = c_compiler.find()
        python = (type(self).__module__, *self.modules)
        return _version(self.text, python, compiler.identity if compiler else "no compiler")

    def supports(self, problem: Problem) -> bool:
        return problem.device.kind == "cpu" and self.covers(problem)

    def fuses(self, problem: Problem) -> bool:
        return True

    def algorithms(self, problem: Problem) -> Iterable[Algorithm]:
        defaults = (choices[0].items() for choices in self.knobs(problem))
        return [Kernel(self, {name: value for items in defaults for name, value in items})]

    def rebuild(self, problem: Problem, step: Step) -> Algorithm:
        # Only whole numbers under known names: what the store holds must never become code.
        stored = json.loads(step.config)
        names = (name for choices in self.knobs(problem) for name in choices[0])
        knobs = {name: int(stored[name]) for name in names}
        if not all(0 < value <= _MOST.get(name, 1024) for name, value in knobs.items()):
            raise ValueError(f"{step.name} has a knob out of range")
        return Kernel(self, knobs)

    def neighbours(self, problem: Problem, step: Step) -> Iterator[Algorithm]:
        stored = json.loads(step.config)
        for choices in self.knobs(problem):
            yield from (Kernel(self, stored | choice) for choice in choices)


@functools.cache
def read_sources(*names: str) -> str:
    return "".join(resources.files(__package__).joinpath(name).read_text() for name in names)


def fill_in(text: str, macros: dict[str, Any]) -> str:
    # As longs, so that no product of sizes overflows.
    longs = {name: f"({v}L)" if type(v) is int else v for name, v in macros.items()}
    return c_compiler.with_macros(text, longs | {"LANES": vectors().lanes})


def load(source: str) -> ctypes.CDLL:
    """Build a source that includes `HEADERS`, and give it torch's threads."""
    library = c_compiler.load(source, [*FLAGS, *c_compiler.host_flags()])
    parallel_for = torch_internals.address_of_parallel_for()
    ctypes.c_void_p.in_dll(library, "megapick_parallel_for").value = parallel_for
    return library


@functools.cache
def _version(text: str, modules: tuple[str, ...], compiler: str) -> str:
    python = [Path(inspect.getfile(sys.modules[name])).read_bytes() for name in modules]
    return hashlib.sha256(repr([text, python, compiler]).encode()).hexdigest()[:12]


class Kernel(Algorithm):
    def __init__(self, template: Template, knobs: Knobs) -> None:
        words = (f"{name.lower()}{value}" for name, value in knobs.items())
        self.name = f"{template.name}:{'_'.join(words)}"
        self._template = template
        self._knobs = knobs

    @property
    def step(self) -> Step:
        return Step(self._template.name, self._template.version, self.name, json.dumps(self._knobs))

    def supports(self, problem: Problem) -> bool:
        return self._template.supports(problem)

    def attributes(self, problem: Problem) -> Attributes:
        return Attributes(transform=self._template.transform, compiled=True, shape_specific=True)

    def workspace_bytes(self, problem: Problem) -> int:
        build = self._template.build(problem, self._knobs)
        is_copied = not problem.operand(build.operands[0]).has_strides(build.input.strides)
        copy = problem.nbytes(build.input) if is_copied else 0
        return build.threads * build.scratch_bytes + build.packed_bytes + copy

    def source(self, problem: Problem) -> str:
        build = self._template.build(problem, self._knobs)
        sizes = {
            "SCRATCH_BYTES": round_up(build.scratch_bytes, 64),
            "PACKED_BYTES": build.packed_bytes,
        }
        macros = {
            **self._knobs,
            **build.macros,
            **sizes,
            "THREADS": build.threads,
            "HAS_BIAS": problem.bias is not None,
            "HAS_RESIDUAL": problem.residual is not None,
            f"ACTIVATION_{problem.activation}".upper(): True,
        }
        return fill_in(self._template.text, macros)

    def prepare(self, problem: Problem) -> PreparedCall:
        build, library = self._template.build(problem, self._knobs), load(self.source(problem))
        inputs = (
            Operand(build.operands[0], build.input),
            Operand(build.operands[1], convert=self._packer(problem, build, library)),
            problem.bias and Operand(2, TensorSpec.dense(problem.bias.shape)),
            problem.residual and Operand(3, problem.output),
        )
        scratch_bytes = build.threads * round_up(build.scratch_bytes, 64)
        return PreparedCall(
            CFunction(("run", library)),
            inputs,
            problem.output,
            scratch_bytes,
            problem.dtype,
            problem.device.location,
        )

    def _packer(self, problem: Problem, build: Build, library: ctypes.CDLL) -> packing.Pack | None:
        if not build.packed_bytes:
            return None

        def pack_in_c(weight: torch.Tensor) -> torch.Tensor:
            packed = weight.new_empty(build.packed_bytes, dtype=torch.uint8)
            library.pack(*(ctypes.c_void_p(layouts.address_of(t)) for t in (weight, packed)))
            return packed

        recipe = (self._template.name, *build.packed_by)
        return packing.packer(problem, recipe, build.rearrange or pack_in_c, build.packed_bytes)
