"""Writing down ATen's operators as they run on fake tensors, with no write left among them."""

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.graph import ir
from megapick.graph.capture import composites
from megapick.graph.capture.sizes import SYMBOLIC, CannotLower, SizeReader, hint_of
from megapick.graph.ir import Trait, aten, operators
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import TorchDispatchMode, dynamo, schema_of

Tensor = torch.Tensor


@dataclass(eq=False)
class Known:
    """A fake tensor, and the node that has its present value."""

    tensor: Tensor
    node: Node
    root: "Known | None" = None  # of a view: the tensor that owns its memory
    make_view: Callable[[], Node] | None = None  # from the present value of what it is a view of
    writes: int = 0  # to its memory, that its node has seen

    @property
    def owner(self) -> "Known":
        return self.root or self


class Recorder(TorchDispatchMode):
    """It stands below autocast and above the decompositions, so `linear` stays `linear`.

    A write gives the memory's owner a new node, from which its views are made again when read.
    """

    def __init__(self, graph: Graph, reader: SizeReader, fake_mode: Any) -> None:
        super().__init__()
        self._graph, self._reader, self._fake_mode = graph, reader, fake_mode
        self._known: dict[int, Known] = {}
        self._sizes: dict[Any, Node] = {}
        self.path = ""  # of the module that is running
        self.foreseen: tuple[str, Tensor] | None = None  # an operator, and Dynamo's result for it
        self.has_writes = False
        self.partly_written: set[Known] = set()  # of those inputs, as a preallocated cache is
        self.written: dict[
            Known, Node
        ] = {}  # the inputs that it writes to, with their placeholders

    def note(self, tensor: Tensor, node: Node) -> None:
        self._known[id(tensor)] = Known(tensor, node)

    def constant(self, value: object) -> Node:
        return ir.add_constant(self._graph, value)

    def known(self, tensor: Tensor) -> Known:
        if id(tensor) not in self._known:
            if dynamo.is_fake(tensor):
                raise CannotLower("a tensor is made outside torch's dispatcher")
            with torch_internals.dispatch_modes_suspended():
                self.note(tensor, self.constant(tensor.detach()))
        known = self._known[id(tensor)]
        if known.make_view and known.writes != known.owner.writes:
            known.node, known.writes = known.make_view(), known.owner.writes
        return known

    def first_node_of(self, owner: Known) -> Node:
        """An input stays one when it is written to."""
        return self.written.get(owner, owner.node)

    def argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.known(value).node
        if isinstance(value, list | tuple):
            return [self.argument(part) for part in value]
        if isinstance(value, torch.Generator):
            raise CannotLower("it draws random numbers from a generator of its own")
        if not isinstance(value, SYMBOLIC):
            return value
        size = self._reader.size_of(value)
        if not any(ir.symbols.names_in(size)):
            return hint_of(value)
        if size not in self._sizes:
            node = self._sizes[size] = self._graph.create_node(
                "call_function", ir.size, name="size"
            )
            ir.set_info(node, ir.Info(number=hint_of(value), size=size))
        return self._sizes[size]

    def emit(self, target: Any, args: Any, kwargs: Any, result: Any, name: str = "") -> Node:
        args = tuple(map(self.argument, args))
        kwargs = {key: self.argument(value) for key, value in kwargs.items()}
        name = name or getattr(target, "overloadpacket", target).__name__
        node = self._graph.create_node("call_function", target, args, kwargs, name)
        info = ir.Info(self._reader.value_of(result), path=self.path, origins=[node.name])
        return ir.set_info(node, info)

    def record(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Of an operator that writes to nothing."""
        parent = args[0] if args and isinstance(args[0], Tensor) else None
        if result is parent:
            return
        node, is_several = self.emit(func, args, kwargs, result), isinstance(result, list | tuple)

        def part(whole: Node | None, index: int) -> Node:
            whole = whole or self.emit(func, args, kwargs, result)
            return (
                self.emit(operator.getitem, (whole, index), {}, result[index])
                if is_several
                else whole
            )

        for index, tensor in enumerate(result if is_several else [result]):
            if not isinstance(tensor, Tensor):
                continue
            if not ir.has_strides(tensor) or not dynamo.is_fake(tensor):
                raise CannotLower(f"{func} makes a tensor that is not dense")
            known = self._known[id(tensor)] = Known(tensor, part(node, index))
            if parent is not None and ir.storages(parent) == ir.storages(tensor):
                known.root = self.known(parent).owner
                known.make_view, known.writes = (
                    functools.partial(part, None, index),
                    known.root.writes,
                )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operators.name_of(func)
        if func.namespace in ("prim", "profiler") or name in _READING_METADATA:
            return self._run(func, args, kwargs)
        if func is torch_internals.ITEM or name in ("item", "is_nonzero", "equal", "allclose"):
            return self._number(func, args, kwargs)
        if composite := composites.of(func):
            with self:
                return composite(*args, **kwargs)
        given = dict(zip((a.name for a in schema_of(func).arguments), args, strict=False)) | kwargs
        is_dropout = re.fullmatch(r"(feature_)?(alpha_)?dropout_?", name)
        if name == "detach_" or (is_dropout and not given["train"]):
            return args[0]
        if (given.get("training") or given.get("use_input_stats")) and (
            given.get("running_mean") is not None
        ):
            raise CannotLower("it updates a norm's statistics")
        if (
            given.get("storage_offset") is not None
            and self.first_node_of(self.known(args[0]).owner).op != "call_function"
        ):
            raise CannotLower("it gives as_strided a storage offset, which no guard covers")
        if schema_of(func).is_mutable:
            return self._write(func, args, kwargs, given)
        if self.foreseen and self.foreseen[0] == name and _allocates(func):
            result, self.foreseen = self.foreseen[1], None  # which spares the slow arithmetic
        else:
            result = self._run(func, args, kwargs)
        if name != "_assert_tensor_metadata":
            self.record(func, args, kwargs, result)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        with dynamo.as_in_a_trace():
            return func(*args, **kwargs)

    def _number(self, func: Any, args: Any, kwargs: Any) -> Any:
        """With symbolic sizes, `torch.compile` wraps a float such as an epsilon in a tensor."""
        number = self._run(func, args, kwargs)
        if isinstance(number, SYMBOLIC) and not number.node.has_hint():
            raise CannotLower("it reads a tensor's value")
        return float(number) if isinstance(number, torch.SymFloat) else number  # with a guard

    def _write(self, func: Any, args: Any, kwargs: Any, given: dict[str, Any]) -> Tensor:
        written = [
            a.name for a in schema_of(func).arguments if a.alias_info and a.alias_info.is_write
        ]
        target, pure = given[written[0]], _without_write(func)
        if pure is None or written[1:] or not isinstance(target, Tensor):
            raise CannotLower(f"it writes in place by {func}")
        known = self.known(target)
        root = known.owner
        is_reshape = torch.Tag.inplace_view in func.tags
        if root.node.op == "placeholder" and not is_reshape:
            self.written[root] = root.node
        elif root.node.op != "call_function" or (is_reshape and root in self.written):
            raise CannotLower(f"it writes to {ir.info(root.node).path or 'a constant'}")
        if is_reshape:
            return self._reshape_in_place(func, pure, args, kwargs)
        is_partial = root is not known or re.match("index|scatter|put", operators.name_of(func))
        if is_partial and root in self.written:
            self.partly_written.add(root)
        kwargs = {key: value for key, value in kwargs.items() if key != written[0]}
        result = self._run(pure, args, kwargs) if _may_promote(args, target) else target
        node = self.emit(pure, args, kwargs, result, func.overloadpacket.__name__)
        if result.dtype != target.dtype:
            node = self.emit(aten.to.dtype, (node, target.dtype), {}, target)
        if root is not known:
            if root.tensor.dtype != target.dtype:
                raise CannotLower("it writes through a view of another dtype")
            place = (target.shape, target.stride(), target.storage_offset())
            if root in self.written:
                # The scatter counts in a copy, and no guard covers an input's own offset.
                if not root.tensor.is_contiguous():
                    raise CannotLower("it writes through a view to an input that has gaps")
                place = (*place[:2], place[2] - root.tensor.storage_offset())
                root.node = self.emit(aten.clone.default, (root.tensor,), {}, root.tensor)
            node = self.emit(
                aten.as_strided_scatter.default, (root.tensor, node, *place), {}, root.tensor
            )
            self.has_writes = True
        elif any(other.root is root for other in self._known.values()):
            self.has_writes = True
        ir.info(node).value = self._reader.value_of(root.tensor)
        root.node, root.writes = node, root.writes + 1
        return target

    def _reshape_in_place(self, func: Any, pure: Any, args: Any, kwargs: Any) -> Tensor:
        """The tensor as it was lives on under another identity, and it becomes a view of that."""
        tensor, known = args[0], self.known(args[0])
        if any(other.root is known.owner for other in self._known.values()):
            raise CannotLower(f"it applies {func} to a tensor that shares its memory")
        known.tensor = self._run(aten.alias.default, (tensor,), {})
        self._known[id(known.tensor)] = known
        self._run(func, args, kwargs)
        self.record(pure, (known.tensor, *args[1:]), kwargs, tensor)
        return tensor


_READING_METADATA = frozenset(
    "sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous is_contiguous size stride "  # noqa: SIM905
    "dim numel is_same_size is_floating_point is_complex result_type".split()
)


def _allocates(func: Any) -> bool:
    """Some, such as `einsum` and `pad`, return a view though their schemas do not say so."""
    is_plain = bool(operators.traits_of(func) & (Trait.PER_SAMPLE | Trait.POINTWISE))
    return is_plain and all(result.alias_info is None for result in schema_of(func).returns)


def _may_promote(args: Any, target: Tensor) -> bool:
    return any(isinstance(x, Tensor) and x.dtype != target.dtype for x in args)


@functools.cache
def _without_write(func: Any) -> Any:
    """The overload that takes the same arguments, less any `out`, and returns its result."""

    def signature(overload: Any) -> list[str]:
        return [str(a.type) for a in schema_of(overload).arguments if not a.is_out]

    name = operators.name_of(func)
    stem = re.sub(r"^__i(\w+)__$", r"__\1__", name) if name.endswith("__") else name.rstrip("_")
    for packet in filter(
        None, (getattr(aten, n, None) for n in (stem, f"{stem}_functional") if name)
    ):
        for overload in (getattr(packet, one) for one in packet.overloads()):
            if not schema_of(overload).is_mutable and signature(overload) == signature(func):
                return overload
    return None
