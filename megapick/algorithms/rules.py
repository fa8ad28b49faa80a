"""What is known with no timing: what HEURISTIC prefers to torch, and what is likely to win."""

from collections.abc import Iterator

import torch

from megapick.algorithms.compiled import library
from megapick.algorithms.portable import fold_broadcast
from megapick.core.algorithm import Plan
from megapick.core.operators import matmul, onednn_faults, sizes
from megapick.core.operators.convolution import is_forward
from megapick.core.problem import HALF_DTYPES, Geometry, Problem
from megapick.core.trial import Limits, Trial
from megapick.runtime.devices.cpu import capabilities
from megapick.tuning import brief

_NATIVE_ARITHMETIC = {
    torch.float16: ("avx512_fp16", "amx_fp16"),
    torch.bfloat16: ("avx512_bf16", "amx_bf16"),
}

# Smaller problems are over before the extra calls would be.
_FEWEST_PRODUCTS, _FEWEST_PRODUCTS_FOR_KERNEL = 1 << 18, 1 << 21
# Products for each element that has to be converted. Emulated bfloat16 is far less slow.
_LEAST_REUSE = {torch.float16: 4, torch.bfloat16: 32}
_LEAST_REUSE_OF_INTEGERS = 16
_LEAST_REPETITION = 8  # with less, folding costs about what it saves
# On larger filters and wider layers the arithmetic, not the reordering, is most of torch's time.
_LARGEST_LIGHT_FILTER, _MOST_LIGHT_CHANNELS = 5, 256
_LEAST_WIDTH = 6  # the depthwise kernels compute eight pixels of a row at a time
_LEAST_SIDE_FOR_DEPTHWISE = 10  # on smaller images, transposing short rows costs as much
_LANES = 16  # of the widest vectors
# For `expected_cost`:
_READING_A_BYTE, _NARROWING_A_NUMBER, _FINDING_A_STEP, _A_CALL = 2.5, 4, 512, 1 << 14
_TERMS_FOR_A_STEP, _SPLIT_QUAD = 2, 2.7  # in the microkernel's instructions
# Where these apply at all, they may win many times over.
_WORKAROUNDS = ("half_as_float32", "fold_broadcast", "int_mm", "integers_as_floats", "fft")
_WITH_AMX = ("onednn_int8", "as_bfloat16")  # offered only there
_VENDORS = ("cudnn", "cublaslt")
# Of their long lists: the head, and the first configuration of each of the first engines.
_LIKELY_SUGGESTIONS, _LIKELY_FAMILIES = 4, 6


def preferred_sources(problem: Problem, limits: Limits) -> Iterator[str]:
    """Names of sources, best first. One that does not support the problem is passed over."""
    products = sizes.work(problem)
    if problem.is_norm or problem.op == "attention_grad":
        yield "torch"
        return
    if problem.is_narrow:
        yield from ("c_int8", "c_bfloat16", "c_int8_few_rows", "c_int8_widened", "torch")
        return
    if problem.op == "attention":
        is_exact = problem.dtype == torch.float32 and problem.flags.precision == "ieee"
        if problem.in_graph:
            yield from ("c_few_queries", "c_attention_rounding")
            if is_exact or problem.dtype == torch.bfloat16:
                yield "c_attention"
        yield "torch"
        return
    if problem.in_graph and problem.dtype == torch.bfloat16:
        yield from ("c_depthwise_last", "c_gemm_bfloat16", "c_few_rows", "c_direct_bfloat16")
    if problem.op == "conv_weight_grad" and onednn_faults.is_faulty(problem):
        yield from ("c_depthwise_gradient", "c_weight_gradient")  # torch may need float64
    yield from _workarounds(problem, products)
    if limits.batch_invariant:  # they take a batch whole, where torch needs it cut into pieces
        yield from _our_kernels(problem, limits)
    if problem.in_graph and problem.dtype == torch.float32:
        # torch would rearrange the weight on every call, and break the chain of C functions.
        yield "c_gemm_rounding"
        yield from _our_kernels(problem, limits)
        if products < _FEWEST_PRODUCTS and problem.flags.precision == "ieee":
            yield from ("c_depthwise_last", "c_gemm", "c_direct")
    if products >= _FEWEST_PRODUCTS and problem.in_graph and problem.dtype == torch.float32:
        if not limits.keep_nans:
            yield "onednn_relu_conv"
        yield "onednn_packed_conv"
    if problem.has_constant_weight and (kernel := _spares_reordering(problem, products)):
        yield kernel
    yield "torch"
    if limits.reproducible:
        yield "cudnn"  # its first deterministic engine, where torch's operator promises none


