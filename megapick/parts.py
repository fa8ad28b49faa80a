"""Optimizing the largest parts of a model that cannot be captured whole."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from megapick.graph import snapshot
from megapick.graph.signature import Arguments, signature
from megapick.nn import convert_layer
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import pytree

# A smaller part would not repay the checks that each of its calls makes.
_FEWEST_WEIGHTS, _FEWEST_LAYERS = 1 << 16, 2


class Forward:
    """Takes the place of a module's `forward`, and so leaves its class, names and hooks alone."""

    def __init__(self, module: nn.Module, optimized: Callable[..., Any] | None = None) -> None:
        self.module, self.optimized = module, optimized

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.optimized or self.__wrapped__)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.module,)  # a copy runs the module's own


class Bare(nn.Module):
    """A module's own `forward`, without its hooks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.part, self.training = module, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.part).forward(self.part, *args, **kwargs)


def has_inner_hooks(module: nn.Module) -> bool:
    """One may write to the rest of the model, where the dry run of a part does not look."""
    return any(
        torch_internals.forward_hooks(inner)
        or len(torch_internals.forward_pre_hooks(inner))
        > len(snapshot.computed_by_hooks(inner) - {""})
        for inner in module.modules()
        if inner is not module
    )


def _is_worth_trying(module: nn.Module) -> bool:
    weights = [weight.numel() for weight in module.parameters() if weight.dim() > 1]
    return len(weights) >= _FEWEST_LAYERS and sum(weights) >= _FEWEST_WEIGHTS


def first_calls(twin: nn.Module, run: Callable[[], Any]) -> dict[str, Arguments]:
    """By path, the arguments of each module that might be a part. Hooks are left on `twin`."""
    calls: dict[str, Arguments] = {}
    paths = {module: path for path, module in twin.named_modules() if path}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves = pytree.tree_leaves((args, kwargs))
        if signature(leaves) and any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            calls.setdefault(paths[module], pytree.tree_map(lambda leaf: leaf, (args, kwargs)))

    for module in filter(_is_worth_trying, paths):
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(note, with_kwargs=True)
    run()
    return calls


def outside_parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """From the top down, and not into a module that is a part when its turn is over."""
    yield path, module
    if not isinstance(vars(module).get("forward"), Forward):
        for name, child in module.named_children():
            yield from outside_parts(child, f"{path}.{name}".lstrip("."))


def convert_the_rest(model: nn.Module) -> nn.Module:
    for _, module in outside_parts(model):
        if not isinstance(vars(module).get("forward"), Forward):
            convert_layer(module)
    return model
