"""`optimize(calibration=...)`: from the user's calls to the inputs of each graph, and a choice."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from megapick.core import state
from megapick.errors import SettingError
from megapick.optimization import examples, snapshot
from megapick.optimization.calibration import digest_of
from megapick.optimization.calls import Arguments, Call, Purpose
from megapick.optimization.compiled_graph import CompiledGraph
from megapick.optimization.owner import Declined
from megapick.optimization.runner import ModelRunner
from megapick.optimization.tracing import Traced
from megapick.runtime import layouts
from megapick.runtime.torch_internals import pytree

_MOST_CALLS = 64  # more take long and tell little more; a data loader may never end

GraphCall = tuple[CompiledGraph, list[Any]]  # with its arguments


def as_calls(calibration: Any) -> list[Arguments]:
    if isinstance(calibration, torch.Tensor | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        kind = type(calibration).__name__
        raise TypeError(f"calibration must be an iterable of calls' arguments, not a {kind}")
    calls = []
    for number, one in zip(range(_MOST_CALLS), calibration, strict=False):
        if not isinstance(one, torch.Tensor | tuple | list | Mapping):
            forms = "a tensor, a tuple of arguments or a mapping of keyword arguments"
            raise TypeError(f"calibration[{number}] must be {forms}, not a {type(one).__name__}")
        leaves, structure = pytree.tree_flatten(examples.as_arguments(one, None))
        calls.append(pytree.tree_unflatten(layouts.copies(leaves), structure))
    if not calls:
        raise SettingError("calibration holds no call")
    return calls


def calibrate(runner: ModelRunner, calls: Sequence[Arguments]) -> None:
    """Every second call is held out. The others, on the graph that most of them meet, choose."""
    calibrations, digests = runner.owner.calibrations, hashlib.sha256()
    for call in calls:
        digests.update(digest_of(pytree.tree_leaves(call)))
    with state.optimizing_lock:
        graph_calls = [_graph_calls(runner, call, number) for number, call in enumerate(calls)]
        by_weights = defaultdict(list)
        for graph, arguments in (one for own in graph_calls[::2] for one in own):
            by_weights[graph, id(graph.weight_sets.find(arguments))].append(arguments)
        held_out = [one for own in graph_calls[1::2] for one in own]
        calibrations.of_calls = digests.hexdigest()
        try:
            for (graph, _), own in sorted(by_weights.items(), key=lambda item: -len(item[1])):
                with contextlib.suppress(Declined):
                    graph.calibrate(own)
                held_out += [(graph, arguments) for arguments in own]  # unless they were used
            for graph, arguments in held_out:
                with contextlib.suppress(Declined):
                    graph.checked_variant(arguments, may_choose_again=True)
        finally:
            calibrations.of_calls = ""
            for graph, arguments in held_out:
                graph.weight_sets.find(arguments).samples.clear()


def _graph_calls(runner: ModelRunner, arguments: Arguments, number: int) -> list[GraphCall]:
    found: list[GraphCall] = []

    def note(traced: Traced, given: Sequence[Any]) -> Any:
        graph = traced.graph
        if not graph.failure:
            weights = set(graph.weight_places)
            copies = iter(layouts.copies([x for p, x in enumerate(given) if p not in weights]))
            found.append(
                (graph, [x if p in weights else next(copies) for p, x in enumerate(given)])
            )
        if traced.is_whole:
            runner.main = runner.main or traced
            raise examples.Prepared
        return graph.module.forward(*given)

    try:
        with torch.no_grad(), contextlib.suppress(examples.Prepared):
            runner(Call(runner.signature.normalised(*arguments), Purpose.CALIBRATE, note))
        if not found:  # the model then says what is wrong with the call
            with snapshot.scratch_copy(runner.model) as model:
                model.forward(*arguments[0], **arguments[1])
    except Declined:
        pass  # its real calls will warn
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise ValueError(f"the model cannot take calibration[{number}]: {error}") from error
    return found
