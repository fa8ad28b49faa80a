"""Inputs like the example, with other values and at other sizes, since one proves too little.

They follow from its shapes and dtypes and the range of its integers, so that a zero or NaN example
neither hides a fault nor changes the plan.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from megapick.core.problem import TensorSpec
from megapick.errors import OutsideGuardsError, suppress
from megapick.graph import ir
from megapick.graph.ir.symbols import Size, Sizes, Symbols
from megapick.graph.planning.reference import Reference
from megapick.runtime import layouts
from megapick.runtime.devices.host_memory import returning_memory


class Probe(NamedTuple):
    name: str
    inputs: list[Any]
    outputs: list[Any]  # the reference's


def may_vary(inputs: Sequence[Any], graph: Graph) -> bool:
    """A bad index is an exception on a CPU, but on a GPU it ends the process."""
    if all(leaf.is_cpu for leaf in inputs if isinstance(leaf, torch.Tensor)):
        return True
    dtypes = {value.dtype for node in graph.nodes if node.users and (value := ir.value_of(node))}
    return not (dtypes & {torch.int64, torch.int32} or ir.draws_random_numbers(graph))


@returning_memory()
def like(example: Sequence[Any], reference: Reference, varies: bool) -> list[Probe]:
    """One with random values if the model takes it, and the example itself. That may raise."""
    with reference.same_random_numbers():
        probes = [Probe("the example", list(example), reference(example))]
    for varies_integers in (True, False) if varies else ():
        generator = torch.Generator().manual_seed(0)
        inputs = [_varied(leaf, varies_integers, generator) for leaf in example]
        with suppress(Exception), reference.same_random_numbers():
            probes.insert(0, Probe("random values", inputs, reference(inputs)))
            break
    return [probe for probe in probes if _is_telling(probe)] or probes[:1]


@returning_memory()
def at_another_shape(probe: Probe, reference: Reference, symbols: Symbols) -> Probe | None:
    """One more sample and shorter sides, or as much of that as the guards allow."""
    given, batch = symbols.at(probe.inputs), batch_symbols(symbols, probe.inputs)
    lengths = _length_symbols(symbols, probe.inputs)
    for more, share in ((1, 2 / 3), (1, 1 / 2), (0, 1 / 2), (1, 1)):
        other = {s: given[s] + more if s in batch else math.ceil(given[s] * share) for s in lengths}
        if any(other[name] != given[name] for name in other):
            with suppress(Exception), reference.same_random_numbers():
                inputs = at_sizes(probe.inputs, symbols, other)
                found = Probe("another shape", inputs, reference(inputs))
                return found if _is_telling(found) else None
    return None


def batch_symbols(symbols: Symbols, inputs: Sequence[Any]) -> list[Size]:
    """The first axes that are as long as the first input's. A trace need not know them equal."""
    pairs = zip(symbols.inputs, inputs, strict=True)
    firsts = {sizes[0]: len(x) for sizes, x in pairs if torch.is_tensor(x) and x.dim()}
    batch = next(iter(firsts.values()), None)
    return [size for size, length in firsts.items() if type(size) is str and length == batch]


def _length_symbols(symbols: Symbols, inputs: Sequence[Any]) -> list[str]:
    pairs = zip(symbols.inputs, inputs, strict=True)
    lengths = (size for sizes, x in pairs if torch.is_tensor(x) for size in sizes[: x.dim()])
    return [size for size in dict.fromkeys(lengths) if type(size) is str]


def at_sizes(inputs: Sequence[Any], symbols: Symbols, changes: dict[Any, int]) -> list[Any]:
    """The inputs with these symbols changed. Raises if that is outside the guards."""
    given = symbols.at(inputs)
    sizes, made = Sizes(given | changes), []
    for expressions, input in zip(symbols.inputs, inputs, strict=True):
        is_tensor = isinstance(input, torch.Tensor)
        made.append(resized(input, sizes[expressions[: input.dim()]]) if is_tensor else input)
    found = symbols.checked_at(made, ["an input"] * len(made))
    for expressions, input in zip(symbols.inputs, made, strict=True):
        if isinstance(input, torch.Tensor) and not TensorSpec(
            input.shape, input.stride()
        ).has_strides(found[expressions[input.dim() :]]):
            raise OutsideGuardsError("an input lies otherwise than in the trace")
    return made


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut or repeated, so that its values stay valid."""
    if tuple(shape) == tensor.shape:
        return tensor
    values, order = tensor.detach(), TensorSpec(tuple(tensor.shape), tensor.stride()).order
    for axis, length in enumerate(shape):
        places = torch.arange(length, device=tensor.device) % tensor.shape[axis]
        values = values.index_select(axis, places)
    return layouts.copy_into(
        values.new_empty_strided(*TensorSpec.in_order(shape, order)[:2]), values
    )


def _is_telling(probe: Probe) -> bool:
    outputs = [leaf for leaf in probe.outputs if ir.has_strides(leaf)]
    if not all(x.isfinite().all() for x in probe.inputs if ir.has_strides(x)):
        return all(output.isfinite().all() for output in outputs)
    return not any(output.isnan().any() for output in outputs)


def _varied(example: Any, varies_integers: bool, generator: torch.Generator) -> Any:
    if not isinstance(example, torch.Tensor) or not example.numel():
        return example
    if example.is_floating_point() or example.is_complex():
        dtype = torch.complex64 if example.is_complex() else torch.float32
        values = torch.randn(example.shape, generator=generator, dtype=dtype, device="cpu")
    else:
        values = _integers(example, varies_integers, generator)
    return layouts.copy_into(example.new_empty_strided(example.shape, example.stride()), values)


def _integers(
    example: torch.Tensor, may_be_invalid: bool, generator: torch.Generator
) -> torch.Tensor:
    least, most = map(int, example.long().aminmax())
    if least >= 0 and most <= 1:
        mask = _padded_mask(example.shape)
        # A table that the example reads at row 0 may have no other row.
        return mask if may_be_invalid or example.dtype == torch.bool else mask * example.cpu()
    if not may_be_invalid:
        return example
    return torch.randint(
        least, max(most, least + 1), example.shape, generator=generator, device="cpu"
    )


def _padded_mask(shape: torch.Size) -> torch.Tensor:
    """The last sample is a third shorter than the others."""
    mask = torch.ones(shape, dtype=torch.int64, device="cpu")
    if shape:
        last = mask[-1] if len(shape) > 1 else mask
        last[..., shape[-1] - shape[-1] // 3 :] = 0
    return mask
