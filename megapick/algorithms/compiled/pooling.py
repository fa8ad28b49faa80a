"""The work of pooling.c, and of the mean over an image: with channels last."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megapick.algorithms.compiled import blocking
from megapick.algorithms.compiled.between_call import BetweenCall, Given, Shape
from megapick.core.problem import TensorSpec

_PIXELS_IN_A_SUM, _MOST_SUMS = 32, 16
_STARTING_A_TASK = 8  # as long as so many pixels, or vectors of channels
_LARGEST_WINDOW = 1 << 16
_LONGEST_RESAMPLED = 2048  # its table is read off a square of this side


def _pair(value: Any) -> list[Any]:
    return (list(value) * 2 if isinstance(value, Sequence) else [value] * 2)[:2]


def _of_image(
    function: str, spec: TensorSpec, shape: Shape, *tables: Any, **sizes: Sequence[int]
) -> BetweenCall | None:
    if len(spec.shape) != 4 or not spec.is_channels_last or shape[:2] != spec.shape[:2]:
        return None
    sizes = {"in_size": spec.shape[2:], "out_size": shape[2:]} | sizes
    fields: Given = {name: (0, *size) for name, size in sizes.items()}
    fields |= {"images": shape[0], "channels": shape[1]}
    call = BetweenCall(function, fields, spec, TensorSpec.dense(shape, len(shape) == 4), *tables)
    _, rows, columns = fields["out_size"]
    return call._replace(
        split=blocking.Axis(columns, overhead=_STARTING_A_TASK), copies=shape[0] * rows
    )


def _max_pool(spec: TensorSpec, shape: Shape, given: Given) -> BetweenCall | None:
    if _pair(given["dilation"]) != [1, 1]:
        return None
    window, padding = _pair(given["kernel_size"]), _pair(given["padding"])
    stride = _pair(given["stride"] or window)
    if len(shape) != 4 or not all(0 <= n < _LARGEST_WINDOW for n in (*window, *padding, *stride)):
        return None
    return _of_image("max_pool", spec, shape, kernel=window, stride=stride, padding=padding)


def _mean(spec: TensorSpec, shape: Shape, given: Given) -> BetweenCall | None:
    if sorted(axis % 4 for axis in given.get("dim") or ()) != [2, 3] or math.prod(shape[2:]) != 1:
        return None
    pixels = math.prod(spec.shape[2:])
    if not (recipe := _of_image("mean", spec, shape, in_size=(1, pixels), out_size=(1, 1))):
        return None
    # Not by the threads, so that their number changes no sum.
    blocks = min(math.ceil(pixels / _PIXELS_IN_A_SUM), _MOST_SUMS)
    vectors = blocking.Axis(blocking.count_vectors(shape[1]), overhead=_STARTING_A_TASK)
    fields = recipe.fields | {"blocks": blocks}
    return recipe._replace(fields=fields, is_staged=True, split=vectors, copies=shape[0] * blocks)


def _resample(spec: TensorSpec, shape: Shape, given: Given) -> BetweenCall | None:
    if len(shape) != 4 or not spec.is_channels_last or given.get("divisor_override"):
        return None
    if shape[2:] == (1, 1) and torch.ops.aten.adaptive_avg_pool2d.default is given["operator"]:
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


OPERATORS = {
    "max_pool2d": _max_pool,
    "mean": _mean,
    "avg_pool2d": _resample,
    "adaptive_avg_pool2d": _resample,
    "upsample_nearest2d": _resample,
    "upsample_bilinear2d": _resample,
    "upsample_bicubic2d": _resample,
}
