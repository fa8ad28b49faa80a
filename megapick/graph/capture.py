"""From a module to a graph of ATen's operators, by `torch.export`."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from megapick.errors import reraise_if_fatal, summarise
from megapick.graph import ir, snapshot
from megapick.graph.dry_run import DryRun
from megapick.graph.effects import CannotCapture
from megapick.graph.exporting import exporting
from megapick.graph.ir import Value, aten
from megapick.runtime import torch_internals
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


def capture(module: nn.Module, model: DryRun, leaves: Sequence[Any]) -> Graph:
    """A graph from the leaves of a call's arguments to those of its output.

    Of `module`, not of the dry run's copy, in which a first call may have set something.
    """
    # On copies, because export puts fakes into the module, and may write to what it is given.
    args, kwargs = pytree.tree_unflatten(snapshot.copies(leaves), model.input_structure)
    try:
        with exporting():
            stand_in = snapshot.sharing_weights(module)
            exported = torch.export.export(stand_in, args, kwargs, strict=False)
            graph = _own_graph(exported)
            _refuse_offsets(graph)
            if not _undo_in_place(graph):
                # This handles any writes, but traces everything again.
                graph = _own_graph(exported.run_decompositions({}))
    except CannotCapture:
        raise
    except Exception as error:
        reraise_if_fatal(error)
        raise CannotCapture(f"torch.export raised {summarise(error)}") from error
    if exported.call_spec.out_spec != model.output_structure:
        raise CannotCapture("it returns something else under torch.export")
    output = ir.info(graph.output_node())
    pairs = zip(output.outputs, model.output_values, strict=True)
    output.outputs = [ir.Output(known.name, value) for known, value in pairs]
    return graph


def _refuse_offsets(graph: Graph) -> None:
    for node in graph.nodes:
        if ir.operator_name(node) and ir.arguments(node).get("storage_offset") is not None:
            raise CannotCapture("it gives as_strided a storage offset, which a graph would fix")


def _own_graph(exported: Any) -> Graph:
    """The exported graph, with its weights as constants and no fake tensors."""
    signature = exported.graph_signature
    for spec in signature.output_specs:
        if spec.kind.name != "USER_OUTPUT":
            raise CannotCapture(f"it has a side effect on {spec.target or 'its surroundings'}")
    held = {**exported.constants, **exported.state_dict}
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in exported.graph.nodes:
        if node.op == "placeholder" and targets.get(node.name):
            value = held[targets[node.name]]
            value = value.detach() if isinstance(value, torch.Tensor) else value
            copies[node] = ir.add_constant(graph, value)
        elif node.op == "get_attr":
            branch = operator.attrgetter(node.target)(exported.graph_module)
            copies[node] = ir.add_constant(graph, branch)
        else:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            path, _ = list(node.meta.get("nn_module_stack", {}).values() or [("", "")])[-1]
            value = Value.of(node.meta.get("val"))
            ir.set_info(copy, ir.Info(value, origins=[copy.name], path=path))
    output = graph.output_node()
    ir.info(output).outputs = [ir.Output(str(result)) for result in output.args[0]]  # type: ignore[union-attr]
    for node in list(graph.nodes):
        name = ir.operator_name(node)
        if name == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif re.fullmatch(r"(feature_)?(alpha_)?dropout_?", name) and not node.args[2]:
            ir.replace(node, node.args[0])
    return graph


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
