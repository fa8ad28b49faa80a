"""From a graph of Dynamo's, which calls torch's functions, to one of ATen's operators."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from megapick.graph import ir
from megapick.graph.capture.autocast import Autocast
from megapick.graph.capture.recorder import Recorder
from megapick.graph.capture.sizes import CannotLower, SizeReader, hint_of
from megapick.graph.ir.symbols import Symbols
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import dynamo

Tensor = torch.Tensor

_FEW_COPIED, _COPIED_FOR_A_WEIGHT = 1 << 14, 1 / 8  # in elements
_RESHAPING_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_")


class NothingToGain(CannotLower):
    """No user would expect a program, so none is warned."""


class TurnsGradientsOn(CannotLower):
    pass


class Lowered(NamedTuple):
    """Its placeholders are the inputs, and then the weights."""

    graph: Graph
    symbols: Symbols  # of the inputs. A weight's sizes are fixed.
    inputs: list[int]  # places among the arguments of Dynamo's graph
    weights: list[int]
    sizes: dict[int, ir.symbols.Size]  # of the arguments that only repeat a length
    autocast: Autocast
    written: list[int]  # the arguments that it writes to. Their new values are its last outputs.


def lower(
    module: GraphModule,
    examples: Sequence[Any],
    name_of: Callable[[str], str],
    no_weights: Sequence[str],
) -> Lowered:
    """Call it inside Dynamo's trace, so that what it takes for granted is guarded too.

    `name_of` gives the user's name for Dynamo's, such as ``x`` for ``L['args'][0]``. Nothing
    that is reached from one of Dynamo's names in `no_weights` is taken for a weight.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    fakes = [dynamo.example_of(node) for node in placeholders]
    _refuse_early(module, fakes)
    fake_mode = next(fake for fake in fakes if isinstance(fake, Tensor)).fake_mode  # type: ignore[attr-defined]
    graph, reader = Graph(), SizeReader()
    recorder = Recorder(graph, reader, fake_mode)
    tensors = [place for place, fake in enumerate(fakes) if isinstance(fake, Tensor)]
    weights = [p for p in tensors if dynamo.is_weight(placeholders[p], examples[p])]
    sources = {place: dynamo.source_of(placeholders[place]) for place in weights}
    weights = [p for p in weights if not any(name in sources[p] for name in no_weights)]
    # A weight that is returned is the caller's to write to.
    returned = ir.storages(
        [dynamo.example_of(n) for n in module.graph.output_node().all_input_nodes]
    )
    weights = [place for place in weights if not ir.storages(fakes[place]) & returned]
    inputs = [place for place in tensors if place not in weights]
    for place in inputs:
        reader.value_of(fakes[place])
    given = set(reader.hints)
    sizes = {p: reader.size_of(fake) for p, fake in enumerate(fakes) if p not in tensors}
    inputs += [p for p, size in sizes.items() if not given.issuperset(ir.symbols.names_in(size))]
    of_inputs = tuple(reader.sizes_of_input(fakes[place]) for place in inputs)
    stored_to = dynamo.side_effects()
    for place in [*inputs, *weights]:
        path = name_of(source := dynamo.source_of(placeholders[place]))
        node = graph.placeholder(re.sub(r"\W+", "_", path).strip("_") or "input")
        ir.set_info(node, ir.Info(reader.value_of(fakes[place]), path=path))
        ir.info(node).is_replaced = source in stored_to or source.rpartition("[")[0] in stored_to
        if place in tensors:
            recorder.note(fakes[place], node)

    autocast, was_grad_enabled = Autocast.current(), torch.is_grad_enabled()
    try:
        with dynamo.lowering(fake_mode), recorder:
            results = _interpret(
                module, dict(zip(placeholders, fakes, strict=True)), recorder, name_of
            )
            if (Autocast.current(), torch.is_grad_enabled()) != (autocast, was_grad_enabled):
                raise CannotLower("it leaves autocast or the grad mode changed")
    finally:
        torch.set_grad_enabled(was_grad_enabled)
    _refuse_large_copies(recorder, [fakes[place] for place in weights])
    _add_outputs(graph, results, recorder, reader)
    places = dict(zip(graph.find_nodes(op="placeholder"), [*inputs, *weights], strict=True))
    written = [places[node] for node in recorder.written.values()]
    if recorder.has_writes:
        _refuse_unsure_layouts(graph)
    ir.drop_unused(graph)
    symbols = Symbols(of_inputs, reader.guards(fake_mode.shape_env))
    sizes = {place: size for place, size in sizes.items() if place not in inputs}
    return Lowered(graph, symbols, inputs, weights, sizes, autocast, written)


