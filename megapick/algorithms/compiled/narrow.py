"""The work of narrow.c and int8_weights.c. Their packed terms are floats, pairs or quads."""

import math
from abc import abstractmethod

import torch
import torch.nn.functional as F

from megapick.algorithms.compiled import gemm, library, shapes
from megapick.algorithms.compiled.contract import Arithmetic, Constant
from megapick.algorithms.compiled.shapes import Lowered
from megapick.core.operators import matmul, narrow
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import Problem

assert narrow.BLOCK == Constant.SCALED_TOGETHER


def _floats_or_pairs() -> Arithmetic:
    return Arithmetic.ON_PAIRS if library.has("pairs") else Arithmetic.ON_FLOATS


def _by_filters(problem: Problem, weight: torch.Tensor, multiple: int) -> torch.Tensor:
    """With the channels last, and zeros after them up to a multiple."""
    if problem.op == "matmul":
        weight = matmul.right_matrix(problem, weight).t()
    weight = weight.movedim(1, -1)
    missing = -weight.shape[-1] % multiple
    return (F.pad(weight, (0, missing)) if missing else weight).contiguous()


class _Narrowing(gemm.Direct):
    files: tuple[str, ...] = ("direct.c", "narrow.c")
    modules = (*gemm.Direct.modules, gemm.__name__)
    takes_narrow = True

    @abstractmethod
    def takes(self, problem: Problem) -> bool: ...

    @abstractmethod
    def arithmetic(self, problem: Problem) -> Arithmetic: ...

    @abstractmethod
    def count_terms(self, channels: int) -> int:
        """In the packed weight, for one element of a filter."""

    def lower(self, problem: Problem) -> Lowered | None:
        if not self.takes(problem) or not (problem.op == "matmul" or is_forward(problem)):
            return None
        if problem.op == "matmul" and not matmul.has_row_bias(problem):
            return None
        lowered = shapes.lower(narrow.wide(problem))
        if lowered is None:
            return None
        (conv,) = lowered.convs
        terms, (_, height, width) = self.count_terms(conv.channels), conv.kernel
        conv = conv._replace(
            channels=terms,
            weight_group=conv.filters * conv.filter_size * terms,
            weight_filter=conv.filter_size * terms,
            weight_stride=(height * width * terms, width * terms, terms),
            weight_channel=1,
        )
        is_pointwise = conv.filter_size == 1
        return lowered._replace(convs=(gemm.without_skipped(conv) if is_pointwise else conv,))

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        (conv,) = lowered.convs
        is_readable = conv.in_channel == 1 or problem.dtype == torch.float32
        has_whole_terms = conv.groups == 1 or problem.weight.shape[1] % 2 == 0
        return is_readable and has_whole_terms and (conv.out_channel == 1 or conv.filters == 1)

    def own_fields(self, problem: Problem) -> dict[str, int]:
        channels = problem.input.shape[1 if problem.is_conv else -1]
        is_symmetric = problem.precision == "int8_symmetric"
        return {
            "arithmetic": self.arithmetic(problem),
            "in_channels": channels,
            "is_symmetric": is_symmetric,
        }


class Int8(_Narrowing):
    name = "c_int8"

    def takes(self, problem: Problem) -> bool:
        return problem.precision in narrow.ON_INTEGERS

    def arithmetic(self, problem: Problem) -> Arithmetic:
        return Arithmetic.ON_QUADS if library.has("quads") else Arithmetic.ON_SPLIT_QUADS

    def count_terms(self, channels: int) -> int:
        return 1 + math.ceil(channels / 4)

    def for_packer(self, problem: Problem, weight: torch.Tensor) -> torch.Tensor:
        quads = _by_filters(problem, weight, 4)
        sums = quads.sum(-1, keepdim=True, dtype=torch.int32)
        return torch.cat([-sums, quads.view(torch.int32)], -1)


class Bfloat16(_Narrowing):
    """Where the processor has no pairs, as one that loads a file may not, it widens the weight."""

    name = "c_bfloat16"

    def takes(self, problem: Problem) -> bool:
        return problem.precision == "bfloat16"

    def arithmetic(self, problem: Problem) -> Arithmetic:
        return _floats_or_pairs()

    def count_terms(self, channels: int) -> int:
        return math.ceil(channels / 2) if library.has("pairs") else channels

    def for_packer(self, problem: Problem, weight: torch.Tensor) -> torch.Tensor:
        if library.has("pairs"):
            return _by_filters(problem, weight.bfloat16(), 2)
        return _by_filters(problem, weight.float(), 1)


class GemmRounding(Bfloat16):
    """For float32 tensors, where torch's precision flags allow products in bfloat16."""

    name = "c_gemm_rounding"
    takes_narrow = False

    def takes(self, problem: Problem) -> bool:
        is_allowed = problem.dtype == torch.float32 and problem.flags.precision == "bf16"
        return is_allowed and library.has("pairs")

    def covers(self, problem: Problem, lowered: Lowered) -> bool:
        is_packed = problem.op != "matmul" or problem.has_constant_weight
        return is_packed and super().covers(problem, lowered) and gemm.fills_lanes(lowered.convs[0])


class Int8Widened(_Narrowing):
    name, files = "c_int8_widened", (*_Narrowing.files, "int8_weights.c")

    def takes(self, problem: Problem) -> bool:
        return problem.precision in narrow.IN_BLOCKS

    def arithmetic(self, problem: Problem) -> Arithmetic:
        is_exact = problem.precision == "int8_stored" and problem.dtype == torch.float32
        return Arithmetic.ON_FLOATS if is_exact else _floats_or_pairs()

    def count_terms(self, channels: int) -> int:
        return math.ceil(channels / 4)

    def for_packer(self, problem: Problem, weight: torch.Tensor) -> torch.Tensor:
        return _by_filters(problem, weight, 4)

    def is_promising(self, problem: Problem) -> bool:
        return not _has_few_rows(problem)


class Int8FewRows(Int8Widened):
    name = "c_int8_few_rows"
    has_blocks = False

    def arithmetic(self, problem: Problem) -> Arithmetic:
        return Arithmetic.ON_FLOATS

    def is_promising(self, problem: Problem) -> bool:
        return _has_few_rows(problem)


def _has_few_rows(problem: Problem) -> bool:
    return problem.input.numel <= Constant.FEW_ROWS_ON_BYTES * problem.input.shape[-1]
