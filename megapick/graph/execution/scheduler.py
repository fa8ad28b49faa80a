"""The first call at a shape, which leaves a schedule for the later ones.

It runs for real, and so shows what no schema promises: each tensor's strides, and whose memory it
shares. A view of a C function's result becomes an offset, and takes no step.

Where Python reads no result of C, the C functions are put off and run as one chain. Taking turns,
the two would push each other out of the caches, and every result would need fresh pages. One blank
tensor then stands for all results that lie alike, so repeated blocks work out their views once.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from megapick.algorithms.compiled import bands
from megapick.algorithms.compiled.library import Bound
from megapick.core.caching import cached_property
from megapick.core.problem import TensorSpec
from megapick.errors import OutsideGuardsError
from megapick.graph import ir
from megapick.graph.execution import open_steps
from megapick.graph.execution.banding import in_bands
from megapick.graph.execution.builder import (
    FOREIGN,
    NOTHING,
    Builder,
    Known,
    constant,
    in_new_buffer,
    uses_of,
)
from megapick.graph.execution.lowering import (
    AttentionLowering,
    InPython,
    LayerLowering,
    Lowering,
    Shared,
    spec_of,
)
from megapick.graph.execution.memory import Buffer
from megapick.graph.execution.open_sizes import Append, is_view
from megapick.graph.execution.schedule import (
    PythonStep,
    Register,
    Row,
    Schedule,
    Several,
    View,
)
from megapick.graph.ir.pointwise import Pointwise
from megapick.graph.ir.symbols import Sizes, Symbols
from megapick.runtime import layouts, torch_internals
from megapick.runtime.prepared import CCall, Operand, PreparedCall

Tensor = torch.Tensor


class Operation(NamedTuple):
    """What does not depend on the shape of a node."""

    node: Node
    info: ir.Info
    value: ir.Value | None
    name: str
    function: Callable[..., Any]
    inputs: list[Node]
    sources: list[Node]  # whose values it reads
    kind: Node | None  # the first node that does the same to its one tensor
    finished: list[Node]  # the nodes that nothing after it needs
    lowering: Lowering | None
    channels_last: bool | None  # None where the plan leaves the layout open
    images: list[Node]  # the inputs that have to be in that layout
    reads_strides: bool
    is_open: bool  # it takes its sizes in each call
    append: Append | None


class Scheduler:
    def __init__(self, symbols: Symbols, shared: Shared, builder: Builder) -> None:
        self._symbols, self.shared, self._builder = symbols, shared, builder
        self._known: dict[Node, Known] = {}
        self._layouts: dict[Node, dict[TensorSpec, Known]] = {}
        self._makers: dict[Buffer, tuple[Row, PreparedCall]] = {}
        self._held_bytes = 0
        # By kind and the base's id. The base is held, so that its id is no other tensor's.
        self._views: dict[tuple[Node | None, int], tuple[Known, Known]] = {}

    def run(
        self,
        inputs: dict[Node, Any],
        constants: dict[Node, Known],
        operations: list[Operation],
        output: Node,
        varying: set[Node],
    ) -> tuple[list[Any], Schedule]:
        """`varying` are the nodes whose sizes or strides differ from call to call."""
        known = self._known = {node: Known(leaf, Register()) for node, leaf in inputs.items()}
        leaves = self._leaves = list(known.values())
        self._sizes, self._varying = self._symbols.at(list(inputs.values())), varying
        known.update(constants)
        for operation in operations:
            result = known[operation.node] = self._record(operation)
            if operation.value and result.real.shape != self._sizes[operation.value.sizes]:
                raise OutsideGuardsError(f"{operation.node} has another shape than in the trace")
            for node in operation.finished:
                del known[node]
                self._layouts.pop(node, None)
        outputs = self._outputs(output, leaves)
        self._builder.close_chain()
        found, uses = Several(one.source for one in outputs), uses_of(outputs)
        groups = in_bands(self._builder.groups, uses)
        schedule = Schedule([one.source for one in leaves], groups, found, uses, self._held_bytes)
        return [one.real for one in outputs], schedule

    def _record(self, operation: Operation) -> Known:
        node, value, lowering = operation.node, operation.value, operation.lowering
        info, known = operation.info, self._known
        if operation.is_open:
            return self._record_open(operation)
        if info.size is not None:
            return constant(self._sizes[info.size])
        if info.follows_from_sizes:
            real = _call(operation.function, node, known)
            self._held_bytes += real.nbytes if value and real.is_contiguous() else 0
            return constant(real)
        if operation.kind:
            base = known[operation.sources[0]]
            earlier = self._views.get((operation.kind, id(base.real)))
            if earlier and type(base.source) is View:
                return _same_view(base, *earlier)
        given = {source: known[source] for source in operation.inputs}
        is_filled = value is not None and 0 not in self._sizes[value.sizes]
        if is_filled and operation.name == "cat" and (whole := self._concatenated(operation)):
            return whole
        if operation.name and _needs_eager_layout(node, self._sizes):
            return self._by_torch(operation, given | self._as_in_eager(node))
        for source in operation.images:
            dense = TensorSpec.dense(given[source].real.shape, bool(operation.channels_last))
            given[source] = self._laid_out(source, dense)
        if lowering and is_filled and (result := self._by_lowering(operation, lowering, given)):
            return result
        if operation.reads_strides:
            given = {source: self._as_captured(source) for source in given}
        return self._by_torch(operation, given)

    @cached_property
    def _sizes_in_each_call(self) -> Known:
        symbols = self._symbols
        return self._builder.in_python(None, lambda *inputs: symbols.at(inputs), *self._leaves)

    def _record_open(self, operation: Operation) -> Known:
        node, lowering, builder = operation.node, operation.lowering, self._builder
        if (size := operation.info.size) is not None:
            return builder.in_python(None, operator.itemgetter(size), self._sizes_in_each_call)
        given = {source: self._known[source] for source in operation.inputs}
        if operation.append:
            old, new = map(given.__getitem__, node.args[0])  # type: ignore[arg-type]
            if longer := open_steps.append(builder, node, operation.append, old, new):
                return longer
        if not isinstance(lowering, AttentionLowering | LayerLowering):
            return self._by_torch(operation, given)
        operands = [NOTHING if source is None else given[source] for source in lowering.sources]
        varies = [source in self._varying for source in lowering.sources]
        if isinstance(lowering, AttentionLowering) and node not in self._varying:
            result = open_steps.attention(builder, lowering, operands, varies, self.shared)
            if result:
                return result
        return builder.in_python(
            node, partial(open_steps.lowered_in_each_call, lowering), *operands
        )

    def _by_torch(self, operation: Operation, given: dict[Node, Known]) -> Known:
        node, sources = operation.node, [given[source] for source in operation.sources]
        first = sources[0] if sources else None
        if node.target is operator.getitem and type(first and first.source) is Several:
            assert first is not None
            index: Any = node.args[1]
            return Known(first.real[index], first.source[index], first.owners)
        real = _call(operation.function, node, given)
        if operation.name and first and all(other.is_constant for other in sources[1:]):
            if type(first.source) is View and (view := _view_of(first, real)):
                result = Known(real, view, first.owners)
                if self._builder.defers_c and first is self._known[operation.sources[0]]:
                    self._views[operation.kind, id(first.real)] = first, result
                return result
            is_reshape = operation.name in ("reshape", "flatten") and ir.value_of(node.args[0])
            is_copy = is_reshape and operation.value and not _shares(real, first.real)
            if is_copy and (
                copy := self._builder.in_c(first, TensorSpec.dense(first.real.shape), real)
            ):
                return Known(real, copy.source._replace(spec=spec_of(real)), copy.owners)
        register, own = Register(), ir.storages(real)
        # Without a value its shape depends on the data, and with that whether it is a view.
        is_unsure = operation.value is None and bool(operation.name)
        shared = [one for one in given.values() if is_unsure or own & ir.storages(one.real)]
        owners = frozenset([register]).union(*(one.owners for one in shared))
        args = [_source_of(argument, given) for argument in node.args]
        kwargs = {name: _source_of(argument, given) for name, argument in node.kwargs.items()}
        step = PythonStep(node, uses_of(given.values()), operation.function, args, kwargs, register)
        step.is_placing = is_view(node)
        self._builder.add(step, may_precede_write=operation.is_open and is_view(node))
        return Known(real, register, owners)

    def _by_lowering(
        self, operation: Operation, lowering: Lowering, given: dict[Node, Known]
    ) -> Any:
        nodes, value = lowering.sources, operation.value
        operands = [NOTHING if node is None else given[node] for node in nodes]
        assert value is not None
        call = lowering.lower([one.real for one in operands], self._sizes[value.sizes], self.shared)
        if isinstance(call, InPython):
            for place, (node, spec) in enumerate(zip(nodes, call.layouts, strict=False)):
                operands[place] = self._laid_out(node, spec) if spec else operands[place]
            function = call.function
            if call.overwriting and self._may_overwrite(nodes[1], operation, operands[1]):
                function = call.overwriting
                self._builder.close_chain()  # which may have yet to read the residual
            return self._builder.in_python(operation.node, function, *operands)
        if call is None:
            return None
        inputs = []
        for input in call.inputs:
            if type(input) is not Operand:
                inputs.append(constant(input))
                continue
            one = operands[input.place]
            if input.layout and not input.layout.has_strides(one.real.stride()):
                one = self._laid_out(nodes[input.place], input.layout)
            if one.real.is_neg():
                one = self._builder.in_python(None, _resolved, one)
            operands[input.place] = one
            inputs.append(one)
        real = self._builder.result_of(call, [one.real for one in operands])
        result = in_new_buffer(real, call.output)
        assert isinstance(call.function, CCall)
        row = self._builder.add_row(
            operation.node, Bound(call.function, call.scratch_bytes), inputs, result
        )
        self._makers[result.source.buffer] = row, call
        if isinstance(operation.node.target, Pointwise):
            result.source.buffer.inputs = _overwritable(inputs, result.source)
        elif call.may_overwrite_residual:
            dead = _overwritable(inputs[3:], result.source)
            result.source.buffer.inputs = [one for one in dead if one not in inputs[0].owners]
        if call.runs_in_bands:
            sizes = spec_of(inputs[0].real), call.output, real.itemsize, inputs[1].real.nbytes
            row.layer = bands.Layer(call.function, *sizes)
        return result

    def _may_overwrite(self, residual: Node, operation: Operation, known: Known) -> bool:
        """Whether it is an earlier layer's own result, which only layers have read."""
        is_own = known is self._known[residual] and type(known.source) is Register
        is_last = residual in operation.finished and residual is not operation.node.args[0]
        return is_own and is_last and all(map(ir.layer_of, [residual, *residual.users]))

    def _concatenated(self, operation: Operation) -> Known | None:
        """Layers write straight into the whole, and other parts are copied there."""
        node, value = operation.node, operation.value
        nodes: Any = node.args[0]
        parts = [self._known[part] for part in nodes]
        assert value is not None
        shape, axis = self._sizes[value.sizes], ir.arguments(node)["dim"]
        if not all(map(ir.value_of, nodes)) or not all(p.real.numel() for p in parts):
            return None
        if any(_without(part.real.shape, axis) != _without(shape, axis) for part in parts):
            return None
        spec = TensorSpec.dense(shape, bool(operation.channels_last))
        places = [TensorSpec(tuple(part.real.shape), spec.strides) for part in parts]
        copies = list(map(partial(self._builder.copier, dtype=value.dtype), parts, places))
        if not all(copies) or sum(place.shape[axis] for place in places) != shape[axis]:
            return None
        real = torch.empty_strided(*spec[:2], dtype=value.dtype, device=value.location)
        whole, offset = in_new_buffer(real, spec), 0
        for source, part, place, copy in zip(nodes, parts, places, copies, strict=True):
            assert copy is not None
            target = whole._replace(source=whole.source._replace(offset=offset, spec=place))
            self._builder.run_copy(copy, part.real, real.data_ptr() + offset)
            is_alone = len(source.users) == nodes.count(source) == 1 and ir.layer_of(source)
            if not (is_alone and self._redirect(part, target.source)):
                self._builder.add_row(node, copy, [part], target)
            offset += place.shape[axis] * spec.strides[axis] * value.dtype.itemsize
        self._builder.note_write(whole)
        return whole

    def _redirect(self, part: Known, target: View) -> bool:
        if type(part.source) is not View or part.real.dtype != target.dtype:
            return False
        row, call = self._makers[part.source.buffer]
        if not (function := call.into and call.into(target.spec)):
            return False
        row.function, row.layer = function, None
        part.source.buffer.whole, part.source.buffer.offset = target.buffer, target.offset
        return True

    def _outputs(self, output: Node, inputs: list[Known]) -> list[Known]:
        """Each has eager's strides, and shares memory with just what it does in eager."""
        taken, results = set(FOREIGN), list[Known]()
        sources: Any = output.args[0]
        for source, value in zip(sources, ir.info(output).results, strict=True):
            one = self._known[source] if isinstance(source, Node) else constant(source)
            if isinstance(one.real, Tensor):
                spec = value and value.at(self._sizes)
                is_shared = any(o in taken or type(o) is Buffer for o in one.owners)
                if source in self._varying and value:
                    keeps_room = any(map(self._builder.caches.get, one.owners))
                    if is_shared or not (
                        keeps_room or value.at(self._sizes).has_strides(one.real.stride())
                    ):
                        copy = partial(_copy_at, value=value)
                        one = self._builder.in_python(None, copy, one, self._sizes_in_each_call)
                elif is_shared or (spec and spec.strides != one.real.stride()):
                    one = self._own_copy(one, spec)
                taken |= one.owners
            results.append(one)
        return [self._output(one, inputs, results) for one in ir.info(output).outputs]

    def _output(self, output: ir.Output, inputs: list[Known], results: list[Known]) -> Known:
        base = (inputs if output.is_of_input else results)[output.place]
        if output.view is None:
            return base
        spec, offset = output.view.at(self._sizes), self._sizes[output.offset]
        return self._builder.in_python(None, partial(_view, spec=spec, offset=offset), base)

    def _own_copy(self, one: Known, spec: TensorSpec | None) -> Known:
        if spec is None:
            return self._builder.in_python(None, torch.clone, one)
        real = one.real
        if spec.may_overlap or not (copy := self._builder.copier(one, spec, real.dtype)):
            return self._builder.in_python(None, partial(_copy, spec=spec), one)
        empty = partial(torch.empty_strided, *spec[:2], dtype=real.dtype, device=real.device)
        result = self._builder.place(empty)
        self._builder.run_copy(copy, real, result.real.data_ptr())
        self._builder.add_row(None, copy, [one], result)
        return result

    def _as_in_eager(self, node: Node) -> dict[Node, Known]:
        """Its first two arguments, with their axes in the order that they had."""
        laid_out = {}
        for source, value in zip(node.args, ir.info(node).eager_inputs, strict=False):
            if isinstance(source, Node) and value and not ir.is_constant(source):
                spec = TensorSpec.in_order(self._known[source].real.shape, value.spec.order)
                laid_out[source] = self._laid_out(source, spec)
        return laid_out

    def _as_captured(self, source: Node) -> Known:
        """A copy, too, where the user might keep hold of a buffer that is used again."""
        one, value = self._known[source], ir.value_of(source)
        if value is None or source.op != "call_function":
            return one
        spec = value.at(self._sizes)
        if any(type(owner) is Buffer for owner in one.owners):
            return self._builder.in_python(None, partial(_copy, spec=spec), one)
        is_so = spec.may_overlap or spec.strides == one.real.stride()
        return one if is_so else self._builder.in_python(None, partial(_copy, spec=spec), one)

    def _laid_out(self, source: Node, spec: TensorSpec) -> Known:
        one = self._known[source]
        if one.real.stride() == spec.strides:
            return one
        made = self._layouts.setdefault(source, {})
        if spec in made:
            return made[spec]
        needs_no_copy = spec.has_strides(one.real.stride())
        if one.is_constant:
            made[spec] = constant(layouts.laid_out(one.real, spec))
            self._held_bytes += one.real.nbytes
        elif needs_no_copy and type(one.source) is View:
            real = layouts.laid_out(one.real, spec)
            made[spec] = Known(real, one.source._replace(spec=spec), one.owners)
        elif needs_no_copy or not (copy := self._builder.in_c(one, spec)):
            result = self._builder.in_python(None, partial(layouts.laid_out, spec=spec), one)
            made[spec] = (
                result._replace(owners=result.owners | one.owners) if needs_no_copy else result
            )
        else:
            made[spec] = copy
        return made[spec]


