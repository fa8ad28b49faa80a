"""What runs a pointwise node, a norm or a pooling at each shape."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from megapick.algorithms.compiled import between, elementwise, gather, library
from megapick.core.problem import TensorSpec
from megapick.errors import warn_once
from megapick.graph import ir
from megapick.graph.execution.decisions import Decisions
from megapick.graph.execution.lowering import Lowering, Shape, Shared, spec_of
from megapick.graph.ir.pointwise import Pointwise
from megapick.runtime.prepared import Operand, PreparedCall


def lowering_for(node: Node, decisions: Decisions) -> Lowering | None:
    is_pointwise = isinstance(node.target, Pointwise)
    kind = between.POINTWISE if is_pointwise else between.KINDS.get(ir.operator_name(node))
    if kind not in decisions.kinds_in_c or not ir.value_of(node):
        return None
    if isinstance(node.target, Pointwise):
        return _OfPointwise(node, node.target, decisions)
    if kind == between.GATHER:
        return _OfEmbedding(node, node.args[:2], decisions)
    input, output = ir.value_of(node.args[0]), ir.known_value(node)
    if not input or input.kind != output.kind or input.location.type != "cpu":
        return None
    others = node.all_input_nodes[1:]
    is_fixed = all(ir.is_constant(n) or ir.info(n).size is not None for n in others)
    return _OfOperator(node, decisions) if is_fixed and input.dtype in elementwise.DTYPES else None


class _Verified(Lowering):
    """The verifier sees it at the example's shape. The kernels are the same at any other."""

    def __init__(self, node: Node, sources: Any, decisions: Decisions) -> None:
        super().__init__(node, sources)
        self._decisions = decisions
        self._is_right: bool | None = None

    def _if_right(
        self, call: PreparedCall, operands: list[Any], kind: object, shared: Shared
    ) -> PreparedCall | None:
        if self._is_right is None:
            places = [one.place for one in call.inputs if isinstance(one, Operand)]
            key = (kind, call.output, *((spec_of(operands[p]), operands[p].dtype) for p in places))
            if key not in shared:
                shared[key] = self._decisions.verify_between(call, self.by_torch, operands, places)
            if complaint := shared[key]:
                where = (
                    f"{ir.operator_name(self.node) or 'a pointwise node'} on {call.output.shape}"
                )
                warn_once(between.NAME, f"torch serves {where}, because {between.NAME} {complaint}")
            self._is_right = not complaint
        return call if self._is_right else None

    def by_torch(self, *operands: Any) -> Tensor:
        values = dict(zip(self.sources, operands, strict=True))
        args, kwargs = map_arg((self.node.args, self.node.kwargs), values.__getitem__)
        return self.node.target(*args, **kwargs)  # type: ignore[operator]


class _OfPointwise(_Verified):
    def __init__(self, node: Node, pointwise: Pointwise, decisions: Decisions) -> None:
        super().__init__(node, node.args, decisions)
        self._pointwise, self._dtype = pointwise, pointwise.dtype
        channels_last = ir.info(node).channels_last
        self._inputs = [Operand(one) if isinstance(one, int) else one for one in pointwise.inputs]
        if channels_last is None and any(map(_reads_rows, node.users)):
            channels_last = False
        self._channels_last = channels_last

    def lower(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | None:
        tensors = [operands[one.place] if isinstance(one, Operand) else one for one in self._inputs]
        specs = list(map(spec_of, tensors))
        output = TensorSpec.dense(shape, bool(self._channels_last))
        if self._channels_last is None:
            whole = [spec for spec in specs if spec.shape == shape and 0 not in spec.strides]
            output = TensorSpec.in_order(shape, whole[0].order) if whole else output
        if not all(map(functools.partial(_broadcasts_to, shape), specs)):
            return None
        program, dtypes = self._pointwise.program, (*(t.dtype for t in tensors), self._dtype)
        if (
            not set(dtypes).issubset(elementwise.READ_DTYPES)
            or self._dtype not in elementwise.DTYPES
        ):
            return None
        threads = torch.get_num_threads()
        bound = elementwise.bind(program, (*specs, output), dtypes, threads, library.target())
        if bound is None:
            return None
        inputs = (*self._inputs, None, None, None)[:4]
        call = PreparedCall(bound[0], inputs, output, bound[1], self._dtype, tensors[0].device)
        return self._if_right(call, operands, program, shared)


def _reads_rows(node: Node) -> bool:
    layer = ir.layer_of(node)
    return layer.op == "matmul" if layer else ir.has(node, ir.Trait.READS_ROWS)


def _broadcasts_to(shape: Shape, spec: TensorSpec) -> bool:
    pairs = zip(reversed(spec.shape), reversed(shape), strict=False)
    return len(spec.shape) <= len(shape) and all(own in (1, n) for own, n in pairs)


class _OfEmbedding(_Verified):
    def lower(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | None:
        table, indices = operands
        if not gather.takes(table, indices):
            return None
        if self._is_right is None:  # on a few rows, since the verifier copies its operands
            few = table[: gather.FEWEST_ROWS]
            self._if_right(gather.prepare(few, indices), [few, indices], between.GATHER, shared)
        return gather.prepare(table, indices) if self._is_right else None


class _OfOperator(_Verified):
    def __init__(self, node: Node, decisions: Decisions) -> None:
        super().__init__(node, node.all_input_nodes, decisions)
        self._make = between.OPERATORS[ir.operator_name(node)]
        self._given = {name: map_arg(a, ir.constant_of) for name, a in ir.arguments(node).items()}
        self._given["operator"] = node.target
        self._is_sized = not all(map(ir.is_constant, self.sources[1:]))
        if not self._is_sized:  # once, and not for each shape
            affine = (name for name in ("weight", "bias") if self._given.get(name) is not None)
            self._given |= {name: self._given[name].float().contiguous() for name in affine}

    def lower(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | None:
        input, given = operands[0], self._given
        if self._is_sized:
            values = dict(zip(self.sources, operands, strict=True))
            given = {name: map_arg(a, values.__getitem__) for name, a in given.items()}
        if input.dtype not in elementwise.DTYPES:
            return None
        if (recipe := self._make(spec_of(input), shape, given)) is None:
            return None
        threads = elementwise.threads_for(input.numel(), torch.get_num_threads())
        key = (recipe.function, repr(recipe.fields), recipe.epsilon, threads, input.dtype)
        if key not in shared:
            shared[key] = recipe.bind(threads, input.dtype)
        function, scratch = shared[key]
        inputs = (Operand(0, recipe.layout), recipe.weight, recipe.bias, None)
        call = PreparedCall(function, inputs, recipe.output, scratch, input.dtype, input.device)
        return self._if_right(call, operands, (recipe.function, *recipe.fields.values()), shared)
