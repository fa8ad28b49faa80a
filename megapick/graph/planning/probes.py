"""Inputs like the example but with other values, since one example proves too little.

They follow from its shapes and dtypes and the range of its integers, so that a zero or NaN example
neither hides a fault nor changes the plan.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph

from megapick.core.problem import TensorSpec
from megapick.errors import suppress
from megapick.graph.capture import snapshot
from megapick.graph.capture.dry_run import DryRun, rehearse
from megapick.graph.capture.signature import Arguments
from megapick.graph.ir import Value, value_of
from megapick.graph.ir.symbols import OutsideGuards, Symbols
from megapick.runtime import layouts, torch_internals
from megapick.runtime.devices.host_memory import returning_memory
from megapick.runtime.torch_internals import pytree


class Probe(NamedTuple):
    name: str
    inputs: list[Any]
    outputs: list[Any]  # the model's own
    is_extreme: bool = False  # the model itself may lose all its digits on it


class _Recipe(NamedTuple):
    name: str
    size: float  # of the floats; 0 for a mask of ones and zeros
    is_positive: bool
    masks: tuple[int, int]  # the value at the start of a mask, and in its padding


_RECIPES = (
    _Recipe("random values", 1, False, (1, 1)),
    _Recipe("large values and padded masks", 255, True, (1, 0)),
    _Recipe("small values and inverted masks", 1e-3, False, (0, 1)),
    _Recipe("masks of floats", 0, True, (1, 0)),
)
_OFFSET = 64  # elements before a probe in its storage, in case the model reads `storage_offset`


@returning_memory()
def like(example: Sequence[Any], model: DryRun) -> list[Probe]:
    """The probes that the model accepts, with its outputs, and last the example itself."""
    tensors = [leaf for leaf in example if isinstance(leaf, torch.Tensor) and leaf.numel()]
    has_several_floats = sum(tensor.is_floating_point() for tensor in tensors) > 1
    # A bad index is an exception on a CPU, but on a GPU it ends the process.
    on_cpu = all(tensor.is_cpu for tensor in tensors)
    varies_floats = on_cpu or not model.effects.makes_indices
    probes = []
    for seed, recipe in enumerate(_RECIPES if has_several_floats else _RECIPES[:-1]):
        if model.effects.makes_indices:  # a large value might be a length
            recipe = recipe._replace(size=min(recipe.size, 1))
        for varies_integers in (True, False) if on_cpu else (False,):
            generator, made = torch.Generator().manual_seed(seed), {}
            for index, tensor in enumerate(tensors):
                if not (tensor.is_floating_point() or tensor.is_complex()):
                    values = _integers(tensor, recipe, varies_integers, generator)
                else:
                    values = _floats(tensor, recipe, index, generator) if varies_floats else tensor
                made[id(tensor)] = _placed(values, tensor)
            inputs = [made.get(id(leaf), leaf) for leaf in example]
            with suppress(Exception), model.same_random_numbers():
                probes.append(Probe(recipe.name, inputs, model(inputs), is_extreme=seed > 0))
                break
    with model.same_random_numbers():
        inputs = snapshot.copies(example)
        probes.append(Probe("the example", inputs, model(inputs)))
    # A NaN says little, and Winograd or FFT may spread it.
    return [probe for probe in probes if _is_telling(probe)] or probes[:1]


def may_resize(inputs: Sequence[Any], model: DryRun, graph: Graph) -> bool:
    """An index may be too large at another shape, and on a GPU that would end the process."""
    if all(leaf.is_cpu for leaf in inputs if isinstance(leaf, torch.Tensor)):
        return True
    values = (value_of(node) for node in graph.nodes if node.users)
    dtypes = {value.dtype for value in values if value}
    return not (model.effects.makes_indices or dtypes & {torch.int64, torch.int32})


@returning_memory()
def at_another_shape(probe: Probe, model: DryRun, symbols: Symbols) -> Probe | None:
    """One more sample and shorter sides, or as much of that as the guards allow."""
    example = symbols.example
    for more, share in ((1, 2 / 3), (1, 1 / 2), (0, 1 / 2), (1, 1)):
        shapes = [
            [
                n if type(size) is int else math.ceil(n * share) if axis else n + more
                for axis, (n, size) in enumerate(zip(spec.shape, sizes, strict=True))
            ]
            for spec, sizes in zip(example, symbols.sizes, strict=True)
        ]
        specs = [TensorSpec.in_order(s, one.order) for s, one in zip(shapes, example, strict=True)]
        if specs != example:
            with suppress(Exception), model.same_random_numbers():
                symbols.at(shapes)
                inputs = resized(probe.inputs, specs)
                other = Probe("another shape", inputs, model(inputs))
                return other if _is_telling(other) else None
    return None


def at_other_batches(leaves: Sequence[Any], symbols: Symbols) -> Iterator[list[Any]]:
    """A batch of one as a batch of two, or the other way round, if its capture excludes that."""
    example = symbols.example
    if not all(leaf.is_cpu and leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor)):
        return
    first = next((spec.shape for spec in example if spec.shape), ())
    for axis, batch in enumerate(first[: 1 + (first[1:2] == (1,))]):  # a sequence may come first
        other = 1 + (batch == 1)
        shapes = [
            [other if (a, n) == (axis, batch) else n for a, n in enumerate(spec.shape)]
            for spec in example
        ]
        try:
            symbols.at(shapes)
        except OutsideGuards:
            pairs = zip(shapes, example, strict=True)
            yield resized(leaves, [TensorSpec.in_order(shape, one.order) for shape, one in pairs])


def standing_in(model: nn.Module, call: Arguments, specs: list[TensorSpec]) -> Arguments | None:
    """The call at an example's sizes, if the model takes it so. An index may then be too large."""
    leaves, structure = pytree.tree_flatten(call)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not all(tensor.is_cpu or tensor.is_floating_point() for tensor in tensors):
        return None  # on a GPU that would end the process
    small = {id(t): t.clamp(max=1) for t in tensors if t.dtype in (torch.int64, torch.int32)}
    for given in (leaves, [small.get(id(leaf), leaf) for leaf in leaves])[: 1 + bool(small)]:
        with suppress(Exception), torch_internals.unrouted():
            args, kwargs = pytree.tree_unflatten(resized(given, specs), structure)
            rehearse(snapshot.take(model), args, kwargs)
            return args, kwargs
    return None


