"""From a module to a graph of ATen's operators, by `torch.export`."""

import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, Node, map_arg

from megapick.core.problem import TensorSpec
from megapick.errors import reraise_if_fatal, summarise
from megapick.graph import ir
from megapick.graph.capture import snapshot
from megapick.graph.capture.dry_run import DryRun
from megapick.graph.capture.effects import CannotCapture
from megapick.graph.capture.exporting import exporting
from megapick.graph.ir import Value, aten
from megapick.graph.ir.symbols import Symbols, in_example, size_of
from megapick.runtime import layouts, torch_internals
from megapick.runtime.torch_internals import pytree

# Besides the pointwise operators, these never return their input or a view of it.
_ALLOCATING = re.compile(
    r"conv(_transpose)?[123]d|convolution|linear|addmm|b?mm|matmul|cat|hardswish"
    r"|(batch|layer|group|instance)_norm|(max|avg)_pool[123]d"
)
# In place or not, these give the same values.
_KEEPING_DTYPE = re.compile(
    r"(add|sub|mul|div|neg|clamp(_min|_max)?|(leaky_)?relu6?|[gs]?elu|silu|mish"
    r"|(hard)?(tanh|sigmoid|swish))_"
)


_READING_SIZES = ("sym_size", "sym_numel", "sym_stride")

ANY_SHAPE, ONE_SHAPE = "any", "one"


class Captured(NamedTuple):
    model: DryRun
    graph: Graph  # from the leaves of a call's arguments to those of its output
    symbols: Symbols
    default_dtype: torch.dtype
    why_one_shape: str = ""


def capture(module: nn.Module, model: DryRun, leaves: Sequence[Any], shapes: Any) -> Captured:
    """Of `module`, not of the dry run's copy, in which a first call may have set something.

    `shapes` is ANY_SHAPE, ONE_SHAPE, or export's `dynamic_shapes`.
    """
    # On copies, because export puts fakes into the module, and may write to what it is given.
    copies, is_symbolic = snapshot.copies(leaves), shapes != ONE_SHAPE
    for tensor in (leaf for leaf in copies if is_symbolic and isinstance(leaf, torch.Tensor)):
        # Any other strides would be symbols of their own, even along an axis of one element.
        spec = TensorSpec(tuple(tensor.shape), tensor.stride())
        tensor.data = layouts.laid_out(tensor.data, TensorSpec.in_order(spec.shape, spec.order))
    args, kwargs = pytree.tree_unflatten(copies, model.input_structure)
    shapes = _every_axis(copies) if shapes == ANY_SHAPE else shapes if is_symbolic else None
    try:
        with exporting(is_symbolic), model.autocast.entered():
            stand_in = snapshot.sharing_weights(module)
            exported = torch.export.export(
                stand_in, args, kwargs, dynamic_shapes=shapes, strict=False
            )
            graph, symbols = _own_graph(exported, is_symbolic)
            _refuse_offsets(graph)
            has_writes = not _undo_in_place(graph)
            if has_writes and is_symbolic:
                _refuse_unsure_layouts(graph)
            if model.autocast.dtypes or has_writes:
                # This handles any writes and spells out the casts, but traces everything again.
                graph, symbols = _own_graph(exported.run_decompositions({}), is_symbolic)
    except CannotCapture:
        raise
    except Exception as error:
        reraise_if_fatal(error)
        raise CannotCapture(f"torch.export raised {summarise(error)}") from error
    if exported.call_spec.out_spec != model.output_structure:
        raise CannotCapture("it returns something else under torch.export")
    output = graph.output_node()
    results: Any = output.args[0]
    ir.info(output).outputs = [
        ir.Output(known.name, _as_returned(ir.value_of(result), real))
        for known, result, real in zip(
            ir.info(output).outputs, results, model.output_values, strict=True
        )
    ]
    return Captured(model, graph, symbols, torch.get_default_dtype())


def _every_axis(leaves: Sequence[Any]) -> Any:
    shapes = torch.export.ShapesCollection()
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            shapes[leaf] = dict.fromkeys(range(leaf.dim()), torch.export.Dim.AUTO)
    return shapes


def _as_returned(traced: Value | None, real: Value | None) -> Value | None:
    if traced is None or real is None:
        return None
    if traced.spec.shape != real.spec.shape:
        raise CannotCapture("an output has another shape under torch.export")
    is_alike = traced.spec.has_strides(real.spec.strides)  # but along an axis of one element
    return traced._replace(spec=real.spec, steps=traced.steps if is_alike else None)


