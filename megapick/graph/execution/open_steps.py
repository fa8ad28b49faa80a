"""Scheduling the nodes that take their sizes in each call."""

import functools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from megapick.algorithms.compiled import elementwise, library
from megapick.algorithms.compiled.attention import AttentionCall
from megapick.algorithms.compiled.library import Bound
from megapick.core.operators import sizes
from megapick.core.problem import TensorSpec
from megapick.errors import OutsideGuardsError
from megapick.graph.execution import growth
from megapick.graph.execution.builder import NOTHING, Builder, Known, constant, in_new_buffer
from megapick.graph.execution.lowering import AttentionLowering, InPython, Lowering, Shared, spec_of
from megapick.graph.execution.open_sizes import Append
from megapick.graph.execution.schedule import Late

_MOST_BOUND = 64  # a call's equal layers ask for the same


def append(builder: Builder, node: Node, how: Append, old: Known, new: Known) -> Known | None:
    """The longer cache is made before the chain, which then writes the new rows into it."""
    spec, dtype = spec_of(new.real), new.real.dtype
    if not builder.copier(new, TensorSpec.dense(spec.shape), dtype):
        return None
    if old.real.dim() == 1:
        old = constant(
            new.real.new_empty([0 if a == how.axis else n for a, n in enumerate(spec.shape)])
        )
    extend = partial(
        growth.extended, axis=how.axis, count=spec.shape[how.axis], keeps_room=how.keeps_room
    )
    longer = builder.place(extend, old)
    late = Late(
        partial(_bound_append, spec, how.axis, dtype, torch.get_num_threads()), [longer.source]
    )
    builder.run_copy(late.bind(_layout(longer.real)), new.real, longer.real.data_ptr())
    builder.add_row(node, late, [new], longer)
    builder.caches[longer.source] = how.keeps_room
    return longer


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride()


@functools.lru_cache(_MOST_BOUND)
def _bound_append(
    new: TensorSpec, axis: int, dtype: torch.dtype, threads: int, longer: Any
) -> Bound:
    shape, strides = longer
    start, place = (shape[axis] - new.shape[axis]) * strides[axis], TensorSpec(new.shape, strides)
    bound = elementwise.bind((), (new, place), (dtype, dtype), threads, library.target(), start)
    if bound is None:
        raise OutsideGuardsError("a cache has too many axes")
    return bound


def attention(
    builder: Builder,
    lowering: AttentionLowering,
    operands: list[Known],
    varies: list[bool],
    shared: Shared,
) -> Known | None:
    """In the chain, with its sizes bound in each call. None if it is no kernel of ours."""
    for place, one in enumerate(operands):
        if varies[place] and one.owners.isdisjoint(builder.caches):  # then its strides may be any
            if (key := ("without gaps", one.source)) not in shared:
                shared[key] = builder.in_python(None, _without_gaps, one)._replace(
                    owners=one.owners
                )
            operands[place] = shared[key]
    reals = [one.real for one in operands]
    call = lowering.lower(reals, (), shared)
    if not isinstance(call, AttentionCall):
        return None
    if any(one and one.layout != spec_of(reals[one.place]) for one in call.inputs):  # type: ignore[union-attr]
        return None
    places = tuple(place for place, is_so in enumerate(varies) if is_so)
    late = Late(
        partial(_bound_attention, call, places),
        [one.source for one, is_so in zip(operands, varies, strict=True) if is_so],
    )
    result = in_new_buffer(builder.result_of(call, reals), call.output)
    inputs = [one if given else NOTHING for one, given in zip(operands, call.inputs, strict=True)]
    builder.add_row(lowering.node, late, inputs, result)
    return result


def _without_gaps(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(_MOST_BOUND)
def _bound_attention(call: AttentionCall, places: Sequence[int], *layouts: Any) -> Bound:
    specs = list(call.problem.operands)
    for place, (shape, strides) in zip(places, layouts, strict=True):
        specs[place] = TensorSpec(tuple(shape), strides)
    return call.bound_to(sizes.like(call.problem, specs))


def lowered_in_each_call(lowering: Lowering, *operands: Any) -> Tensor:
    """For a layer that reads a whole cache, or an attention that torch runs."""
    call = lowering.lower(list(operands), (), Shared())
    assert call is not None
    return call.function(*operands) if isinstance(call, InPython) else call(*operands)
