"""A convolution as a cuDNN graph: describing it, listing its engines, and launching a plan."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from megapick.core import state
from megapick.core.problem import TensorSpec
from megapick.runtime.bindings import cudnn
from megapick.runtime.bindings.cudnn import Descriptor, check, is_refusal, library
from megapick.runtime.bindings.cudnn_constants import (
    Attr,
    Behaviour,
    ConvolutionMode,
    Data,
    Heuristic,
    Kind,
    Nans,
    Note,
    Pointwise,
    Type,
)
from megapick.runtime.bindings.loading import VendorError

_MOST_PACKS = 256  # layers of equal shapes share a plan
_MOST_KNOBS = 64
_MOST_NOTES = 32

# For each unknown, the kind of operation, its attributes' prefix, and its names for x, w and y.
_OPERATIONS = {
    "y": (Kind.OPERATION_CONVOLUTION_FORWARD, "FORWARD", ("X", "W", "Y")),
    "x": (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", ("DX", "W", "DY")),
    "w": (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, "BWD_FILTER", ("X", "DW", "DY")),
}


class Convolution(NamedTuple):
    """``y = relu(conv(x, w) + residual + bias)``, solved for one tensor. Groups are implied."""

    unknown: Literal["x", "w", "y"]
    data: Data
    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    # In this order, and only together with a bias, cuDNN has precompiled engines for them.
    residual: TensorSpec | None = None
    bias: TensorSpec | None = None
    relu: bool = False

    @property
    def tensors(self) -> list[TensorSpec]:
        """In the order of the pointers at launch. A tensor's id is its place here, from 1."""
        return [spec for spec in (self.x, self.w, self.y, self.residual, self.bias) if spec]


class Target(NamedTuple):
    """The GPU to plan for: a real one by its handle, or one that is only described."""

    handle: int | None
    description: Descriptor | None = None

    @classmethod
    def described(cls, properties: str) -> "Target":
        characters = properties.encode() + b"\0"
        description = Descriptor(Kind.DEVICEPROP)
        description.set(Attr.DEVICEPROP_JSON_REPRESENTATION, Type.CHAR, *characters)
        return cls(None, description.finalize())

    def finalize(
        self, descriptor: Descriptor, by_handle: Attr | None, by_description: Attr | None
    ) -> Descriptor:
        if self.description is None and by_handle is not None:
            descriptor.set(by_handle, Type.HANDLE, self.handle)
        if self.description is not None and by_description is not None:
            descriptor.refer(by_description, self.description)
        return descriptor.finalize()


def describe_gpu(index: int) -> str:
    """The JSON that `Target.described` takes, read from a real GPU."""
    description = Descriptor(Kind.DEVICEPROP).set(Attr.DEVICEPROP_DEVICE_ID, Type.INT32, index)
    return description.finalize().text(Attr.DEVICEPROP_JSON_REPRESENTATION)


class Config(NamedTuple):
    """An engine and its knobs. The numbers hold for one graph, GPU and version of cuDNN."""

    engine: int
    knobs: tuple[tuple[int, int], ...]

    @property
    def tag(self) -> str:
        """As cudnn-frontend writes it."""
        return f"eng{self.engine}" + "".join(f"_k{knob}={value}" for knob, value in self.knobs)


class Traits(NamedTuple):
    notes: frozenset[Note]
    compiles_at_run_time: bool


