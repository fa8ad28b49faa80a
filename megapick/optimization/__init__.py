"""`optimize`, and the module that it returns."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from megapick.errors import SettingError, reraise_if_fatal, summarise
from megapick.graph.planning.planner import Options
from megapick.optimization import calibration_calls, snapshot
from megapick.optimization.drop_in import OptimizedModule, runner_of, stand_in_for, wrapper_of
from megapick.optimization.owner import Owner
from megapick.runtime import torch_internals

__all__ = ["OptimizedModule", "optimize"]


def optimize(
    model: nn.Module,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    cuda_graph: bool = False,
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
    copy: bool = True,
    precision: str | None = None,
    calibration: Any = None,
) -> OptimizedModule:
    """A module for inference that stands in for the model, tuned as a whole under the strategy.

    It learns from its first calls, or ahead of time from an example: a tuple of arguments, a single
    tensor, or a mapping of keyword arguments. It holds a snapshot of the weights, and `model` is
    left as it is. With `copy=False` it holds `model` itself, and follows its changes. `tolerance`
    is how far an output may be from the model's, as a share of its largest value. It serves inputs
    of any size; `dynamic_shapes`, as `torch.export` takes it, says which axes of the example vary.

    `precision` is the narrowest arithmetic allowed on a CPU: "bfloat16", "int8_weights" or "int8".
    Each layer takes the fastest that keeps the outputs within `tolerance`, or a default limit.
    `calibration` is an iterable of calls to choose and measure on, each in the example's form;
    without it, the example and the first calls serve.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    options = Options.checked(cuda_graph, tolerance, precision)
    if calibration is not None and precision is None:
        raise SettingError("calibration serves to choose precisions, and no precision is given")
    calls = [] if calibration is None else calibration_calls.as_calls(calibration)
    has_example = example_inputs is not None or example_kwargs is not None
    if dynamic_shapes is not None and not has_example:
        raise SettingError("dynamic_shapes describes an example, and none is given")
    if isinstance(model, OptimizedModule):
        if wrapper_of(model):
            raise ValueError("the model is optimized already, and its forward has been wrapped")
        runner_of(model).owner.expose()
        model = runner_of(model).model
    for name, module in model.named_modules():
        if module.training:
            part = f"its module {name!r}" if name else "the model"
            raise ValueError(
                f"optimize is for inference, but {part} is in training mode, where BatchNorm and "
                "dropout cannot be folded: call model.eval() first, or train with convert(model)"
            )
    held, is_private = _snapshot_of(model) if copy else (model, False)
    optimized = stand_in_for(held, Owner(type(model).__name__, options, is_private))
    if calls and not torch_internals.WHY_UNSUPPORTED:
        calls = [torch_internals.after_pre_hooks(optimized, *call) for call in calls]
        calibration_calls.calibrate(runner_of(optimized), calls)
    if has_example:
        OptimizedModule.prepare(
            optimized, example_inputs, example_kwargs, dynamic_shapes=dynamic_shapes
        )
    return optimized


def _snapshot_of(model: nn.Module) -> tuple[nn.Module, bool]:
    """With whether it shares nothing with the model."""
    try:
        twin = snapshot.take(model)
    except Exception as error:
        reraise_if_fatal(error)
        why = f"{summarise(error)}; copy=False needs no copy"
        raise TypeError(f"optimize needs a model that can be copied: {why}") from error
    return twin, snapshot.shares_nothing(twin, model)