def _refuse_offsets(graph: Graph) -> None:
    for node in graph.nodes:
        if ir.operator_name(node) and ir.arguments(node).get("storage_offset") is not None:
            raise CannotCapture("it gives as_strided a storage offset, which a graph would fix")


def _refuse_unsure_layouts(graph: Graph) -> None:
    """Whether `contiguous` or `reshape` copies, and so who sees a write, follows from a layout."""
    for node in graph.nodes:
        if re.fullmatch("conv(_transpose)?3d|convolution", ir.operator_name(node)):
            specs = (value.spec for value in map(ir.value_of, node.args[:2]) if value)
            if any(len(spec.shape) == 5 and not spec.is_contiguous for spec in specs):
                why = "a 3-d convolution's layout changes with the size"
                raise CannotCapture(f"it writes in place, and {why}")


def _own_graph(exported: Any, is_symbolic: bool) -> tuple[Graph, Symbols]:
    """The exported graph, with its weights as constants and no fake tensors."""
    signature = exported.graph_signature
    for spec in signature.output_specs:
        if spec.kind.name != "USER_OUTPUT":
            raise CannotCapture(f"it has a side effect on {spec.target or 'its surroundings'}")
    held = {**exported.constants, **exported.state_dict}
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    graph = Graph()
    copies: dict[Node, Any] = {}
    leaves = []
    for node in exported.graph.nodes:
        if node.op == "placeholder" and targets.get(node.name):
            value = held[targets[node.name]]
            value = value.detach() if isinstance(value, torch.Tensor) else value
            copies[node] = ir.add_constant(graph, value)
        elif node.op == "get_attr":
            branch = operator.attrgetter(node.target)(exported.graph_module)
            copies[node] = ir.add_constant(graph, branch)
        else:
            copies[node] = _copy(node, graph, copies, is_symbolic)
            leaves += [node.meta.get("val")] * (node.op == "placeholder")
    output = graph.output_node()
    ir.info(output).outputs = [ir.Output(str(result)) for result in output.args[0]]  # type: ignore[union-attr]
    for node in list(graph.nodes):
        name = ir.operator_name(node)
        if name == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif re.fullmatch(r"(feature_)?(alpha_)?dropout_?", name) and not node.args[2]:
            ir.replace(node, node.args[0])
    return graph, Symbols(leaves)


def _copy(node: Node, graph: Graph, copies: dict[Node, Any], is_symbolic: bool) -> Any:
    """A node, or the number that it always is."""
    traced, name, target = node.meta.get("val"), node.name, node.target
    args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
    path, _ = list(node.meta.get("nn_module_stack", {}).values() or [("", "")])[-1]
    info = ir.Info(Value.of(traced), path=path)
    if node.op == "call_function" and is_symbolic:
        # The names as they would be with no arithmetic of sizes, since plans go by them.
        name = re.sub(r"_\d+$", "", name)
        if isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            name, info.number = "size", in_example(traced)
        if info.number is not None and ir.operator_name(node) in _READING_SIZES:
            info.size, target, args, kwargs = size_of(traced), ir.size, (), {}
            if type(info.size) is int:
                return info.size
        elif info.number is not None and not any(isinstance(x, Node) for x in args):
            return target(*args, **kwargs)  # type: ignore[operator]
    copy = graph.create_node(node.op, target, args, kwargs, name)
    info.origins = [copy.name]
    return ir.set_info(copy, info)


def _undo_in_place(graph: Graph) -> bool:
    """Turn ``relu_`` and its like into ``relu``. False if any write might be seen elsewhere."""
    seen: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.target, torch_internals.HigherOrderOperator):
            return False
        if (
            isinstance(node.target, torch_internals.OpOverload)
            and torch_internals.schema_of(node.target).is_mutable
        ):
            name, written = ir.operator_name(node), node.args[0]
            pure = getattr(
                getattr(aten, name[:-1], None), torch_internals.overload_name(node.target), None
            )
            if not _KEEPING_DTYPE.fullmatch(name) or pure is None or not _allocates(written):
                return False
            readers = [user for user in written.users if user is not node]
            dtypes = {value and value.dtype for value in map(ir.value_of, node.all_input_nodes)}
            node.target = pure
            if len(dtypes) > 1 or not seen.issuperset(readers):
                return False
            if not all(map(_allocates, [node, *readers])):
                return False
        seen.add(node)
    return True


def _allocates(node: object) -> bool:
    if not isinstance(node, Node) or not (name := ir.operator_name(node)):
        return False
    results = torch_internals.schema_of(node.target).returns
    is_plain = bool(_ALLOCATING.fullmatch(name)) or ir.has_tag(node, torch.Tag.pointwise)
    return is_plain and all(result.alias_info is None for result in results)