def _needs_eager_layout(node: Node, sizes: Sizes) -> bool:
    """Whether one of torch's operators might give other values in another layout.

    oneDNN has faults that eager's layout does not meet. And where an upsampled size has been
    rounded, torch's kernels for the two layouts pick different pixels.
    """
    if not ir.has(node, ir.Trait.UPSAMPLING):
        return ir.has(node, ir.Trait.CONVOLUTION)
    given = ir.arguments(node)
    scales = given.get("scale_factors") or [given[n] for n in given if n.startswith("scales")]
    before, after = ir.value_of(node.args[0]), ir.value_of(node)
    if before is None or after is None or any(isinstance(scale, Node) for scale in scales):
        return True
    axes = zip(scales, sizes[before.sizes][2:], sizes[after.sizes][2:], strict=False)
    return any(scale and old * scale != new for scale, old, new in axes)


def _without(shape: Sequence[int], axis: int) -> list[int]:
    return [length for place, length in enumerate(shape) if place != axis % len(shape)]


def _view(base: Tensor, spec: TensorSpec, offset: int) -> Tensor:
    return base.as_strided(spec.shape, spec.strides, base.storage_offset() + offset)


def _call(function: Callable[..., Any], node: Node, given: dict[Node, Known]) -> Any:
    def real(argument: Any) -> Any:
        if type(argument) is Node:
            return given[argument].real
        return list(map(real, argument)) if isinstance(argument, list | tuple) else argument

    return function(*map(real, node.args), **{name: real(a) for name, a in node.kwargs.items()})