def _workarounds(problem: Problem, products: int) -> Iterator[str]:
    if products >= _FEWEST_PRODUCTS and problem.is_product:
        if _repeats_a_matrix(problem):
            yield "fold_broadcast"
        if _emulates_half(problem, products):
            yield "half_as_float32"
        if problem.is_integer and _reuses_operands(problem, products):
            yield from ("int_mm", "integers_as_floats")


def _spares_reordering(problem: Problem, products: int) -> str | None:
    """With channels first, torch copies input and output to oneDNN's layout and back.

    With little work for each pixel, those copies are most of its time, and our kernels need none.
    """
    if products < _FEWEST_PRODUCTS_FOR_KERNEL or problem.in_graph or not is_forward(problem):
        return None
    is_first = problem.input.is_contiguous and not problem.output.has_channels_last_strides
    is_first &= len(problem.input.shape) == 4
    is_exact = problem.dtype == torch.float32 and problem.flags.precision == "ieee"
    if not (is_first and is_exact and problem.device.kind == "cpu"):
        return None
    (filters, channels, *kernel), geometry = problem.weight.shape, problem.geometry
    if min(problem.output.shape[2:]) < _LEAST_WIDTH or max(geometry.dilation) > 1:
        return None
    if (
        channels == 1
        and filters == geometry.groups >= _LANES
        and max(kernel) <= _LARGEST_LIGHT_FILTER
    ):
        return "c_depthwise" if min(problem.output.shape[2:]) >= _LEAST_SIDE_FOR_DEPTHWISE else None
    # On one thread torch calls BLAS for these, and reorders nothing.
    is_pointwise = kernel == [1, 1] and geometry == Geometry.plain(2) and problem.flags.threads > 1
    return (
        "c_planar"
        if is_pointwise and _LANES <= min(filters, channels) <= _MOST_LIGHT_CHANNELS
        else None
    )


def _our_kernels(problem: Problem, limits: Limits) -> Iterator[str]:
    """Where they fill their vectors, and torch may not compute in a narrower type."""
    if problem.flags.precision != "ieee":
        return
    if problem.op == "matmul":
        yield "c_gemm"
        return
    groups, filters = problem.geometry.groups, problem.output.shape[1]
    # A dilated filter reads little of the patch that a kernel copies for it.
    is_dense = max(problem.geometry.dilation) == 1
    if not is_forward(problem) and not problem.in_graph:
        return
    if filters == groups >= _LANES:
        # Even on narrow rows they beat a call of torch's for each image.
        if limits.batch_invariant or problem.output.shape[-1] >= _LEAST_WIDTH:
            yield from ("c_depthwise_last", "c_depthwise")
    elif filters // groups >= _LANES:
        yield from ("c_gemm", "c_direct") if is_dense else ("c_gemm",)


def expected_cost(problem: Problem) -> float:
    """Of a layer in a graph, in float32 multiplications. It ranks precisions, and nothing else."""
    channels, filters = problem.weight.shape[1], problem.weight.shape[0]
    in_pairs = channels / 2 if library.has("pairs") else channels
    if problem.precision == "int8":
        terms = (channels / 4 + _TERMS_FOR_A_STEP) * (1 if library.has("quads") else _SPLIT_QUAD)
    else:
        terms = in_pairs if problem.precision or problem.dtype == torch.bfloat16 else channels
    is_widened = problem.precision == "bfloat16" and not library.has("pairs")
    weight_bytes = problem.weight.numel * (4 if is_widened else problem.dtype_of(1).itemsize)
    cost = sizes.work(problem) * terms / channels + _READING_A_BYTE * weight_bytes + _A_CALL
    if problem.precision:
        cost += _NARROWING_A_NUMBER * problem.input.numel
    if problem.precision == "int8":
        cost += _FINDING_A_STEP * problem.output.numel / filters
    return cost


