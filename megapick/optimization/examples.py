"""Tracing and tuning ahead of time, on an example."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from megapick.core import state
from megapick.errors import NotTunedError, SettingError, reraise_if_fatal, summarise, warn_once
from megapick.graph.planning import probes
from megapick.optimization import snapshot
from megapick.optimization.owner import Declined
from megapick.optimization.runner import Arguments, Call, Runner, Traced
from megapick.runtime import layouts
from megapick.runtime.torch_internals import dynamo, pytree


class Prepared(Exception):
    """Ends the call before it has run, so that it has no side effect."""


def as_arguments(inputs: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), {**inputs, **(kwargs or {})}
    if not isinstance(inputs, torch.Tensor | tuple | list | None):
        raise TypeError(f"example_inputs must be a tuple of arguments, not {type(inputs).__name__}")
    args = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs or ())
    return args, dict(kwargs or {})


def prepare(runner: Runner, example: Arguments, dynamic_shapes: Any) -> None:
    """For the example, and for the batch that Dynamo tells from it: one, or more than one."""
    leaves, structure = pytree.tree_flatten(example)
    with state.optimizing_lock:
        copied = pytree.tree_unflatten(_copies(leaves), structure)
        traced = _prepare_one(runner, copied, dynamic_shapes)
        runner.main = traced or runner.main
        if dynamic_shapes is not None or runner.owner.options.cuda_graph:
            return
        if traced and traced.graph.report.chosen != "optimized":
            return
        for other in _at_other_batches(leaves):
            why_not_whole, fallbacks = runner.why_not_whole, runner.owner.fallbacks.copy()
            try:
                _prepare_one(runner, pytree.tree_unflatten(other, structure), None, is_made_up=True)
            except NotTunedError:
                pass  # only the user's own calls must have been tuned
            except Exception as error:  # the model need not take such a batch
                reraise_if_fatal(error)
            runner.why_not_whole, runner.owner.fallbacks = why_not_whole, fallbacks


def _prepare_one(
    runner: Runner, example: Arguments, dynamic_shapes: Any, is_made_up: bool = False
) -> Traced | None:
    """Returns the trace, if the model is one graph."""
    if dynamic_shapes is not None:
        try:
            dynamo.mark_axes(runner.model, *example, dynamic_shapes)
        except Exception as error:
            reraise_if_fatal(error)
            raise SettingError(
                f"dynamic_shapes does not fit {runner.owner.name}: {summarise(error)}"
            ) from error
    met: list[Traced] = []
    warnings: list[str | None] = []

    def plan(traced: Traced, arguments: Sequence[Any]) -> None:
        met.append(traced)
        variant, _ = traced.graph.variant_for(arguments, is_example=not is_made_up)
        warnings.append(variant.outcome.warning)
        raise Prepared

    call = Call(
        runner.in_order(*example),
        is_example=True,
        has_marked_axes=dynamic_shapes is not None,
        intercept=plan,
        is_made_up=is_made_up,
    )
    try:
        with torch.no_grad():
            runner(call)
    except Prepared:
        pass
    except Declined as declined:
        if not is_made_up:  # its operators are tuned now, and a bad example raises
            with snapshot.leaving_no_trace(runner.model) as model:
                declined.run(partial(model.forward, *example[0], **example[1]))
    for warning in () if is_made_up else filter(None, warnings):
        warn_once(warning, warning)
    return met[0] if met else None


def _copies(leaves: Sequence[Any]) -> list[Any]:
    """A model may write to its inputs, or take a gradient by them."""
    copies = layouts.copies(leaves)
    for leaf, copy in zip(leaves, copies, strict=True):
        if isinstance(leaf, torch.Tensor) and leaf.is_leaf and leaf.requires_grad:
            copy.requires_grad_()
    return copies


def _at_other_batches(leaves: Sequence[Any]) -> Iterator[list[Any]]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    # On a GPU, an index that the other batch puts out of range would end the process.
    if not all(
        t.numel() and t.layout is torch.strided and (t.is_cpu or t.is_floating_point())
        for t in tensors
    ):
        return
    first = next((tensor.shape for tensor in tensors if tensor.dim() > 1), ())
    for axis, batch in enumerate(first[: 1 + (first[1:2] == (1,))]):  # a sequence may come first
        other = 1 + (batch == 1)
        made = {
            id(t): probes.resized(
                t, [other if (a, n) == (axis, batch) else n for a, n in enumerate(t.shape)]
            )
            for t in tensors
        }
        yield layouts.copies([made.get(id(leaf), leaf) for leaf in leaves])