def resized(leaves: Sequence[Any], specs: Sequence[TensorSpec]) -> list[Any]:
    """With each tensor cut or repeated to its spec, so that its values stay valid."""
    made = {}
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    for tensor, spec in zip(tensors, specs, strict=True):
        values = tensor.detach()
        for axis, length in enumerate(spec.shape):
            places = torch.arange(length, device=tensor.device) % tensor.shape[axis]
            values = values.index_select(axis, places)
        made[id(tensor)] = layouts.copy_into(values.new_empty_strided(*spec[:2]), values)
    return [made.get(id(leaf), leaf) for leaf in leaves]


def _is_telling(probe: Probe) -> bool:
    outputs = [leaf for leaf in probe.outputs if Value.of(leaf)]
    if probe.is_extreme or not all(x.isfinite().all() for x in probe.inputs if Value.of(x)):
        return all(output.isfinite().all() for output in outputs)
    return not any(output.isnan().any() for output in outputs)


def _floats(
    example: torch.Tensor, recipe: _Recipe, index: int, generator: torch.Generator
) -> torch.Tensor:
    if index and not recipe.size:
        return _mask(example.shape, *recipe.masks)
    draw = torch.rand if recipe.is_positive else torch.randn
    dtype = torch.complex64 if example.is_complex() else torch.float32
    return draw(example.shape, generator=generator, dtype=dtype, device="cpu") * (recipe.size or 1)


def _integers(
    example: torch.Tensor, recipe: _Recipe, may_be_invalid: bool, generator: torch.Generator
) -> torch.Tensor:
    least, most = map(int, example.long().aminmax())
    if least >= 0 and most <= 1:
        mask = _mask(example.shape, *recipe.masks)
        # A table that the example reads at row 0 may have no other row.
        return mask if may_be_invalid or example.dtype == torch.bool else mask * example.cpu()
    if not may_be_invalid:
        return example
    return torch.randint(least, max(most, least + 1), example.shape, generator=generator)


def _mask(shape: torch.Size, start: int, padding: int) -> torch.Tensor:
    """The last sample is a third shorter than the others."""
    mask = torch.full(shape, start, device="cpu")
    if shape:
        last = mask[-1] if len(shape) > 1 else mask
        last[..., shape[-1] - shape[-1] // 3 :] = padding
    return mask


def _placed(values: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    spec = TensorSpec(tuple(example.shape), example.stride())
    # Not zeroed, so that the gaps of a slice take no memory.
    storage = example.new_empty(_OFFSET + spec.span)
    storage[:_OFFSET] = 0
    return layouts.copy_into(storage.as_strided(*spec[:2], _OFFSET), values)