class Graph:
    def __init__(self, convolution: Convolution, target: Target) -> None:
        self.convolution = convolution
        self._target = target
        graph = Descriptor(Kind.OPERATIONGRAPH)
        graph.refer(Attr.OPERATIONGRAPH_OPS, *_operations(convolution))
        self._graph = target.finalize(graph, Attr.OPERATIONGRAPH_HANDLE, None)

    def suggestions(self, mode: Heuristic) -> list[Config]:
        query = Descriptor(Kind.ENGINEHEUR).refer(Attr.ENGINEHEUR_OPERATION_GRAPH, self._graph)
        query.set(Attr.ENGINEHEUR_MODE, Type.HEUR_MODE, mode)
        try:
            self._target.finalize(query, None, Attr.ENGINEHEUR_DEVICEPROP)
            count = query.count(Attr.ENGINEHEUR_RESULTS, Type.BACKEND_DESCRIPTOR)
            results = (
                query.children(Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG, count) if count else ()
            )
        except VendorError as error:
            if is_refusal(error):
                return []
            raise
        return [_identity(result) for result in results]

    def _engine(self, index: int) -> Descriptor:
        engine = Descriptor(Kind.ENGINE).refer(Attr.ENGINE_OPERATION_GRAPH, self._graph)
        engine.set(Attr.ENGINE_GLOBAL_INDEX, Type.INT64, index)
        return self._target.finalize(engine, None, Attr.ENGINE_DEVICEPROP)

    def traits(self, index: int) -> Traits:
        engine = self._engine(index)
        notes = engine.get(Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST_NOTES)
        behaviour = engine.get(Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, _MOST_NOTES)
        known = frozenset(note for note in Note if note in notes)
        return Traits(known, Behaviour.RUNTIME_COMPILATION in behaviour)

    def knob_ranges(self, index: int) -> dict[int, range]:
        knobs = self._engine(index).children(Attr.ENGINE_KNOB_INFO, Kind.KNOB_INFO, _MOST_KNOBS)
        return {
            knob.number(Attr.KNOB_INFO_TYPE, Type.KNOB_TYPE): range(
                knob.number(Attr.KNOB_INFO_MINIMUM_VALUE),
                knob.number(Attr.KNOB_INFO_MAXIMUM_VALUE) + 1,
                max(1, knob.number(Attr.KNOB_INFO_STRIDE)),
            )
            for knob in knobs
        }

    def _configured(self, config: Config) -> Descriptor:
        configured = Descriptor(Kind.ENGINECFG)
        configured.refer(Attr.ENGINECFG_ENGINE, self._engine(config.engine))
        choices = [
            Descriptor(Kind.KNOB_CHOICE)
            .set(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE, knob)
            .set(Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64, value)
            .finalize()
            for knob, value in config.knobs
        ]
        if choices:
            configured.refer(Attr.ENGINECFG_KNOB_CHOICES, *choices)
        return configured.finalize()

    def workspace_bytes(self, config: Config) -> int:
        """Without the cost of building a plan."""
        return self._configured(config).number(Attr.ENGINECFG_WORKSPACE_SIZE)

    def plan(self, config: Config) -> "Plan":
        plan = Descriptor(Kind.EXECUTION_PLAN)
        plan.refer(Attr.EXECUTION_PLAN_ENGINE_CONFIG, self._configured(config))
        self._target.finalize(plan, Attr.EXECUTION_PLAN_HANDLE, Attr.EXECUTION_PLAN_DEVICEPROP)
        return Plan(plan, self._target.handle, len(self.convolution.tensors))


class Plan:
    """For the thread that owns its handle, and no other."""

    def __init__(self, plan: Descriptor, handle: int | None, tensors: int) -> None:
        self.descriptor = plan
        self.workspace_bytes = plan.number(Attr.EXECUTION_PLAN_WORKSPACE_SIZE)
        self._handle = handle
        self._ids = range(1, tensors + 1)
        self._library, self._streams = library(), cudnn.handles.streams
        # Variant packs by their addresses, which torch's allocator hands out again and again.
        self._packs: dict[tuple[tuple[int, ...], int], Descriptor] = {}

    def launch(
        self, pointers: tuple[int, ...], workspace: int, stream: int, is_capturing: bool
    ) -> None:
        pack = self._packs.get((pointers, workspace)) or self._new_pack(pointers, workspace)
        handle = self._handle
        # Also when a capture starts or ends, which cuDNN may note as the stream is set.
        if self._streams.get(handle) != (stream, is_capturing):
            check(self._library.cudnnSetStream(handle, stream))
            self._streams[handle] = stream, is_capturing
        status = self._library.cudnnBackendExecute(handle, self.descriptor.pointer, pack.pointer)
        if status:
            check(status)

    def _new_pack(self, pointers: tuple[int, ...], workspace: int) -> Descriptor:
        pack = (
            Descriptor(Kind.VARIANT_PACK)
            .set(Attr.VARIANT_PACK_UNIQUE_IDS, Type.INT64, *self._ids)
            .set(Attr.VARIANT_PACK_DATA_POINTERS, Type.VOID_PTR, *pointers)
            .set(Attr.VARIANT_PACK_WORKSPACE, Type.VOID_PTR, workspace)
            .finalize()
        )
        return state.remember(self._packs, (pointers, workspace), pack, _MOST_PACKS)


