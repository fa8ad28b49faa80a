"""Dynamo's own graph, which a program is compared with and timed against."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from megapick.errors import suppress
from megapick.graph import ir
from megapick.graph.capture.to_aten import Lowered
from megapick.graph.ir.symbols import Symbols
from megapick.graph.planning.sound_reference import SoundConvolutions
from megapick.runtime import layouts, packing
from megapick.runtime.torch_internals import TorchDispatchMode, pytree


class Reference:
    """A function from the inputs of a program to its outputs, on one set of weights."""

    def __init__(
        self,
        function: Callable[..., Any],
        lowered: Lowered,
        symbols: Symbols,
        places: list[int],
        weights: dict[int, torch.Tensor],
    ) -> None:
        """`places` are those of the inputs among the function's arguments."""
        self._function, self._lowered, self._symbols = function, lowered, symbols
        self._places, self._weights = places, weights
        self._sound = SoundConvolutions(lowered.autocast.entered)
        self._has_run = False
        self.draws = ir.draws_random_numbers(lowered.graph)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        watching = self._sound.if_needed() if self._has_run else self._sound
        self._has_run = True
        with self._lowered.autocast.entered(), watching:
            return self._run(inputs, self._weights)

    def digest_of_weights(self) -> str:
        """The same for every trace that reads these weights, in whatever order."""
        own = {packing.hash_of([weight]) for weight in self._weights.values() if weight.is_cpu}
        return hashlib.sha256(b"".join(sorted(own))).hexdigest()[:32]

    def in_float64(self, inputs: Sequence[Any]) -> list[Any]:
        weights = {place: _widened(weight) for place, weight in self._weights.items()}
        return self._run(list(map(_widened, inputs)), weights)

    def _run(self, inputs: Sequence[Any], weights: dict[int, Any]) -> list[Any]:
        sizes = self._symbols.at(inputs)
        given = weights | dict(zip(self._places, inputs, strict=True))
        given |= {place: sizes[size] for place, size in self._lowered.sizes.items()}
        written = {place: layouts.exact_copy(given[place]) for place in self._lowered.written}
        arguments = given | written
        outputs = list(self._function(*(arguments[place] for place in range(len(given)))))
        # A program's views of an input show its new values only once those are written back.
        for place, copy in written.items():
            outputs = [
                _view_like(x, given[place]) if ir.storages(x) == ir.storages(copy) else x
                for x in outputs
            ]
        return [*outputs, *written.values()]

    def same_random_numbers(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which every run draws the same, and not from the user's generator."""
        return _MadeUpDraws() if self.draws else contextlib.nullcontext()


class Captured(NamedTuple):
    reference: Reference
    graph: Graph  # with its weights as constants
    symbols: Symbols
    constants: dict[int, torch.fx.Node]  # each weight's node, by its place among the arguments


def captured(
    function: Callable[..., Any], lowered: Lowered, weights: dict[int, torch.Tensor]
) -> Captured:
    """The weights that are not among these become inputs, after the others."""
    graph = ir.copy_of(lowered.graph)
    nodes = graph.find_nodes(op="placeholder")[len(lowered.inputs) :]
    places, expressions, constants = list(lowered.inputs), list(lowered.symbols.inputs), {}
    for place, node in zip(lowered.weights, nodes, strict=True):
        if place in weights:
            with graph.inserting_before(node):
                constants[place] = ir.add_constant(graph, weights[place])
            ir.replace(node, constants[place])
        else:
            value = ir.known_value(node)
            places.append(place)
            expressions.append((*value.spec.shape, *value.spec.strides))
    symbols = lowered.symbols._replace(inputs=tuple(expressions))
    reference = Reference(function, lowered, symbols, places, weights)
    return Captured(reference, graph, symbols, constants)


def _view_like(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    return base.as_strided(view.shape, view.stride(), base.storage_offset() + view.storage_offset())


def _widened(leaf: Any) -> Any:
    return leaf.double() if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf


class _MadeUpDraws(TorchDispatchMode):
    """Saving and restoring torch's generator would rewind other threads too."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch 2.11 can never again compile `torch.cond`, as it does in eager mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if not is_seeded or "attention" in name or "scaled_dot_product" in name:
            return func(*args, **kwargs)
        if name.partition(".")[0].endswith("_"):
            return _made_up(args[0])
        location = kwargs.get("device") or next(
            (x.device for x in args if torch.is_tensor(x)), None
        )
        on_meta = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        with suppress(NotImplementedError):
            outline = func(
                *on_meta[0], **on_meta[1] | ({"device": "meta"} if "device" in kwargs else {})
            )
            return pytree.tree_map_only(
                torch.Tensor,
                lambda x: _made_up(torch.empty_like(x, device=location or "cpu")),
                outline,
            )
        return func(*args, **kwargs)


def _made_up(tensor: torch.Tensor) -> torch.Tensor:
    """They follow from the shape alone, whatever the layout. Zero is a valid index."""
    if not tensor.is_floating_point():
        return tensor.zero_()
    return tensor.copy_(
        torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    )
