"""Finding the largest parts of a model that cannot be captured whole."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from megapick.errors import suppress
from megapick.graph.capture import snapshot
from megapick.graph.capture.dry_run import rehearse
from megapick.graph.capture.signature import Arguments, signature
from megapick.nn import convert_layer
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import pytree
from megapick.tuning.closeness import distance

# A smaller part would not repay the checks that each of its calls makes.
_FEWEST_WEIGHTS, _FEWEST_LAYERS = 1 << 16, 2
_ROUNDING = {torch.float16: 1e-3, torch.bfloat16: 1e-2}  # between two equal calls; else 1e-5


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


def first_calls(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Arguments]:
    """By path, the arguments of each module that might be a part."""
    twin, others = snapshot.take(model), {}
    with suppress(Exception):
        others = _calls_within(twin, *pytree.tree_map_only(torch.Tensor, _altered, (args, kwargs)))
    calls = _calls_within(twin, args, kwargs)
    # A global that the model sets for its modules would be a constant in a part. It shows when
    # the other input's call is repeated, now that the global is the example's.
    return {
        path: call
        for path, (call, _) in calls.items()
        if path not in others or _repeats(twin.get_submodule(path), *others[path])
    }


def _altered(tensor: torch.Tensor) -> torch.Tensor:
    rolled = tensor.roll(1, -1) if tensor.dim() else tensor
    return 0.1 + 0.7 * rolled if tensor.is_floating_point() else rolled


def _calls_within(twin: nn.Module, args: Any, kwargs: Any) -> dict[str, tuple[Arguments, Any]]:
    """The first of each, with the leaves of its output."""
    calls: dict[nn.Module, Arguments] = {}
    outputs: dict[nn.Module, list[Any]] = {}

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if signature(leaves) and any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            calls.setdefault(module, pytree.tree_unflatten(snapshot.copies(leaves), structure))

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if module in calls and module not in outputs:
            outputs[module] = snapshot.copies(pytree.tree_leaves(output))

    paths = {module: path for path, module in twin.named_modules() if path}
    with contextlib.ExitStack() as hooks:
        for module in filter(_is_worth_trying, paths):
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after, prepend=True))
        rehearse(twin, args, kwargs)
    return {paths[module]: (calls[module], output) for module, output in outputs.items()}


def _repeats(module: nn.Module, call: Arguments, expected: list[Any]) -> bool:
    with suppress(Exception):
        pairs = zip(pytree.tree_leaves(rehearse(Bare(module), *call)), expected, strict=True)
        tensors = [pair for pair in pairs if isinstance(pair[1], torch.Tensor)]
        return all(distance(*pair) <= _ROUNDING.get(pair[1].dtype, 1e-5) for pair in tensors)
    return False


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