def _refuse_early(module: GraphModule, fakes: list[Any]) -> None:
    for node in module.graph.find_nodes(
        op="call_function", target=torch_internals.set_grad_enabled
    ):
        if node.args[0] and not torch.is_grad_enabled():
            raise TurnsGradientsOn("it turns gradients on")
    results = (dynamo.example_of(node) for node in module.graph.nodes if node.op != "placeholder")
    if torch.is_grad_enabled() and any(getattr(x, "grad_fn", None) for x in results):
        raise NothingToGain("it records a gradient")
    if not any(isinstance(fake, Tensor) for fake in fakes):
        raise NothingToGain("it reads no tensor")
    for fake in fakes:
        is_plain = dynamo.is_fake(fake) and torch_internals.is_dense(fake)
        if not (is_plain or isinstance(fake, torch.SymInt | int)):
            raise CannotLower("an input is neither a dense tensor nor a size")


def _interpret(
    module: GraphModule, values: dict[Node, Any], recorder: Recorder, name_of: Callable[[str], str]
) -> Sequence[Any]:
    # Such a call has changed the results that Dynamo noted before it.
    trusts_examples = not any(node.target in _RESHAPING_IN_PLACE for node in module.graph.nodes)
    for node in module.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        target: Any = node.target
        example, recorder.path = dynamo.example_of(node), name_of(dynamo.module_path_of(node))
        if node.op == "output":
            return args[0]
        if node.op == "get_attr":
            values[node] = operator.attrgetter(target)(module)
        elif node.op == "call_module":
            raise CannotLower(f"it calls {target}, which Dynamo did not look into")
        elif isinstance(target, torch_internals.HigherOrderOperator):
            if Autocast.current().dtypes:
                raise CannotLower(f"it calls {target} under autocast")
            branches = [recorder.constant(x) if isinstance(x, GraphModule) else x for x in args]
            recorder.record(target, branches, kwargs, example)
            values[node] = example
        elif node.op != "placeholder":
            if isinstance(target, str):
                function, args, name = getattr(args[0], target), args[1:], target
            else:
                function, name = target, getattr(target, "__name__", "")
            is_foreseen = trusts_examples and _is_one_operator(target) and dynamo.is_fake(example)
            recorder.foreseen = (name, example) if is_foreseen else None
            values[node] = function(*args, **kwargs)
    raise CannotLower("it returns nothing")


def _is_one_operator(target: Any) -> bool:
    """torch's own functions end in the operator of their name."""
    module = getattr(target, "__module__", None)
    return isinstance(target, str) or module in (
        "torch",
        "torch._C._nn",
        "torch.nn.functional",
        "_operator",
    )


def _add_outputs(
    graph: Graph, tensors: Sequence[Any], recorder: Recorder, reader: SizeReader
) -> None:
    owners = [recorder.known(x).owner if isinstance(x, Tensor) else None for x in tensors]
    inputs = graph.find_nodes(op="placeholder")
    results: dict[int, Any] = {}  # by identity
    outputs = []
    for tensor, owner in zip(tensors, owners, strict=True):
        is_of_input = bool(owner and recorder.first_node_of(owner) in inputs)
        base = owner.tensor if owner and (is_of_input or owners.count(owner) > 1) else tensor
        if owner and is_of_input:
            output = ir.Output(inputs.index(recorder.first_node_of(owner)), is_of_input)
        else:
            results.setdefault(id(base), base)
            output = ir.Output(list(results).index(id(base)))
        if base is not tensor:
            if tensor.dtype != base.dtype:
                raise CannotLower("it returns a view of another dtype")
            offset = reader.size_of(tensor.storage_offset() - base.storage_offset())
            output = output._replace(view=reader.value_of(tensor), offset=offset)
        outputs.append(output)
    for known in recorder.written:
        outputs.append(ir.Output(len(results)))
        results[id(known.tensor)] = known.tensor
    node = graph.output(tuple(map(recorder.argument, results.values())))
    values = tuple(map(reader.value_of, results.values()))
    ir.set_info(node, ir.Info(outputs=outputs, results=values))


def _refuse_large_copies(recorder: Recorder, weights: list[Tensor]) -> None:
    """A program copies all of what it writes to, which eager does not."""
    partly = {id(known.tensor): known.tensor for known in recorder.partly_written}
    copied = sum(hint_of(tensor.numel()) for tensor in partly.values())
    others = sum(hint_of(weight.numel()) for weight in weights if id(weight) not in partly)
    if copied > _FEW_COPIED + _COPIED_FOR_A_WEIGHT * others:
        raise CannotLower("it writes to a part of a large buffer, such as a static cache")


def _refuse_unsure_layouts(graph: Graph) -> None:
    """Whether `contiguous` or `reshape` copies, and so who sees a write, follows from a layout."""
    for node in graph.nodes:
        values = map(ir.value_of, node.args[:2]) if ir.has(node, ir.Trait.CONVOLUTION) else ()
        if any(v and len(v.sizes) == 5 and not v.spec.is_contiguous for v in values):
            raise CannotLower(
                "it writes in place, and a 3-d convolution's layout changes with the size"
            )
