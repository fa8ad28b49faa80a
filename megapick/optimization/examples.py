"""Tracing and tuning ahead of time, on an example."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from megapick.core import state
from megapick.errors import (
    NotTunedError,
    SettingError,
    reraise_if_fatal,
    summarise,
    suppress,
    warn_once,
)
from megapick.graph.planning import probes
from megapick.optimization import snapshot
from megapick.optimization.calls import Arguments, Call, Purpose
from megapick.optimization.owner import Declined
from megapick.optimization.runner import ModelRunner
from megapick.optimization.tracing import Traced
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


def prepare(runner: ModelRunner, example: Arguments, dynamic_shapes: Any) -> None:
    """For the example, and for the batch that Dynamo tells from it: one, or more than one."""
    leaves, structure = pytree.tree_flatten(example)
    with state.optimizing_lock:
        _prepare_example(runner, pytree.tree_unflatten(_copies(leaves), structure), dynamic_shapes)
        if dynamic_shapes is not None or runner.owner.options.cuda_graph:
            return
        if runner.main and runner.main.graph.report.chosen != "optimized":
            return
        fallbacks = runner.owner.fallbacks.copy()
        for other in _at_other_batches(leaves):
            # The model need not take such a batch, and only the user's calls must have been tuned.
            with contextlib.suppress(NotTunedError), suppress(Exception):
                _plan(runner, pytree.tree_unflatten(other, structure), Purpose.PREPARE_OTHER_BATCH)
        runner.owner.fallbacks = fallbacks


def _prepare_example(runner: ModelRunner, example: Arguments, dynamic_shapes: Any) -> None:
    if dynamic_shapes is not None:
        try:
            dynamo.mark_axes(runner.model, *example, dynamic_shapes)
        except Exception as error:
            reraise_if_fatal(error)
            why = f"dynamic_shapes does not fit {runner.owner.name}: {summarise(error)}"
            raise SettingError(why) from error
    try:
        warning = _plan(runner, example, Purpose.PREPARE, dynamic_shapes is not None)
    except Declined as declined:  # its operators are tuned now, and a bad example raises
        with snapshot.scratch_copy(runner.model) as model:
            declined.run(partial(model.forward, *example[0], **example[1]))
    else:
        if warning:
            warn_once(warning, warning)


def _plan(
    runner: ModelRunner, example: Arguments, purpose: Purpose, has_marked_axes: bool = False
) -> str | None:
    """Returns the warning that its program has."""

    def plan_and_stop(traced: Traced, arguments: Sequence[Any]) -> None:
        if purpose is Purpose.PREPARE:
            runner.main = traced
        variant, _ = traced.graph.variant_for(arguments, is_example=purpose is Purpose.PREPARE)
        raise Prepared(variant.outcome.warning)

    try:
        with torch.no_grad():
            arguments = runner.signature.normalised(*example)
            runner(Call(arguments, purpose, plan_and_stop, has_marked_axes))
    except Prepared as prepared:
        return prepared.args[0]
    return None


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
    first = next((tensor.shape for tensor in tensors if tensor.dim() > 1), None)
    if first is None:
        return
    batch_axes = [0, 1] if first[1] == 1 else [0]  # a sequence may come first
    for axis in batch_axes:
        made = {id(tensor): _with_other_batch(tensor, axis, first[axis]) for tensor in tensors}
        yield layouts.copies([made.get(id(leaf), leaf) for leaf in leaves])


def _with_other_batch(tensor: torch.Tensor, axis: int, batch: int) -> torch.Tensor:
    shape = list(tensor.shape)
    if shape[axis : axis + 1] == [batch]:
        shape[axis] = 2 if batch == 1 else 1
    return probes.resized(tensor, shape)