def _identity(config: Descriptor) -> Config:
    (engine,) = config.children(Attr.ENGINECFG_ENGINE, Kind.ENGINE, 1)
    knobs = [
        (
            knob.number(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE),
            knob.number(Attr.KNOB_CHOICE_KNOB_VALUE),
        )
        for knob in config.children(Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE, _MOST_KNOBS)
    ]
    return Config(engine.number(Attr.ENGINE_GLOBAL_INDEX), tuple(sorted(knobs)))


def _tensor(uid: int, spec: TensorSpec, data: Data, virtual: bool = False) -> Descriptor:
    return (
        Descriptor(Kind.TENSOR)
        .set(Attr.TENSOR_DATA_TYPE, Type.DATA_TYPE, data)
        .set(Attr.TENSOR_DIMENSIONS, Type.INT64, *spec.shape)
        .set(Attr.TENSOR_STRIDES, Type.INT64, *spec.strides)
        .set(Attr.TENSOR_UNIQUE_ID, Type.INT64, uid)
        .set(Attr.TENSOR_BYTE_ALIGNMENT, Type.INT64, spec.alignment)
        .set(Attr.TENSOR_IS_VIRTUAL, Type.BOOLEAN, virtual)
        .finalize()
    )


def _operations(conv: Convolution) -> Iterator[Descriptor]:
    # Half precision is always summed in float32.
    compute = Data.DOUBLE if conv.data == Data.DOUBLE else Data.FLOAT
    x, w, y, *addends = (_tensor(uid, spec, conv.data) for uid, spec in enumerate(conv.tensors, 1))
    steps: list[Descriptor | None] = [*addends, *[None] * conv.relu]
    results = [_tensor(100 + i, conv.y, compute, virtual=True) for i in range(len(steps))] + [y]
    yield _convolution(conv, compute, (x, w, results[0]))
    for addend, before, after in zip(steps, results, results[1:], strict=False):
        mode = Pointwise.RELU_FWD if addend is None else Pointwise.ADD
        function = Descriptor(Kind.POINTWISE).set(Attr.POINTWISE_MODE, Type.POINTWISE_MODE, mode)
        if addend is None:
            function.set(Attr.POINTWISE_NAN_PROPAGATION, Type.NAN_PROPOGATION, Nans.PROPAGATE_NAN)
        function.set(Attr.POINTWISE_MATH_PREC, Type.DATA_TYPE, compute).finalize()
        operation = Descriptor(Kind.OPERATION_POINTWISE)
        operation.refer(Attr.OPERATION_POINTWISE_PW_DESCRIPTOR, function)
        operation.refer(Attr.OPERATION_POINTWISE_XDESC, before)
        operation.refer(Attr.OPERATION_POINTWISE_YDESC, after)
        if addend is not None:
            operation.refer(Attr.OPERATION_POINTWISE_BDESC, addend)
        yield operation.finalize()


def _convolution(conv: Convolution, compute: Data, tensors: Sequence[Descriptor]) -> Descriptor:
    geometry = (
        Descriptor(Kind.CONVOLUTION)
        .set(Attr.CONVOLUTION_COMP_TYPE, Type.DATA_TYPE, compute)
        .set(Attr.CONVOLUTION_CONV_MODE, Type.CONVOLUTION_MODE, ConvolutionMode.CROSS_CORRELATION)
        .set(Attr.CONVOLUTION_SPATIAL_DIMS, Type.INT64, len(conv.stride))
        .set(Attr.CONVOLUTION_DILATIONS, Type.INT64, *conv.dilation)
        .set(Attr.CONVOLUTION_FILTER_STRIDES, Type.INT64, *conv.stride)
        .set(Attr.CONVOLUTION_PRE_PADDINGS, Type.INT64, *conv.padding)
        .set(Attr.CONVOLUTION_POST_PADDINGS, Type.INT64, *conv.padding)
        .finalize()
    )
    kind, direction, names = _OPERATIONS[conv.unknown]
    prefix = f"OPERATION_CONVOLUTION_{direction}_"
    scalar = Type.DOUBLE if compute == Data.DOUBLE else Type.FLOAT
    operation = Descriptor(kind).refer(Attr[prefix + "CONV_DESC"], geometry)
    operation.set(Attr[prefix + "ALPHA"], scalar, 1.0).set(Attr[prefix + "BETA"], scalar, 0.0)
    for name, tensor in zip(names, tensors, strict=True):
        operation.refer(Attr[prefix + name], tensor)
    return operation.finalize()
