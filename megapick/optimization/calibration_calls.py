"""`optimize(calibration=...)`: from the user's calls to the inputs of each graph, and a choice."""

import contextlib
import copy
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from megapick.core import state
from megapick.errors import SettingError, reraise_if_fatal
from megapick.graph.planning.precision.errors import Errors, Squares
from megapick.optimization import examples, snapshot
from megapick.optimization.calibration import Precisions, digest_of
from megapick.optimization.calls import Arguments, Call, Purpose
from megapick.optimization.compiled_graph import CompiledGraph
from megapick.optimization.owner import Declined
from megapick.optimization.runner import ModelRunner
from megapick.optimization.tracing import Traced
from megapick.runtime import layouts
from megapick.runtime.torch_internals import pytree

_MOST_CALLS = 64  # more take long and tell little more; a data loader may never end
_MOST_TRIES = 5  # on a model with graph breaks; in the last all is wide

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
    precisions, digests = runner.owner.precisions, hashlib.sha256()
    for call in calls:
        digests.update(digest_of(pytree.tree_leaves(call)))
    with state.optimizing_lock:
        graph_calls = [_graph_calls(runner, call, number) for number, call in enumerate(calls)]
        by_weights = defaultdict(list)
        for graph, arguments in (one for own in graph_calls[::2] for one in own):
            by_weights[graph, id(graph.weight_sets.find(arguments))].append(arguments)
        held_out = [one for own in graph_calls[1::2] for one in own]
        precisions.of_calls = digests.hexdigest()
        try:
            for (graph, _), own in sorted(by_weights.items(), key=lambda item: -len(item[1])):
                with contextlib.suppress(Declined):
                    graph.calibrate(own)
                held_out += [(graph, arguments) for arguments in own]  # unless they were used
            _check(held_out, precisions)
            if runner.traces.breaks:
                _check_whole(runner, calls[1::2] or calls)
        finally:
            precisions.of_calls = ""
            for graph, arguments in held_out:
                graph.weight_sets.find(arguments).samples.clear()


def _check(held_out: Sequence[GraphCall], precisions: Precisions) -> None:
    """Until all that are left have passed under one choice."""
    choices = None
    while choices != (latest := [one.choice for one in precisions.known.values()]):
        choices = latest
        for graph, arguments in held_out:
            with contextlib.suppress(Declined):
                graph.checked_variant(arguments, may_choose_again=True)


def _check_whole(runner: ModelRunner, calls: Sequence[Arguments]) -> None:
    """The errors of a model's pieces add up, so all are held lower until the whole is within."""
    precisions = runner.owner.precisions
    limit = next((one.choice.limit for one in precisions.known.values() if one.choice), None)
    for tries_left in reversed(range(_MOST_TRIES)):
        errors = reduce(Errors.and_, (_errors_of_whole(runner, call) for call in calls))
        precisions.of_whole = errors
        pieces = [(one, one.choice) for one in precisions.known.values() if one.choice]
        if not (limit and tries_left) or limit.measure(errors) <= limit.amount:
            return
        share = limit.amount / limit.measure(errors) if tries_left > 1 else 0
        for one, choice in pieces:
            one.refute(limit._replace(amount=share * limit.measure(choice.errors)))


def _errors_of_whole(runner: ModelRunner, call: Arguments) -> Errors:
    def by_program(traced: Traced, arguments: Sequence[Any]) -> Any:
        with contextlib.suppress(Declined):
            return traced.graph.answer(arguments, is_real=False)
        return traced.graph.module.forward(*arguments)

    args, kwargs = copy.deepcopy(call)
    with snapshot.scratch_copy(runner.model) as model:
        expected = model.forward(*args, **kwargs)
    with torch.no_grad():
        arguments = runner.signature.normalised(*copy.deepcopy(call))
        actual = runner(Call(arguments, Purpose.CALIBRATE, by_program))
    ours, theirs = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    return (
        Errors.of_call(ours, theirs)
        if len(ours) == len(theirs)
        else Errors(1, math.inf, (Squares(1, 0),))
    )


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
        reraise_if_fatal(error)
        raise ValueError(f"the model cannot take calibration[{number}]: {error}") from error
    return found