def likely_plans(problem: Problem, candidates: list[Trial]) -> list[Plan]:
    """Those that a brief search must try, in order."""
    if problem.device.kind != "cpu":
        return [trial.plan for trial in _likely_on_gpu(candidates) or candidates]
    sources = _likely_sources(problem, candidates)
    return [trial.plan for trial in candidates if trial.plan[0].source in sources]


def _likely_on_gpu(candidates: list[Trial]) -> list[Trial]:
    """The vendor's favourites, and the few rewrites, any of which may avoid a slow path."""
    vendors = [trial for trial in candidates if trial.plan[0].source in _VENDORS]
    firsts = [t for t, turn in zip(vendors, brief.turns(vendors), strict=True) if not turn]
    favourites = vendors[:_LIKELY_SUGGESTIONS] + firsts[:_LIKELY_FAMILIES]
    others = [
        t for t in candidates if t.plan[0].source not in _VENDORS and not t.attributes.compiled
    ]
    # One goes ahead, since a rewrite onto torch may take the same slow path and spend the budget.
    return list(dict.fromkeys([*favourites[:1], *others, *favourites[1:]]))


def _likely_sources(problem: Problem, candidates: list[Trial]) -> set[str]:
    """On a CPU: our kernels, and the workarounds for torch's slow paths."""
    names = {trial.plan[0].source for trial in candidates}
    if not any(trial.is_torch for trial in candidates) or len(names) <= 2:
        return names  # few are admitted, or they are new
    ours = {name for name in names if name.startswith("c_")}
    if "c_gemm" in ours and problem.is_conv:
        ours.discard("c_direct")  # the same sums, after a copy
    if "c_planar" in ours and "c_direct" in ours and _repays_transposing(problem):
        ours.discard("c_planar")
    if "c_depthwise" in ours and problem.geometry.groups >= _LANES and _is_compact(problem):
        ours.discard("c_stencil")
    return {*ours, *_WORKAROUNDS, *_WITH_AMX}


def _repays_transposing(problem: Problem) -> bool:
    """Whether each vector of channels is used often, and the filters are kept or as much used."""
    _, channels, *kernel = problem.weight.shape
    is_amortised = problem.has_constant_weight or problem.output.numel > 8 * problem.weight.numel
    return is_amortised and channels >= _LANES and max(kernel) > 1


def _is_compact(problem: Problem) -> bool:
    return problem.geometry.dilation == (1, 1)


def is_slow_path(problem: Problem) -> bool:
    """Whether some algorithm is known to be far ahead of torch."""
    return any(_workarounds(problem, sizes.work(problem)))


def _repeats_a_matrix(problem: Problem) -> bool:
    """Whether torch would copy or read one operand over and over, for little work each time."""
    if not fold_broadcast.FoldBroadcast().supports(problem):
        return False
    moved = fold_broadcast.distinct_elements(problem) + problem.output.numel
    return fold_broadcast.repeated_elements(problem) >= _LEAST_REPETITION * moved


def _reuses_operands(problem: Problem, products: int) -> bool:
    """Whether converting them would be a small part of the work."""
    least = _LEAST_REUSE.get(problem.dtype, _LEAST_REUSE_OF_INTEGERS)
    return products >= least * sum(one.numel for one in (problem.output, *problem.operands) if one)


def _emulates_half(problem: Problem, products: int) -> bool:
    if problem.device.kind != "cpu" or problem.dtype not in HALF_DTYPES:
        return False
    # Only on x86 is it known which features torch's half-precision kernels need.
    features = capabilities()
    if features.get("architecture") != "x86_64":
        return False
    if any(features.get(name) for name in _NATIVE_ARITHMETIC[problem.dtype]):
        return False
    # Only products along both operands' rows have a tolerable float16 kernel.
    is_by_rows = problem.op == "matmul" and matmul.right_spec(problem).strides[-2:][0] == 1
    if problem.dtype == torch.float16 and not is_by_rows:
        return True
    return _reuses_operands(problem, products)
