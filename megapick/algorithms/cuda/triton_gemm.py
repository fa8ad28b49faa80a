"""A GEMM in Triton, with a split sum for products of few rows, as a rival to cuBLASLt."""

import functools
import importlib.metadata
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from megapick.algorithms.common import merged
from megapick.algorithms.cuda.common import gpu_of
from megapick.core.algorithm import Algorithm, Attributes, Runner, Source, Step
from megapick.core.operators import matmul
from megapick.core.problem import HALF_DTYPES, Problem, TensorSpec
from megapick.runtime import layouts

KNOBS = {
    "m": (16, 32, 64, 128, 256),
    "n": (32, 64, 128, 256),
    "k": (32, 64, 128, 256),
    "split": (1, 2, 4, 8, 16, 32),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5),
}
_PROGRAMS_WANTED = 128  # about one for each multiprocessor of a large GPU
_LARGEST_OFFSET = 2**31 - 1  # the kernel's offsets have 32 bits


@functools.cache
def _triton_version() -> str | None:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def _left(problem: Problem) -> TensorSpec:
    last = len(problem.input.shape) - 1
    return merged(problem.input, [range(last), [last]])


class TritonGemm(Source):
    name = "triton"

    @property
    def version(self) -> str:  # type: ignore[override]
        return f"1, triton {_triton_version()}"

    def supports(self, problem: Problem) -> bool:
        if problem.device.kind != "cuda" or matmul.as_gemm(problem) is None:
            return False
        spans = (
            problem.input.span,
            problem.weight.span,
            max(KNOBS["split"]) * problem.output.numel,
        )
        return (
            problem.dtype in (torch.float32, *HALF_DTYPES)
            and matmul.has_row_bias(problem)
            and max(spans) <= _LARGEST_OFFSET
            and _triton_version() is not None
        )

    def algorithms(self, problem: Problem) -> Iterable[Algorithm]:
        gemm = matmul.as_gemm(problem)
        assert gemm is not None
        m = next(size for size in KNOBS["m"] if size >= min(gemm.rows, 128))
        n, k = (128 if m == 128 else 64), (32 if problem.dtype == torch.float32 else 64)
        programs = math.ceil(gemm.rows / m) * math.ceil(gemm.columns / n)
        most = min(_PROGRAMS_WANTED / programs, gemm.depth / (4 * k))
        if problem.flags.split_sums == "none":
            most = 1
        split = max(count for count in KNOBS["split"] if count <= max(1, most))
        return [Kernel({"m": m, "n": n, "k": k, "split": split, "warps": 4, "stages": 4})]

    def rebuild(self, problem: Problem, step: Step) -> Algorithm:
        knobs = json.loads(step.config)
        return Kernel({name: values[values.index(knobs[name])] for name, values in KNOBS.items()})

    def neighbours(self, problem: Problem, step: Step) -> Iterator[Algorithm]:
        knobs = json.loads(step.config)
        for name, values in KNOBS.items():
            if name != "split" or problem.flags.split_sums != "none":
                at = values.index(knobs[name])
                yield from (Kernel(knobs | {name: v}) for v in values[max(0, at - 1) : at + 2])


class Kernel(Algorithm):
    def __init__(self, knobs: dict[str, int]) -> None:
        self.name = f"{TritonGemm.name}:" + "_".join(f"{name}{n}" for name, n in knobs.items())
        self.knobs = knobs

    @property
    def step(self) -> Step:
        return Step(TritonGemm.name, TritonGemm().version, self.name, json.dumps(self.knobs))

    def supports(self, problem: Problem) -> bool:
        return TritonGemm().supports(problem)

    def attributes(self, problem: Problem) -> Attributes:
        return Attributes(compiled=True, shape_specific=True)

    def workspace_bytes(self, problem: Problem) -> int:
        split = self.knobs["split"]
        partial_sums = 4 * (split + 1) * problem.output.numel if split > 1 else 0
        is_copied = not problem.input.is_contiguous and _left(problem).is_contiguous
        return partial_sums + is_copied * problem.nbytes(problem.input)

    def constants(self, problem: Problem) -> dict[str, Any]:
        (rows, depth), right = _left(problem).shape, matmul.right_spec(problem)
        names = (
            "ROWS",
            "DEPTH",
            "COLUMNS",
            "LEFT_DOWN",
            "LEFT_ACROSS",
            "RIGHT_DOWN",
            "RIGHT_ACROSS",
        )
        sizes = (rows, depth, right.shape[1], *_left(problem).strides, *right.strides)
        return {
            **dict(zip(names, sizes, strict=True)),
            "HAS_BIAS": problem.bias is not None,
            "PRECISION": "tf32" if problem.flags.precision == "tf32" else "ieee",
            **{f"BLOCK_{name.upper()}": self.knobs[name] for name in "mnk"},
            "STEPS": math.ceil(depth / (self.knobs["k"] * self.knobs["split"])),
        }

    def prepare(self, problem: Problem) -> Runner:
        from megapick.algorithms.cuda.triton_kernels import gemm

        constants, split, spec = self.constants(problem), self.knobs["split"], _left(problem)
        rows, columns = constants["ROWS"], constants["COLUMNS"]
        blocks = math.ceil(rows / self.knobs["m"]) * math.ceil(columns / self.knobs["n"])
        options = constants | {"num_warps": self.knobs["warps"], "num_stages": self.knobs["stages"]}
        kernel, gpu = gemm[blocks, split], gpu_of(problem)

        def launch(input: torch.Tensor, other: torch.Tensor, bias: Any) -> torch.Tensor:
            left = layouts.laid_out(input.reshape(spec.shape), spec)
            bias = left if bias is None else bias.contiguous()
            if split == 1:
                output = layouts.allocate(problem, problem.output)
                kernel(left, other, bias, output, **options)
                return output
            partial_sums = input.new_empty((split, *problem.output.shape), dtype=torch.float32)
            kernel(left, other, bias, partial_sums, **options)
            return partial_sums.sum(0).to(problem.dtype)

        if problem.device.location.type == "cuda":
            # Compile now: in its first call, that would pass for the kernel being slow.
            dtypes = [problem.dtype] * 3 + [torch.float32 if split > 1 else problem.dtype]
            gpu.setting_up(lambda: gemm.warmup(*dtypes, grid=(blocks, split), **options))
        return lambda *operands: gpu.while_current(launch, *operands)
