"""C functions for what lies between the layers, so that a chain of them is not broken."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from megapick.algorithms.compiled import blocking, elementwise, library
from megapick.core.algorithm import Attributes, Step
from megapick.core.problem import TensorSpec
from megapick.core.trial import Limits, Trial
from megapick.errors import suppress, warn_once
from megapick.graph import ir
from megapick.graph.execution.solvers import Shared, Solver, spec_of
from megapick.graph.passes.pointwise import Formula
from megapick.runtime import c_compiler
from megapick.runtime.prepared import CCall, Operand, PreparedCall
from megapick.tuning.known_answer import compare_function

NAME = "c_between"

Tensor = torch.Tensor
Shape = tuple[int, ...]
Given = dict[str, Any]  # an operator's arguments by name

_PIXELS_IN_A_SUM, _MOST_SUMS = 32, 16
_CHANNELS_AT_ONCE = 64
_LONGEST_RESAMPLED = 2048  # its table is read off a square of this side


def are_allowed(limits: Limits) -> bool:
    trial = Trial((Step(NAME, "1", NAME),), Attributes(), 0)
    if limits.objection(trial) is None and not library.why_missing():
        with suppress(c_compiler.CompileError):  # which has warned
            return bool(library.load())
    return False


def solver_for(node: Node, channels_last: bool | None) -> Solver | None:
    """`channels_last` is None where the plan leaves the layout open."""
    if isinstance(node.target, Formula):
        return _OfFormula(node, node.target, channels_last)
    if ir.operator_name(node) not in _RECIPES or not ir.value_of(node):
        return None
    input, output = ir.value_of(node.args[0]), ir.known_value(node)
    if not input or input.kind != output.kind or input.location.type != "cpu":
        return None
    others = node.all_input_nodes[1:]
    is_fixed = all(ir.is_constant(n) or ir.info(n).number is not None for n in others)
    is_fixed &= all(ir.is_constant(n) or ir.info(n).follows_from_sizes for n in others)
    return _OfOperator(node) if is_fixed and input.dtype in elementwise.DTYPES else None


class _Verified(Solver):
    """The verifier sees it at the example's shape. The kernels are the same at any other."""

    _is_right: bool | None = None

    def _if_right(
        self, call: PreparedCall, operands: list[Any], kind: object, shared: Shared
    ) -> PreparedCall | None:
        if self._is_right is None:
            places = [one.place for one in call.inputs if isinstance(one, Operand)]
            key = (kind, call.output, *((spec_of(operands[p]), operands[p].dtype) for p in places))
            if key not in shared:
                shared[key] = compare_function(call, self.by_torch, operands, places).complaint
            if complaint := shared[key]:
                where = f"{ir.operator_name(self.node) or 'a formula'} on {call.output.shape}"
                warn_once(NAME, f"torch serves {where}, because {NAME} {complaint}")
            self._is_right = not complaint
        return call if self._is_right else None

    def by_torch(self, *operands: Any) -> Tensor:
        values = dict(zip(self.sources, operands, strict=True))
        args, kwargs = map_arg((self.node.args, self.node.kwargs), values.__getitem__)
        return self.node.target(*args, **kwargs)  # type: ignore[operator]


