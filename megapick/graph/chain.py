"""Consecutive prepared calls in C as one call, with no Python between them."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from megapick.algorithms.compiled import library
from megapick.core.problem import TensorSpec
from megapick.graph import ir, memory
from megapick.runtime import layouts
from megapick.runtime.prepared import Operand


def sources_of(group: list[Node]) -> list[Node]:
    sources = (source for node in group for source in node.all_input_nodes)
    return [source for source in dict.fromkeys(sources) if source not in group]


def results_of(group: list[Node]) -> list[Node]:
    return [node for node in group if not set(node.users).issubset(group)]


class Chain:
    """Takes the values of `sources_of(group)`, and returns those of `results_of(group)`."""

    def __init__(self, group: list[Node], arena: torch.Tensor, offsets: Mapping[Node, int]) -> None:
        base, sources = arena.data_ptr(), sources_of(group)
        table: list[int | None] = []
        # Addresses that each call fills in: the place in the table, the source and its layout.
        self._blanks: list[tuple[int, int, TensorSpec]] = []
        for node in group:
            call = ir.c_call_of(node)
            bound: Any = call.function
            table += [ctypes.cast(p, ctypes.c_void_p).value for p in (bound.func, *bound.args)]
            for input in call.inputs:
                if not isinstance(input, Operand):
                    table.append(None if input is None else input.data_ptr())
                    continue
                source: Any = node.args[input.place]
                if source not in group:
                    assert input.layout is not None
                    self._blanks.append((len(table), sources.index(source), input.layout))
                table.append(base + offsets[source] if source in group else None)
            table += [base + offsets[node], base]
        pairs = [part for address in table for part in (0, address or 0)]
        self._table, self._rows = (ctypes.c_long * len(pairs))(*pairs), len(group)
        self._held = (arena, [ir.c_call_of(node) for node in group])  # what the table points into
        self._results = [_view(node, arena, offsets[node]) for node in results_of(group)]
        self._run = library.load().megapick_chain
        self._run.argtypes, self._run.restype = (
            [ctypes.c_void_p, ctypes.c_long, ctypes.c_char_p],
            None,
        )

    def __call__(self, *sources: torch.Tensor) -> list[torch.Tensor]:
        held = []
        for place, source, layout in self._blanks:
            held.append(layouts.as_output(sources[source], layout))
            self._table[2 * place + 1] = layouts.address_of(held[-1])
        self._run(self._table, self._rows, bytes(8))
        return self._results


def _view(node: Node, arena: torch.Tensor, offset: int) -> torch.Tensor:
    call = ir.c_call_of(node)
    elements = arena.narrow(0, offset, memory.nbytes(node)).view(call.dtype)
    return elements.as_strided(call.output.shape, call.output.strides)
