"""cuBLASLt's algorithms, each a candidate of its own."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial

import torch

from megapick.algorithms.cuda import cublaslt_problem
from megapick.algorithms.cuda.common import (
    PARTLY_FUSED,
    gpu_of,
    launcher,
    taking_turns,
    then_activated,
    without_activation,
)
from megapick.core.algorithm import Algorithm, Attributes, Runner, Source, Step
from megapick.core.operators import epilogue, matmul
from megapick.core.problem import Problem, TensorSpec
from megapick.errors import logger
from megapick.runtime import layouts
from megapick.runtime.bindings import cublaslt
from megapick.runtime.bindings.cublaslt import Matmul, capability, knob
from megapick.runtime.bindings.cublaslt_constants import Algo, Capability, Cluster, Knob, Reduction
from megapick.runtime.bindings.loading import VendorError
from megapick.runtime.prepared import Operand, PreparedCall

_SUGGESTIONS = 16
_LARGEST_WORKSPACE = 64 << 20
_MOST_OPTIONS = 16
_SPLITS = (2, 4, 8, 3, 6, 16, 5, 12, 32)

# The schemes that sum in the compute type, in a fixed order. As a mask, NONE is always included.
_SAFE_REDUCTIONS = (Reduction.NONE, Reduction.COMPUTE_TYPE)
_MASKS = {"any": Reduction.MASK, "wide": Reduction.COMPUTE_TYPE, "none": Reduction.NONE}


def _part_of(problem: Problem, partly: bool) -> Problem:
    """What the kernel computes. torch does the rest."""
    if partly:
        return without_activation(problem)
    return problem if problem.activation in cublaslt_problem.EPILOGUES else problem.unfused


def matmul_of(problem: Problem, partly: bool = False) -> Matmul:
    """Call it, and use the result, while the problem's GPU is current."""
    handle = gpu_of(problem).handle(cublaslt.handles)
    return Matmul(cublaslt_problem.describe(_part_of(problem, partly)).gemm, handle)


class Cublaslt(Source):
    name = "cublaslt"
    has_untested_neighbours = True

    def fuses(self, problem: Problem) -> bool:
        return True

    def supports(self, problem: Problem) -> bool:
        return (
            problem.device.kind == "cuda"
            and problem.op == "matmul"
            and matmul.has_row_bias(problem)
            and bool(cublaslt.library())
        )

    def algorithms(self, problem: Problem) -> Iterable[Algorithm]:
        kinds = [False] if _part_of(problem, False) == _part_of(problem, True) else [True, False]
        return taking_turns(*(gpu_of(problem).while_current(_suggested, problem, k) for k in kinds))

    def rebuild(self, problem: Problem, step: Step) -> Algorithm:
        kernel = gpu_of(problem).setting_up(_accepted, problem, *_identity(step))
        if kernel is None:
            raise ValueError(f"cuBLASLt does not accept {step.name}")
        return kernel

    def family(self, step: Step) -> str:
        return step.name.partition("_tile")[0]

    def neighbours(self, problem: Problem, step: Step) -> Iterator[Algorithm]:
        gpu, (partly, algo) = gpu_of(problem), _identity(step)
        descriptor = gpu.while_current(matmul_of, problem, partly)
        for change in gpu.while_current(_changes, algo):
            if any(knob(algo, which) != value for which, value in change.items()):
                varied = cublaslt.with_knobs(algo, change)
                if checked := gpu.while_current(_checked, problem, descriptor, partly, varied):
                    yield checked


def _identity(step: Step) -> tuple[bool, Algo]:
    return PARTLY_FUSED in step.name, Algo.from_buffer_copy(bytes.fromhex(step.config))


def _accepted(problem: Problem, partly: bool, algo: Algo) -> "Kernel | None":
    """What the heuristic suggests can run, whatever the check and the capabilities say of it."""
    if checked := _checked(problem, matmul_of(problem, partly), partly, algo):
        return checked
    suggested = _suggested(problem, partly)
    return next((k for k in suggested if k.step.config == bytes(algo).hex()), None)


def _suggested(problem: Problem, partly: bool) -> list["Kernel"]:
    descriptor, mask = matmul_of(problem, partly), _MASKS[problem.flags.split_sums]
    safe = mask & Reduction.COMPUTE_TYPE
    # The narrower queries leave a choice under REPRODUCIBLE and under any workspace_limit.
    queries = dict.fromkeys(
        [(_LARGEST_WORKSPACE, int(mask)), (_LARGEST_WORKSPACE, safe), (0, safe)]
    )
    found = {
        bytes(algo): Kernel(partly, algo, nbytes)
        for query in queries
        for algo, nbytes in descriptor.suggestions(_SUGGESTIONS, *query)
    }
    return [kernel for kernel in found.values() if kernel.supports(problem)]


