"""Collecting a schedule's steps: C functions into chains, and Python between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from megapick.algorithms.compiled import elementwise, library
from megapick.algorithms.compiled.library import Bound
from megapick.core.problem import TensorSpec
from megapick.graph.execution.lowering import spec_of
from megapick.graph.execution.memory import Buffer
from megapick.graph.execution.schedule import Group, Late, PythonStep, Register, Row, Values, View
from megapick.runtime import layouts, torch_internals
from megapick.runtime.prepared import PreparedCall

FOREIGN = frozenset(["an input or a constant"])


class Known(NamedTuple):
    real: Any  # in this call
    source: Any  # where a schedule finds it
    owners: frozenset[Any] = FOREIGN  # the buffers and registers whose memory it may share

    @property
    def is_constant(self) -> bool:
        return self.source is self.real


def constant(value: Any) -> Known:
    return Known(value, value)


NOTHING = constant(None)


class Builder:
    def __init__(self, may_use_c: bool, *, chains: bool, defers_c: bool = False) -> None:
        self._may_use_c, self._chains, self.defers_c = may_use_c, chains, defers_c
        self.values: Values = {}  # that the deferred functions read and write
        self.groups: list[Group] = []
        self._chain: list[Row] = []  # still open
        self._written: set[Any] = set()  # by that chain
        self.caches: dict[Register, bool] = {}  # that rows append to, and whether each has room
        self._blanks: dict[tuple[TensorSpec, torch.dtype], Tensor] = {}

    def result_of(self, call: PreparedCall, operands: list[Any]) -> Tensor:
        return self._blank(call) if self.defers_c else call(*operands)

    def _blank(self, call: PreparedCall) -> Tensor:
        spec, dtype = key = call.output, call.dtype
        if (blank := self._blanks.get(key)) is None:
            blank = torch_internals.empty_on_cpu((*spec.shape,), spec.strides, dtype)
            self._blanks[key] = blank
        return blank

    def copier(self, one: Known, spec: TensorSpec, dtype: torch.dtype) -> Bound | None:
        real, dtypes = one.real, (one.real.dtype, dtype)
        if not (self._may_use_c and real.is_cpu and spec.numel and not real.is_neg()):
            return None
        if not set(dtypes).issubset(elementwise.DTYPES) or real.shape != spec.shape:
            return None
        threads = torch.get_num_threads()
        return elementwise.bind((), (spec_of(real), spec), dtypes, threads, library.target())

    def in_c(self, one: Known, spec: TensorSpec, real: Tensor | None = None) -> Known | None:
        """A copy in the arena. `real` is that copy, if this call has made it already."""
        if not (copy := self.copier(one, spec, one.real.dtype)):
            return None
        if real is None:
            real = one.real.new_empty_strided(spec.shape, spec.strides)
            self.run_copy(copy, one.real, real.data_ptr())
        result = in_new_buffer(real, spec)
        self.add_row(None, copy, [one], result)
        return result

    def run_copy(self, copy: Bound, source: Tensor, address: int) -> None:
        if not self.defers_c:
            function, scratch_bytes = copy
            scratch = source.new_empty(scratch_bytes, dtype=torch.uint8)
            function(layouts.address_of(source), 0, 0, 0, address, scratch.data_ptr())

    def in_python(self, node: Node | None, function: Callable[..., Any], *given: Known) -> Known:
        """For a function whose result is its own."""
        register = Register()
        self.add(
            PythonStep(node, uses_of(given), function, [one.source for one in given], {}, register)
        )
        return Known(function(*[one.real for one in given]), register, frozenset([register]))

    def place(self, function: Callable[..., Any], *given: Known) -> Known:
        """For a function that makes a tensor for a kernel to write."""
        result = self.in_python(None, function, *given)
        self.groups[-1].is_placing = True  # type: ignore[union-attr]
        return result

    def add(self, step: PythonStep, *, may_precede_write: bool = False) -> None:
        """It goes before the open chain, unless it needs one of that chain's results.

        A view of a cache reads no values, so it may be taken before the chain fills that.
        """
        if not self._written.isdisjoint(step.uses):
            if may_precede_write and not any(type(used) is Buffer for used in step.uses):
                self._written.add(step.result)
            else:
                self.close_chain()
        step.uses.add(step.result)
        self.groups.append(step)

    def add_row(
        self, node: Node | None, call: Bound | Late, inputs: list[Known], output: Known
    ) -> Row:
        any_layout = call.registers if isinstance(call, Late) else ()
        function, scratch_bytes = (call, 0) if isinstance(call, Late) else call
        given = [*inputs, *[NOTHING] * (4 - len(inputs)), output]
        operands: list[tuple[Any, TensorSpec | None]] = []
        for real, source, _ in given:
            operands.append(
                (
                    source,
                    spec_of(real)
                    if type(source) is Register and source not in any_layout
                    else None,
                )
            )
            if self.defers_c and type(source) is Register:
                self.values[source] = real
        self._chain.append(row := Row(node, uses_of(given), function, operands, scratch_bytes))
        self.note_write(output)
        if not self._chains:
            self.close_chain()
        return row

    def note_write(self, written: Known) -> None:
        self._written |= written.owners

    def close_chain(self) -> None:
        if self._chain:
            self.groups.append(self._chain)
        self._chain, self._written = [], set()


def uses_of(values: Any) -> set[Any]:
    uses: set[Any] = set()
    for _, source, owners in values:
        if type(source) is Register:
            uses.add(source)
        for owner in owners:
            if type(owner) is Buffer:
                uses.add(owner)
    return uses


def in_new_buffer(real: Tensor, spec: TensorSpec) -> Known:
    buffer = Buffer(real.nbytes)
    return Known(real, View(buffer, 0, spec, real.dtype), frozenset([buffer]))
