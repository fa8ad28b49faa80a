"""A program at one shape: chains of C functions, and torch's operators between them."""

import ctypes
import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from megapick.algorithms.compiled import bands, library
from megapick.core.problem import TensorSpec
from megapick.graph.execution import memory
from megapick.graph.execution.decisions import Meter
from megapick.graph.execution.memory import Arena, Buffer
from megapick.runtime import layouts
from megapick.runtime.prepared import CCall
from megapick.runtime.torch_internals import empty_on_cpu

_ZERO, _ARENA, _LATE_SCRATCH, _FIRST_STORAGE = range(4)  # among the bases of a chain

# A schedule finds a value by one of the next three. Anything else is a constant.


class Register:
    """An input, or the result of a step in Python. Each call has its own."""

    __slots__ = ()


class View(NamedTuple):
    buffer: Buffer
    offset: int  # in bytes
    spec: TensorSpec
    dtype: torch.dtype

    @property
    def in_arena(self) -> int:
        whole = self.buffer.whole
        return self.offset + self.buffer.offset + (whole.offset if whole else 0)


class Several(list[Any]):
    """A list with a register or a view in it."""


Values = dict[Register, Any]


def fetch(source: Any, values: Values, arena: Arena) -> Any:
    kind = type(source)
    if kind is Register:
        return values[source]
    if kind is View:
        return arena.view(source.spec, source.dtype, source.in_arena)
    return [fetch(part, values, arena) for part in source] if kind is Several else source


class Late(NamedTuple):
    """A C function that is bound in each call, to these tensors' shapes and strides."""

    bind: Callable[..., library.Bound]
    registers: Sequence[Register]


@dataclass(eq=False, slots=True)
class Row:
    """A call of a C function."""

    node: Node | None  # None for a copy
    uses: set[Any]  # the registers and buffers that must be alive
    function: CCall | Late
    operands: list[tuple[Any, TensorSpec | None]]  # four inputs and the output; how each must lie
    scratch_bytes: int
    layer: bands.Layer | None = None  # if it can run in bands
    members: Sequence["Row"] = ()  # the layers that it runs in bands

    @property
    def output(self) -> Any:
        return self.operands[-1][0]


@dataclass(eq=False, slots=True)
class PythonStep:
    node: Node | None
    uses: set[Any]
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Register
    is_placing: bool = False  # it only says where a kernel reads or writes

    def __call__(self, values: Values, arena: Arena) -> None:
        args = [fetch(source, values, arena) for source in self.args]
        kwargs = self.kwargs and {k: fetch(v, values, arena) for k, v in self.kwargs.items()}
        values[self.result] = self.function(*args, **kwargs)


class Chain:
    """Consecutive C functions as one call, with no Python between them."""

    def __init__(self, rows: list[Row]) -> None:
        """An address is a base and an offset.

        The bases are zero, the arena, the late functions' scratch, the constants' storages, the
        late functions and their arguments, and the registers. A storage is asked for its address
        on every call, since `share_memory` and `resize_` move it.
        """
        rows = [one for row in rows for one in (row, *row.members)]
        sources = (source for row in rows for source, _ in row.operands)
        storages = (t.untyped_storage() for t in sources if isinstance(t, torch.Tensor))
        self._storages = list(dict.fromkeys(storages))
        self._functions = [row.function for row in rows]  # the table points into their arguments
        self._late = [function for function in self._functions if isinstance(function, Late)]
        self._of_late = {register for late in self._late for register in late.registers}
        of_storages = {storage: _FIRST_STORAGE + i for i, storage in enumerate(self._storages)}
        of_late = itertools.count(_FIRST_STORAGE + len(self._storages))
        first_register = _FIRST_STORAGE + len(self._storages) + 2 * len(self._late)
        of_registers: dict[Any, int] = {}
        table: list[int] = []
        for row in rows:
            if isinstance(row.function, Late):
                table += (next(of_late), 0, next(of_late), 0)
            else:
                table += (_ZERO, row.function.addresses[0], _ZERO, row.function.addresses[1])
            for operand in row.operands:
                source = operand[0]
                if type(source) is View:
                    table += (_ARENA, source.in_arena)
                elif type(source) is Register:
                    table += (
                        of_registers.setdefault(operand, first_register + len(of_registers)),
                        0,
                    )
                elif source is None:
                    table += (_ZERO, 0)
                else:
                    offset = source.storage_offset() * source.itemsize
                    table += (of_storages[source.untyped_storage()], offset)
            table += (_LATE_SCRATCH if isinstance(row.function, Late) else _ARENA, 0)
        self._registers = list(of_registers)
        self._table, self._rows = array("q", table).tobytes(), len(rows)
        self._run = library.load().megapick_chain
        self._run.argtypes = [ctypes.c_char_p, ctypes.c_long, ctypes.c_char_p]

    def __call__(self, values: Values, arena: Arena) -> None:
        tensors = [
            values[register] if spec is None else _as_recorded(values[register], spec)
            for register, spec in self._registers
        ]
        constants = list(map(torch.UntypedStorage.data_ptr, self._storages))
        if 0 in constants:
            raise RuntimeError("a weight's storage has been freed")
        bases = [0, arena.address, 0, *constants]
        if self._late:
            lying = {one: (values[one].shape, values[one].stride()) for one in self._of_late}
            bound = [bind(*map(lying.__getitem__, registers)) for bind, registers in self._late]
            scratch = empty_on_cpu((max([one.scratch_bytes for one in bound]),), (1,), torch.uint8)
            bases[_LATE_SCRATCH] = scratch.data_ptr()
            bases += [address for one in bound for address in one.function.addresses]
        bases += map(layouts.address_of, tensors)
        if self._run(self._table, self._rows, array("q", bases).tobytes()):
            raise IndexError("index out of range in an embedding")