def _changes(algo: Algo) -> Iterator[dict[Knob, int]]:
    splits = [{Knob.SPLITK_NUM: 1, Knob.REDUCTION_SCHEME: int(Reduction.NONE)}]
    (schemes,) = capability(algo, Capability.REDUCTION_SCHEME_MASK)
    if capability(algo, Capability.SPLITK_SUPPORT)[0] and schemes & Reduction.COMPUTE_TYPE:
        splits += [
            {Knob.SPLITK_NUM: n, Knob.REDUCTION_SCHEME: Reduction.COMPUTE_TYPE} for n in _SPLITS
        ]
    swizzles = (0, 1) if capability(algo, Capability.CTA_SWIZZLING_SUPPORT)[0] == 1 else ()
    (last_option,) = capability(algo, Capability.CUSTOM_OPTION_MAX)
    return taking_turns(
        splits,
        [{Knob.TILE_ID: tile} for tile in capability(algo, Capability.TILE_IDS)],
        [{Knob.STAGES_ID: stages} for stages in capability(algo, Capability.STAGES_IDS)],
        [{Knob.CTA_SWIZZLING: swizzle} for swizzle in swizzles],
        # No capability lists the cluster shapes, so the check has to sort them out.
        [{Knob.CLUSTER_SHAPE_ID: int(shape)} for shape in Cluster],
        [{Knob.CUSTOM_OPTION: option} for option in range(min(last_option + 1, _MOST_OPTIONS))],
    )


def _checked(problem: Problem, descriptor: Matmul, partly: bool, algo: Algo) -> "Kernel | None":
    try:
        nbytes = descriptor.workspace_for(algo)
    except VendorError as error:
        logger.debug("cuBLASLt cannot check an algorithm for %s: %s", problem, error)
        return None
    if nbytes is None or nbytes > _LARGEST_WORKSPACE:
        return None
    kernel = Kernel(partly, algo, nbytes)
    return kernel if kernel.supports(problem) else None


class Kernel(Algorithm):
    def __init__(self, partly: bool, algo: Algo, workspace_bytes: int) -> None:
        shown = {
            "id": Knob.ID,
            "tile": Knob.TILE_ID,
            "stages": Knob.STAGES_ID,
            "split": Knob.SPLITK_NUM,
        }
        words = [f"{word}{knob(algo, which)}" for word, which in shown.items()]
        # The checksum tells apart algorithms that differ in knobs the header does not name.
        tag = f"{'_'.join(words)}_{zlib.crc32(bytes(algo)):08x}"
        self.name = f"{Cublaslt.name}:{PARTLY_FUSED if partly else ''}{tag}"
        self._partly = partly
        self._algo = algo
        self._reduction = knob(algo, Knob.REDUCTION_SCHEME)
        self._workspace_bytes = workspace_bytes

    @property
    def step(self) -> Step:
        return Step(Cublaslt.name, Cublaslt.version, self.name, bytes(self._algo).hex())

    def supports(self, problem: Problem) -> bool:
        return not self._reduction & ~_MASKS[problem.flags.split_sums]

    def attributes(self, problem: Problem) -> Attributes:
        return Attributes(reproducible=self._reduction in _SAFE_REDUCTIONS)

    def workspace_bytes(self, problem: Problem) -> int:
        copies = filter(None, cublaslt_problem.describe(_part_of(problem, self._partly)).copies)
        return self._workspace_bytes + problem.nbytes(*copies)

    def prepare(self, problem: Problem) -> Runner:
        part = _part_of(problem, self._partly)
        call = self._launching(part)
        if self._partly and problem.activation:
            return then_activated(call, problem.activation)
        return call if part == problem else epilogue.after(call, problem)

    def _launching(self, problem: Problem) -> PreparedCall:
        gpu, algo, nbytes = gpu_of(problem), self._algo, self._workspace_bytes
        inputs: list[Operand | None] = [None] * 4
        for place, copy in enumerate(cublaslt_problem.describe(problem).copies):
            if problem.operands[place]:
                inputs[place] = Operand(place, convert=copy and partial(_copied, problem, copy))

        def launch(descriptor: Matmul, addresses: tuple[int, ...]) -> None:
            left, right, bias, residual, output, scratch = addresses
            pointers = (right, left, residual or output, output)
            descriptor.launch(algo, pointers, bias, (scratch, nbytes), gpu.stream())

        make = partial(matmul_of, problem)
        function = launcher(gpu, gpu.setting_up(make), make, launch)
        return PreparedCall(
            function, tuple(inputs), problem.output, nbytes, problem.dtype, gpu.location
        )


def _copied(problem: Problem, spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
    """Even if its strides are right, since its address may not be."""
    return layouts.allocate(problem, spec).copy_(tensor)