class _OfFormula(_Verified):
    def __init__(self, node: Node, formula: Formula, channels_last: bool | None) -> None:
        super().__init__(node, node.args)
        self._formula, self._dtype = formula, ir.known_value(node).dtype
        self._inputs = [Operand(one) if isinstance(one, int) else one for one in formula.inputs]
        if channels_last is None and any(map(_reads_rows, node.users)):
            channels_last = False
        self._channels_last = channels_last

    def solve(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | None:
        tensors = [operands[one.place] if isinstance(one, Operand) else one for one in self._inputs]
        specs = list(map(spec_of, tensors))
        output = TensorSpec.dense(shape, bool(self._channels_last))
        if self._channels_last is None:
            whole = [spec for spec in specs if spec.shape == shape and 0 not in spec.strides]
            output = TensorSpec.in_order(shape, whole[0].order) if whole else output
        if not all(map(functools.partial(_broadcasts_to, shape), specs)):
            return None
        program, dtypes = self._formula.program, (*(t.dtype for t in tensors), self._dtype)
        threads = torch.get_num_threads()
        bound = elementwise.bind(program, (*specs, output), dtypes, threads, library.target())
        if bound is None:
            return None
        inputs = (*self._inputs, None, None, None)[:4]
        call = PreparedCall(bound[0], inputs, output, bound[1], self._dtype, tensors[0].device)
        return self._if_right(call, operands, program, shared)


def _reads_rows(node: Node) -> bool:
    layer = ir.layer_of(node)
    return layer.op == "matmul" if layer else ir.operator_name(node) in ("layer_norm", "rms_norm")


def _broadcasts_to(shape: Shape, spec: TensorSpec) -> bool:
    pairs = zip(reversed(spec.shape), reversed(shape), strict=False)
    return len(spec.shape) <= len(shape) and all(own in (1, n) for own, n in pairs)


class _Recipe(NamedTuple):
    function: str
    fields: dict[str, Any]
    layout: TensorSpec  # of the input
    output: TensorSpec
    weight: Tensor | None = None
    bias: Tensor | None = None
    details: bytes = b""

    def bind(self, threads: int, dtype: torch.dtype) -> tuple[CCall, int]:
        """The function, and the bytes of its scratch."""
        fields = self.fields | {"threads": threads, "dtype": library.DTYPES.index(dtype)}
        # From what the threads have left in a shared scratch, one of them makes the output.
        phases = [fields, fields | {"threads": 1}] if "shared_bytes" in fields else [fields]
        function = library.bind(self.function, phases, details=self.details)
        return function, library.scratch_bytes(phases)


class _OfOperator(_Verified):
    def __init__(self, node: Node) -> None:
        super().__init__(node, node.all_input_nodes)
        self._make = _RECIPES[ir.operator_name(node)]
        self._given = {name: map_arg(a, ir.constant_of) for name, a in ir.arguments(node).items()}
        self._given["operator"] = node.target
        self._is_sized = not all(map(ir.is_constant, self.sources[1:]))
        if not self._is_sized:  # once, and not for each shape
            affine = (name for name in ("weight", "bias") if self._given.get(name) is not None)
            self._given |= {name: self._given[name].float().contiguous() for name in affine}

    def solve(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | None:
        input, given = operands[0], self._given
        if self._is_sized:
            values = dict(zip(self.sources, operands, strict=True))
            given = {name: map_arg(a, values.__getitem__) for name, a in given.items()}
        if (recipe := self._make(spec_of(input), shape, given)) is None:
            return None
        threads = elementwise.threads_for(input.numel(), torch.get_num_threads())
        key = (recipe.function, repr(recipe.fields), recipe.details, threads, input.dtype)
        if key not in shared:
            shared[key] = recipe.bind(threads, input.dtype)
        function, scratch = shared[key]
        inputs = (Operand(0, recipe.layout), recipe.weight, recipe.bias, None)
        call = PreparedCall(function, inputs, recipe.output, scratch, input.dtype, input.device)
        return self._if_right(call, operands, (recipe.function, *recipe.fields.values()), shared)


def _pair(value: Any) -> list[Any]:
    return (list(value) * 2 if isinstance(value, Sequence) else [value] * 2)[:2]


def _of_image(
    function: str, spec: TensorSpec, shape: Shape, *tables: Any, **sizes: Sequence[int]
) -> _Recipe | None:
    if len(spec.shape) != 4 or not spec.is_channels_last:
        return None
    sizes = {"in_size": spec.shape[2:], "out_size": shape[2:]} | sizes
    fields: Given = {name: (0, *size) for name, size in sizes.items()}
    fields |= {"images": shape[0], "channels": shape[1]}
    return _Recipe(function, fields, spec, TensorSpec.dense(shape, len(shape) == 4), *tables)


def _max_pool(spec: TensorSpec, shape: Shape, given: Given) -> _Recipe | None:
    if _pair(given["dilation"]) != [1, 1]:
        return None
    window, padding = _pair(given["kernel_size"]), _pair(given["padding"])
    stride = _pair(given["stride"] or window)
    return _of_image("max_pool", spec, shape, kernel=window, stride=stride, padding=padding)


def _mean(spec: TensorSpec, shape: Shape, given: Given) -> _Recipe | None:
    if sorted(axis % 4 for axis in given.get("dim") or ()) != [2, 3]:
        return None
    pixels = math.prod(spec.shape[2:])
    if not (recipe := _of_image("mean", spec, shape, in_size=(1, pixels), out_size=(1, 1))):
        return None
    # Not by the threads, so that their number changes no sum.
    blocks = min(math.ceil(pixels / _PIXELS_IN_A_SUM), _MOST_SUMS)
    sums = shape[0] * blocks * blocking.count_vectors(shape[1])
    fields = {"blocks": blocks, "shared_bytes": blocking.vector_bytes(2 * sums)}
    return recipe._replace(fields=recipe.fields | fields)


def _resample(spec: TensorSpec, shape: Shape, given: Given) -> _Recipe | None:
    if len(shape) != 4 or not spec.is_channels_last or given.get("divisor_override"):
        return None
    if shape[2:] == (1, 1) and ir.aten.adaptive_avg_pool2d.default is given["operator"]:
        return _mean(spec, shape, {"dim": (2, 3)})
    if max(*spec.shape[2:], *shape[2:]) > _LONGEST_RESAMPLED:
        return None
    options = {name: a for name, a in given.items() if name not in ("self", "input", "operator")}
    if options.get("stride") == []:
        options["stride"] = options["kernel_size"]
    tables = [
        _shares(given["operator"], length, *_along(axis, options))
        for axis, length in enumerate(spec.shape[2:])
    ]
    if tuple(map(len, tables)) != shape[2:]:
        return None
    return _of_image("resample", spec, shape, *tables, kernel=[t.shape[1] - 2 for t in tables])


def _along(axis: int, options: Given) -> list[tuple[str, Any]]:
    """The arguments for one axis, beside another of one element that is left alone."""
    neutral = {"kernel_size": 1, "stride": 1, "padding": 0, "output_size": 1, "scale_factors": 1.0}
    own: Given = {n: (_pair(options[n])[axis], neutral[n]) for n in neutral if options.get(n)}
    if "scales_h" in options:
        own |= {"scales_h": options[("scales_h", "scales_w")[axis]], "scales_w": None}
    return list((options | own).items())


@functools.lru_cache(64)
def _shares(operator: Any, length: int, *options: tuple[str, Any]) -> Tensor:
    """A table for resample.c, read off what torch makes of an identity matrix."""
    identity = torch.eye(length, dtype=torch.float32, device="cpu")

    def resampled(matrix: Tensor) -> Tensor:
        return operator(matrix[None, :, None].permute(0, 3, 1, 2), **dict(options))[0, :, :, 0].t()

    shares = resampled(identity)
    # A pixel with a share of zero still passes on its NaN.
    is_used = resampled(identity.fill_diagonal_(math.nan)).isnan().to(torch.uint8)
    starts = is_used.argmax(1, keepdim=True)
    counts = length - is_used.flip(1).argmax(1, keepdim=True) - starts
    places = starts + torch.arange(int(counts.max()), device="cpu")
    return torch.cat([starts, counts, shares.gather(1, places.clamp(max=length - 1))], 1)


def _floats(given: Given, name: str, count: int) -> Tensor:
    if given.get(name) is None:
        return torch.full((count,), name == "weight", dtype=torch.float32, device="cpu")
    return given[name].float().contiguous()


def _of_rows(function: str, spec: TensorSpec, shape: Shape, given: Given) -> _Recipe | None:
    # With none given, torch takes that of the type it computes in.
    epsilon = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    width, dense = math.prod(given["normalized_shape"]), TensorSpec.dense(shape)
    weight, bias = _floats(given, "weight", width), _floats(given, "bias", width)
    fields = {"images": spec.numel // width, "channels": width}
    return _Recipe(function, fields, dense, dense, weight, bias, struct.pack("d", epsilon))


def _softmax(spec: TensorSpec, shape: Shape, given: Given) -> _Recipe | None:
    """Along the axis that is innermost in memory."""
    if not shape or spec.strides[given["dim"]] != 1:
        return None
    axis = given["dim"] % len(shape)
    dense = TensorSpec.in_order(shape, [*(a for a in spec.order if a != axis), axis])
    scratch_bytes = blocking.scratch_bytes(
        blocking.vector_bytes(blocking.count_vectors(shape[axis]))
    )
    fields = {"images": spec.numel // shape[axis], "channels": shape[axis]}
    return _Recipe("softmax", fields | {"scratch_bytes": scratch_bytes}, dense, dense)


def _group_norm(spec: TensorSpec, shape: Shape, given: Given) -> _Recipe | None:
    (images, channels), pixels, groups = shape[:2], math.prod(shape[2:]), given["num_groups"]
    dense = TensorSpec.dense(shape, spec.is_channels_last and not spec.is_contiguous)
    fields = {"images": images, "groups": groups, "channels": channels // groups}
    fields |= {"in_image": channels * pixels, "in_channel": dense.strides[1]}
    # With channels last, a task takes as many groups as fill some cache lines.
    at_once = max(1, _CHANNELS_AT_ONCE * groups // channels) if dense.strides[1] == 1 else 1
    vectors = blocking.count_vectors(at_once * channels // groups)
    fields |= {"in_size": (1, 1, pixels), "blocks": math.ceil(groups / at_once)}
    fields |= {"scratch_bytes": blocking.scratch_bytes(*[blocking.vector_bytes(vectors)] * 8)}
    weight, bias = _floats(given, "weight", channels), _floats(given, "bias", channels)
    return _Recipe("group_norm", fields, dense, dense, weight, bias, struct.pack("d", given["eps"]))


_RECIPES: dict[str, Callable[[TensorSpec, Shape, Given], _Recipe | None]] = {
    "max_pool2d": _max_pool,
    "mean": _mean,
    "avg_pool2d": _resample,
    "adaptive_avg_pool2d": _resample,
    "upsample_nearest2d": _resample,
    "upsample_bilinear2d": _resample,
    "upsample_bicubic2d": _resample,
    "layer_norm": functools.partial(_of_rows, "layer_norm"),
    "rms_norm": functools.partial(_of_rows, "rms_norm"),
    "group_norm": _group_norm,
    "softmax": _softmax,
}