def _as_recorded(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    is_so = tensor.shape == spec.shape and tensor.stride() == spec.strides
    return tensor if is_so else layouts.as_output(tensor, spec)


Group = list[Row] | PythonStep


class Schedule:
    meter: Meter | None = None

    def __init__(
        self,
        inputs: list[Register],
        groups: list[Group],
        outputs: Several,
        uses: set[Any],
        held: int,
    ) -> None:
        """`uses` is what the outputs need, and `held` the bytes of this shape's constants."""
        self._inputs, self._outputs, self.held_bytes = inputs, outputs, held
        work = [one for group in groups for one in work_of(group)]
        scratch_bytes = max((one.scratch_bytes for one in work if type(one) is Row), default=0)
        self.arena_bytes = memory.place(_lifetimes([*(w.uses for w in work), uses]), scratch_bytes)
        last_use: dict[Any, int] = {}
        for index, group in enumerate(groups):
            for one in work_of(group):
                for used in one.uses:
                    last_use[used] = index
        finished: list[list[Register]] = [[] for _ in groups]
        for used, index in last_use.items():
            if type(used) is Register and used not in uses:
                finished[index].append(used)
        steps = [Chain(group) if isinstance(group, list) else group for group in groups]
        self.steps: list[tuple[Any, list[Register]]] = list(zip(steps, finished, strict=True))
        chains = [step for step in steps if type(step) is Chain]
        # The only chain, if no step in Python comes after it.
        self.closing_chain = chains[0] if chains and chains[0] is steps[-1] else None
        parts = [part for one in work for part in _parts_of(one)]
        # Each one's node, with whether it runs in C. None if it computes nothing.
        self.work = [(one.node, _is_in_c(one)) for one in parts]

    def run(self, inputs: Sequence[Any], arena: Arena) -> list[Any]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for step, finished in self.steps:
            step(values, arena)
            for register in finished:
                del values[register]
        return fetch(self._outputs, values, arena)


def work_of(group: Group) -> Sequence[Row | PythonStep]:
    return group if isinstance(group, list) else (group,)


def _is_in_c(work: Row | PythonStep) -> bool | None:
    if isinstance(work, Row):
        return True
    return None if work.is_placing else False


def _parts_of(work: Row | PythonStep) -> Sequence[Row | PythonStep]:
    return work.members if isinstance(work, Row) and work.members else (work,)


def _lifetimes(uses: Iterable[set[Any]]) -> list[Buffer]:
    buffers = []
    for index, used in enumerate(uses):
        for part in used:
            if type(part) is Buffer:
                buffer = part.whole or part
                if buffer.first < 0:
                    buffer.first = index
                    buffers.append(buffer)
                buffer.last = index
    return buffers
