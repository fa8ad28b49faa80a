"""The work of norms.c: LayerNorm, RMSNorm, GroupNorm and softmax."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from megapick.algorithms.compiled import blocking
from megapick.algorithms.compiled.between_call import BetweenCall, Given, Shape
from megapick.core.problem import TensorSpec

_CHANNELS_AT_ONCE = 64


def _floats(given: Given, name: str, count: int) -> Tensor:
    if given.get(name) is None:
        return torch.full((count,), name == "weight", dtype=torch.float32, device="cpu")
    return given[name].float().contiguous()


def _of_rows(function: str, spec: TensorSpec, shape: Shape, given: Given) -> BetweenCall | None:
    # With none given, torch takes that of the type it computes in.
    epsilon = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    width, dense = math.prod(given["normalized_shape"]), TensorSpec.dense(shape)
    weight, bias = _floats(given, "weight", width), _floats(given, "bias", width)
    if shape != spec.shape or spec.numel % width or {weight.numel(), bias.numel()} != {width}:
        return None
    fields = {"images": spec.numel // width, "channels": width}
    return BetweenCall(function, fields, dense, dense, weight, bias, epsilon)


def _softmax(spec: TensorSpec, shape: Shape, given: Given) -> BetweenCall | None:
    """Along the axis that is innermost in memory."""
    if not shape or shape != spec.shape or spec.strides[given["dim"]] != 1:
        return None
    axis = given["dim"] % len(shape)
    dense = TensorSpec.in_order(shape, [*(a for a in spec.order if a != axis), axis])
    fields = {"images": spec.numel // shape[axis], "channels": shape[axis]}
    return BetweenCall("softmax", fields, dense, dense)


def _group_norm(spec: TensorSpec, shape: Shape, given: Given) -> BetweenCall | None:
    (images, channels), pixels, groups = shape[:2], math.prod(shape[2:]), given["num_groups"]
    if shape != spec.shape or groups < 1 or channels % groups:
        return None
    dense = TensorSpec.dense(shape, spec.is_channels_last and not spec.is_contiguous)
    fields = {"images": images, "groups": groups, "channels": channels // groups}
    fields |= {"in_image": channels * pixels, "in_channel": dense.strides[1]}
    # With channels last, a task takes as many groups as fill some cache lines.
    at_once = _CHANNELS_AT_ONCE * groups / channels if dense.strides[1] == 1 else 1
    split = blocking.Axis(groups, at_once, overhead=at_once / 4)
    fields |= {"in_size": (1, 1, pixels)}
    weight, bias = _floats(given, "weight", channels), _floats(given, "bias", channels)
    if {weight.numel(), bias.numel()} != {channels}:
        return None
    return BetweenCall(
        "group_norm", fields, dense, dense, weight, bias, given["eps"], split=split, copies=images
    )


OPERATORS: dict[str, Callable[[TensorSpec, Shape, Given], BetweenCall | None]] = {
    "layer_norm": functools.partial(_of_rows, "layer_norm"),
    "rms_norm": functools.partial(_of_rows, "rms_norm"),
    "group_norm": _group_norm,
    "softmax": _softmax,
}
