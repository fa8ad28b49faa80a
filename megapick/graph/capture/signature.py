"""Telling one kind of call from another."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from megapick.core.problem import TensorSpec
from megapick.graph.capture.dry_run import Autocast
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import PLAIN_TYPES, pytree

_PLAIN_VALUES = (int, float, bool, str, type(None), torch.dtype, torch.device)

# Saved models hold these. A tensor's part is a plain tuple: shape, strides, dtype and device.
Signature = tuple[Hashable, ...]
Key = tuple[str, Signature]  # the structure of a call's arguments, and their leaves
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Key | None]:
    """The leaves of a call, and its key."""
    if not kwargs and all(type(argument) is torch.Tensor for argument in args):
        leaves, structure = args, ""
    else:
        flat, spec = pytree.tree_flatten((args, kwargs))
        leaves, structure = tuple(flat), repr(spec)
    kinds = signature(leaves)
    return leaves, None if kinds is None else (structure, kinds)


def signature(leaves: Sequence[Any]) -> Signature | None:
    """All that a call's example tells of it, but for its values. None if it cannot be told."""
    parts: list[Hashable] = []
    for leaf in leaves:
        if type(leaf) in PLAIN_TYPES and torch_internals.is_dense(leaf):
            parts.append((leaf.shape, leaf.stride(), leaf.dtype, leaf.device))
        elif type(leaf) in _PLAIN_VALUES:
            parts.append(repr(leaf))
        else:
            return None
    # A model may ask whether two arguments are the same tensor, and export takes them for one.
    first: dict[int, int] = {}
    parts += [first.setdefault(id(x), len(first)) for x in leaves if type(x) in PLAIN_TYPES]
    if torch_internals.is_any_autocast_enabled():
        parts.append(repr(Autocast.current().dtypes))
    return tuple(parts)


def specs_in(call: Signature) -> list[TensorSpec]:
    return [TensorSpec(tuple(part[0]), part[1]) for part in call if type(part) is tuple]


def kind_of(call: Signature) -> Signature:
    """Without sizes and strides: what one program takes for granted at every shape."""
    return tuple([(len(p[0]), *p[2:]) if type(p) is tuple else p for p in call])


def distance(one: Signature, other: Signature) -> float:
    """Between the sizes of two calls of one kind, in octaves."""
    pairs = zip(specs_in(one), specs_in(other), strict=True)
    sizes = (pair for a, b in pairs for pair in zip(a.shape, b.shape, strict=True))
    return sum(abs(math.log2((a or 1) / (b or 1))) for a, b in sizes)


def is_plain_inference(leaves: Sequence[Any]) -> bool:
    """Whether no gradient is recorded, and nothing watches torch's operators."""
    is_recorded = torch.is_grad_enabled() and any_requires_grad(leaves)
    return not (is_recorded or torch_internals.why_not_plain())


def any_requires_grad(leaves: Sequence[Any]) -> bool:
    return any(getattr(leaf, "requires_grad", False) for leaf in leaves)