def _source_of(argument: Any, given: dict[Node, Known]) -> Any:
    if type(argument) is Node:
        return given[argument].source
    if not isinstance(argument, list | tuple):
        return argument
    parts = [_source_of(part, given) for part in argument]
    return Several(parts) if any(type(p) in (Register, View, Several) for p in parts) else parts


def _overwritable(inputs: list[Known], output: View) -> list[Buffer]:
    """The inputs of a pointwise kernel that lie just as its output does, in every use of them."""

    def lies_alike(one: Known, buffer: Buffer) -> bool:
        return (
            one.source == output._replace(buffer=buffer) and buffer.nbytes == output.buffer.nbytes
        )

    buffers = [one.source.buffer for one in inputs if type(one.source) is View]
    return [b for b in buffers if all(lies_alike(one, b) for one in inputs if b in one.owners)]


def _shares(one: Tensor, other: Tensor) -> bool:
    return torch_internals.storage_id(one) == torch_internals.storage_id(other)


def _view_of(base: Known, real: Any) -> View | Several | None:
    if isinstance(real, list | tuple):
        views = Several(_view_of(base, part) for part in real)
        return views if all(views) else None
    if not (ir.has_strides(real) and real.numel() and _shares(real, base.real)) or real.is_neg():
        return None
    offset = base.source.offset + real.data_ptr() - base.real.data_ptr()
    return View(base.source.buffer, offset, spec_of(real), real.dtype)


def _same_view(base: Known, earlier_base: Known, earlier: Known) -> Known:
    def moved(view: Any) -> View | Several:
        if type(view) is Several:
            return Several(map(moved, view))
        offset = base.source.offset + view.offset - earlier_base.source.offset
        return View(base.source.buffer, offset, view.spec, view.dtype)

    return Known(earlier.real, moved(earlier.source), base.owners)


def _copy(tensor: Tensor, spec: TensorSpec) -> Tensor:
    return layouts.copy_into(tensor.new_empty_strided(spec.shape, spec.strides), tensor)


def _copy_at(tensor: Tensor, sizes: Sizes, value: ir.Value) -> Tensor:
    return _copy(tensor, value.at(sizes))


def _resolved(tensor: Tensor) -> Tensor:
    """The imaginary part of a conjugate is negated only when torch reads it."""
    return layouts.exact_copy(tensor)
