"""Keeping attention's masks implicit.

Under a trace, libraries spell out a mask of every query by every key. It is mostly a conjunction of
"no later than the query" and "not padding", neither of which needs that memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from megapick.graph import ir
from megapick.graph.ir import Trait, aten

_QUERIES, _KEYS = -2, -1
# For each comparison: whether its operands are swapped, and what is added, to read as `a <= b`.
_AS_AT_MOST = {"le": (False, 0), "lt": (False, 1), "ge": (True, 0), "gt": (True, 1)}


class _Positions(NamedTuple):
    """``arange(n) + offset`` along one axis, counted from the last. Any others repeat it."""

    axis: int
    offset: int


def implicit_form(mask: Node, attention: Node) -> tuple[bool, Node | None]:
    """Whether the attention is causal, and the mask that is left."""
    value = ir.known_value(mask)
    if value.dtype != torch.bool or len(value.sizes) < 2:
        return False, mask
    terms = [term for term in _conjuncts(mask) if not _is_always_true(term)]
    is_causal = any(_is_causal(term, attention) for term in terms)
    rest = [term for term in terms if not _is_causal(term, attention)]
    if not rest:
        return is_causal, None
    padding = ir.known_value(rest[0]).sizes
    is_by_keys = padding[_KEYS:] == value.sizes[_KEYS:] and padding[_QUERIES:_KEYS] in ((), (1,))
    return (is_causal, rest[0]) if is_by_keys and len(rest) == 1 else (False, mask)


def _conjuncts(node: Any) -> Iterator[Node]:
    name, operands = ir.operator_name(node), [ir.value_of(argument) for argument in node.args[:2]]
    is_of_flags = [value is not None and value.dtype == torch.bool for value in operands]
    if name == "expand" and is_of_flags[0]:
        yield from _conjuncts(node.args[0])
    elif name in ("__and__", "bitwise_and", "logical_and") and all(is_of_flags):
        for operand in node.args:
            yield from _conjuncts(operand)
    else:
        yield node


def _is_always_true(node: Node) -> bool:
    if ir.is_constant(node):
        return bool(ir.constant_of(node).all())
    if ir.operator_name(node) == "ge" and (positions := _positions(node.args[0])):
        least = ir.number_of(node.args[1])
        return least is not None and positions.offset >= least
    if ir.operator_name(node) == "eq":
        return all(map(_is_first_sequence, node.args))
    return ir.operator_name(node) in ("ones", "new_ones", "ones_like")


def _is_first_sequence(node: Any) -> bool:
    """Whether it numbers the sequences that are packed into a row, and there is just one.

    A sequence begins where a position does not follow the one before, as in
    ``(diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)``.
    """
    for name in "index", "cumsum", "ne":
        if ir.operator_name(node) != name or (name == "ne" and node.args[1] != 1):
            return False
        node = node.args[0]
    if ir.operator_name(node) != "diff":
        return False
    given = ir.arguments(node)
    positions, before = node.args[0], given["prepend"]
    if (given["n"], given["dim"], given["append"]) != (1, -1, None):
        return False
    if ir.operator_name(before) != "sub" or before.args[1:] != (1,) or before.kwargs:
        return False
    first, last_axis = before.args[0], len(ir.known_value(positions).sizes) - 1
    is_first = ir.operator_name(first) == "slice" and first.args == (positions, last_axis, 0, 1)
    steps = _positions(positions)
    return is_first and steps is not None and steps.axis == -1


def _is_causal(node: Node, attention: Node) -> bool:
    """As torch means it: a query sees the keys up to its own index."""
    query, key = (ir.known_value(operand).sizes[-2] for operand in attention.args[:2])
    if ir.known_value(node).sizes[-2:] != (query, key):
        return False
    if node.target is aten.tril.default:
        return ir.arguments(node)["diagonal"] == 0 and _is_always_true(node.args[0])  # type: ignore[arg-type]
    if ir.operator_name(node) not in _AS_AT_MOST:
        return False
    is_swapped, strictness = _AS_AT_MOST[ir.operator_name(node)]
    keys, queries = map(_positions, node.args[::-1] if is_swapped else node.args)
    if not (keys and queries) or (queries.axis, keys.axis) != (_QUERIES, _KEYS):
        return False
    return keys.offset + strictness == queries.offset


def _positions(node: Any) -> _Positions | None:
    value = ir.value_of(node)
    if value is None or value.dtype != torch.int64:
        return None
    name = ir.operator_name(node)
    if name == "expand":
        return _positions(node.args[0])
    if name == "index":
        table, indices = node.args
        steps, picks = _positions(table), _positions(indices[-1])
        is_whole = len(indices) == len(ir.known_value(table).sizes) and None not in indices
        if steps and picks and is_whole and steps.axis == -1 and picks.offset >= 0:
            return picks._replace(offset=picks.offset + steps.offset)
        return None
    axes = [axis - len(value.sizes) for axis, size in enumerate(value.sizes) if size != 1]
    if len(axes) != 1:
        return None
    own = _Positions(axes[0], 0)
    if ir.is_constant(node):
        row = ir.constant_of(node).flatten()
        return own._replace(offset=int(row[0])) if bool((row.diff() == 1).all()) else None
    if name == "arange":
        given = ir.arguments(node)
        start = given.get("start", 0)
        counts_up = type(start) is int and given.get("step", 1) == 1
        return own._replace(offset=start) if counts_up else None
    is_reshaped = name in ("unsqueeze", "squeeze") or ir.has(node, Trait.RESHAPE)
    is_shifted = name == "add" and type(node.args[1]) is int and not node.kwargs
    inner = _positions(node.args[0]) if is_reshaped or is_shifted else None
    if inner is None or ir.known_value(node.args[0]).sizes[inner.axis] != value.sizes[own.axis]:
        return None
    return own._replace(offset=inner.offset + (node.args[1] if is_shifted else 0))
