"""Opening what releases 0.1.0 and 0.2.0 stored of an optimized model."""

from typing import Any

from torch import nn


class Variants:
    """As they pickled the plan for one kind of input."""

    def __init__(self, shipment: Any = None, dynamic_shapes: Any = None) -> None:
        self.shipment = shipment


class Part(nn.Module):
    """As they pickled a part of a model that could not be captured whole, and its wrapper."""


class Forward:
    """It stood in the place of such a part's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


def optimized_module(saved: dict[str, Any]) -> tuple[nn.Module, Any, list[Any], bool]:
    """The model, the options, the shipments, and whether the model is private."""
    model, shipments = saved["_modules"]["model"], []
    for module in model.modules():
        if isinstance(vars(module).get("forward"), Forward):
            del module.forward
    for owner in saved, *map(vars, saved.get("_parts", {}).values()):
        for (_, signature), variants in owner["_variants"].items():
            if variants and variants.shipment:
                lengths = tuple(n for part in signature if type(part) is tuple for n in part[0])
                shipments.append(variants.shipment._replace(lengths=lengths))
    for name, hooks in saved.items():
        if name.startswith("_forward") and "hooks" in name:
            vars(model)[name].update(hooks)
    return (
        model,
        (saved["_cuda_graph"], saved.get("_tolerance")),
        shipments,
        not saved.get("_is_exposed", True),
    )


def strip_model_prefix(given: dict[str, Any], prefix: str, model: nn.Module) -> None:
    """Their keys began with `model.`. The model may have a part of that name itself."""
    names = {key.removeprefix(prefix) for key in given if key.startswith(prefix)}
    own = model.state_dict().keys()
    if len(names & {f"model.{name}" for name in own}) > len(names & own):
        old = [name for name in names if name.startswith("model.")]
        given.update(
            {prefix + name.removeprefix("model."): given.pop(prefix + name) for name in old}
        )
