"""C functions for what lies between the layers, so that a chain of them is not broken."""

import math
import struct
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from megapick.algorithms.compiled import library
from megapick.core.algorithm import Attributes, Step
from megapick.core.problem import TensorSpec
from megapick.core.trial import Limits, Trial
from megapick.errors import logger, reraise_if_fatal, warn_once
from megapick.graph import ir
from megapick.runtime import c_compiler
from megapick.runtime.prepared import Operand, PreparedCall
from megapick.tuning.known_answer import compare_function

NAME = "c_between"

_ELEMENTS_PER_THREAD = 1 << 14


class _Recipe(NamedTuple):
    function: str
    arguments: dict[str, Any]
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    details: bytes = b""


def are_allowed(limits: Limits) -> bool:
    trial = Trial((Step(NAME, "1", NAME),), Attributes(), 0)
    return limits.objection(trial) is None and not library.why_missing()


def substitute(node: Node, values: dict[Node, Any]) -> None:
    """Put a C function in the node's place, if there is one and it passes the verifier."""
    name = ir.operator_name(node)
    if name not in _RECIPES or not ir.value_of(node) or not ir.value_of(node.args[0]):
        return
    source, *others = node.all_input_nodes
    input = values[source]
    if input.dtype != torch.float32 or not input.is_cpu or not input.numel():
        return
    spec, shape = TensorSpec(tuple(input.shape), input.stride()), ir.known_value(node).spec.shape
    given = {key: ir.constant_of(value) for key, value in ir.arguments(node).items()}
    recipe = _RECIPES[name](spec, shape, given) if all(map(ir.is_constant, others)) else None
    if recipe is None:
        return
    threads = max(1, min(torch.get_num_threads(), spec.numel // _ELEMENTS_PER_THREAD))
    try:
        function = library.bind(
            recipe.function, [recipe.arguments | {"threads": threads}], None, recipe.details
        )
    except (c_compiler.CompileError, OSError) as error:
        reraise_if_fatal(error)
        logger.info("torch serves %s", node.name, exc_info=True)
        return
    output = TensorSpec.dense(shape, name != "layer_norm" and len(shape) == 4)
    inputs = (Operand(0, spec), recipe.weight, recipe.bias, None)
    call = PreparedCall(function, inputs, output, 0, input.dtype, input.device)

    def in_float64(input: torch.Tensor) -> torch.Tensor:
        wide = {source: input} | {other: values[other].double() for other in others}
        args, kwargs = map_arg((node.args, node.kwargs), wide.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    if complaint := compare_function(call, in_float64, spec).complaint:
        warn_once(NAME, f"torch serves {name} on {spec.shape}, because {NAME} {complaint}")
    else:
        node.args, node.kwargs, ir.info(node).replaces = (source,), {}, name
        ir.make_c_call(node, call)


def _image(spec: TensorSpec) -> dict[str, Any] | None:
    if len(spec.shape) != 4 or not spec.is_channels_last:
        return None
    return {"images": spec.shape[0], "channels": spec.shape[1], "in_size": (1, *spec.shape[2:])}


def _max_pool(spec: TensorSpec, shape: tuple[int, ...], given: dict[str, Any]) -> _Recipe | None:
    def pair(value: Any) -> list[int]:
        return ([value] * 2 if isinstance(value, int) else list(value) * 2)[:2]

    image, window = _image(spec), pair(given["kernel_size"])
    if image is None or pair(given["dilation"]) != [1, 1]:
        return None
    sizes = {
        "out_size": shape[2:],
        "kernel": window,
        "stride": pair(given["stride"] or window),
        "padding": pair(given["padding"]),
    }
    return _Recipe("max_pool", image | {name: (0, *size) for name, size in sizes.items()})


def _mean(spec: TensorSpec, shape: tuple[int, ...], given: dict[str, Any]) -> _Recipe | None:
    image, axes = _image(spec), given.get("dim", (2, 3) if "output_size" in given else ())
    if image is None or given.get("dtype") or sorted(axis % 4 for axis in axes or ()) != [2, 3]:
        return None
    image["in_size"] = (1, 1, math.prod(spec.shape[2:]))
    return _Recipe("mean", image) if math.prod(shape[2:]) == 1 else None


def _layer_norm(spec: TensorSpec, shape: tuple[int, ...], given: dict[str, Any]) -> _Recipe | None:
    if not spec.is_contiguous or not math.isfinite(given["eps"]):
        return None
    width = math.prod(given["normalized_shape"])
    weight, bias = (
        torch.full((width,), neutral, dtype=torch.float32, device="cpu")
        if t is None
        else t.contiguous()
        for t, neutral in [(given["weight"], 1), (given["bias"], 0)]
    )
    sizes = {"images": spec.numel // width, "channels": width}
    return _Recipe("layer_norm", sizes, weight, bias, struct.pack("d", given["eps"]))


_RECIPES = {
    "max_pool2d": _max_pool,
    "adaptive_avg_pool2d": _mean,
    "mean": _mean,
    "layer_norm": _layer_norm,
}
