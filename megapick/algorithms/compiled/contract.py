"""All that Python tells the kernels. The C's declarations are written from this file.

Python chooses how the work is divided. Each kernel then says how many tasks that makes and how
much scratch they take (`library.bind`), and each packer how large its result is.

`setup.py` reads this before torch is installed, so it imports nothing of megapick's.
"""

import ctypes
import enum
import functools
from ctypes import Structure, c_double, c_long
from typing import Annotated, Any, TypeVar, get_args

_S = TypeVar("_S", bound=type[Structure])


class Constant(enum.IntEnum):
    AXES = 5  # of a pointwise operation
    MOST_INPUTS = 4  # likewise
    CHUNK = 32  # the vectors that each of its instructions runs over
    DEPTHWISE_TILE = 8  # pixels of a row
    FEW_CHANNELS = 16  # with fewer, the pieces of a Winograd filter share their vectors
    HASHED_BYTES = 4096  # in a block
    SCALED_TOGETHER = 64  # weights of a filter that share a scale, where only they are int8
    FEW_ROWS_ON_BYTES = 4  # more are quicker on a widened panel
    WIDEST_GRADIENT_TILE = 4  # filters, when interleaved: each has its address in a register
    LONGEST_K_BLOCK = 128  # terms that registers add up from zero


def _numbered(name: str, members: str) -> Any:
    return enum.IntEnum(name, members, start=0, module=__name__)


Activation = _numbered("Activation", "NO_ACTIVATION RELU RELU6 HARDSWISH SILU GELU GELU_TANH")
Dtype = _numbered("Dtype", "FLOAT32 BFLOAT16 FLOAT16 INT64 FLOAT64")
# What a lane of a microkernel multiplies at once: a float, two bfloat16 numbers, or four bytes.
# Split quads give the same sums on a processor with no instruction for quads.
Arithmetic = _numbered("Arithmetic", "ON_FLOATS ON_PAIRS ON_QUADS ON_SPLIT_QUADS")
# A kernel may prepare its operands, multiply and finish in phases of their own.
Stage = _numbered("Stage", "MAIN PREPARING MULTIPLYING FINISHING")
# The addresses of a call in a chain.
Slot = _numbered("Slot", "FUNCTION ARGUMENTS INPUT WEIGHT BIAS RESIDUAL OUTPUT SCRATCH SLOTS")
Operation = _numbered(
    "Operation",
    "NUMBER ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM MAGNITUDE ROOT EXP SIGMOID TANH"
    " ACTIVATION SINE COSINE",
)
_ENUMS = (Activation, Dtype, Arithmetic, Stage, Slot, Operation)

# An array is a tuple with its lengths.
Triple = Annotated[tuple[int, ...], 3]
Quadruple = Annotated[tuple[int, ...], 4]


def _struct(cls: _S) -> _S:
    def c_type(annotation: Any) -> Any:
        if lengths := get_args(annotation)[1:]:
            return functools.reduce(lambda inner, length: inner * length, lengths[::-1], c_long)
        return {int: c_long, float: c_double}.get(annotation, annotation)

    cls._fields_ = [(name, c_type(kind)) for name, kind in cls.__annotations__.items()]
    return cls


@_struct
class Arguments(Structure):
    """One phase of a kernel's work. The structures below follow the last phase, as its details.

    A problem is a forward convolution with three spatial axes: depth, height and width. A product
    is one with a 1x1x1 filter, and its rows along the width. Strides and starts count elements.
    """

    images: int
    groups: int
    channels: int  # in each group
    filters: int  # likewise
    in_size: Triple
    out_size: Triple
    kernel: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    spacing: Triple  # of the input's pixels, with zeros between them; only `depthwise` takes any
    in_image: int
    in_channel: int
    in_stride: Triple
    in_ring: int  # row y of the input lies at y % in_ring: a power of two, or 0 for no ring
    out_start: int  # these four are the residual's too
    out_image: int
    out_channel: int
    out_stride: Triple
    weight_start: int
    weight_group: int
    weight_filter: int
    weight_channel: int
    weight_stride: Triple  # negative where the filter is read flipped
    packed_start: int
    activation: int
    dtype: int
    is_scaled: int  # the bias is a row of float32 scales, and one of shifts
    arithmetic: int  # of narrow.c
    is_symmetric: int  # likewise: whether zero is the middle one of a pixel's levels
    in_channels: int  # likewise: of all groups, where `channels` counts the packed weight's terms

    # The division. Where it cuts a sum, it follows from the sizes alone, so that the number of
    # threads changes no bit. Only a weight's gradient cuts its sums by the threads.
    threads: int
    steals_from: int  # how many others' shares a thread helps with; with 0 it takes its own whole
    blocks: int  # of pixels, tiles or filters, near-equal in size
    splits: int  # among how many tasks a block's filters are shared, or a long sum
    patch_height: int
    patch_width: int
    groups_at_once: int
    layers: int  # that run in bands
    stage: int
    has_next: int  # a strided transposed convolution, too, has several phases

    # The kernel's own answer.
    scratch_bytes: int  # for each thread
    shared_bytes: int  # for all of them, through all phases


@_struct
class Norm(Structure):
    epsilon: float


@_struct
class Attention(Structure):
    batch: int
    heads: int
    sharers: int  # so many heads have the same keys and values
    queries: int
    keys: int
    depth: int
    width: int
    # Of the query, key, value, mask and output: by batch, head and row. A row has no gaps.
    step: Annotated[tuple[Triple, ...], 5, 3]
    is_causal: int
    is_bool_mask: int
    mask_replaces: int
    is_softmax: int  # a query with no finite score gets NaN, and not zeros
    in_pairs: int
    scale: float


@_struct
class Strides(Structure):
    """Of a product's operand. Its rows or its columns are lines. One of the first two is 1."""

    line: int
    term: int
    batch: Triple


@_struct
class Product(Structure):
    batch: Triple
    rows: int
    depth: int
    columns: int
    left: Strides
    right: Strides
    block_rows: int
    block_columns: int
    rows_at_once: int
    chunk: int  # terms that are packed at a time
    in_pairs: int
    is_packed_first: int  # the right operand, in a phase of its own


@_struct
class AtOnce(Structure):
    """The most that a task of a weight's gradient takes."""

    channels: int
    filters: int
    patches: int  # or Winograd's tiles


@_struct
class Pointwise(Structure):
    """Its instructions follow it."""

    size: Annotated[tuple[int, ...], Constant.AXES]
    # Of the inputs, and then of the output.
    step: Annotated[tuple[tuple[int, ...], ...], Constant.MOST_INPUTS + 1, Constant.AXES]
    dtype: Annotated[tuple[int, ...], Constant.MOST_INPUTS + 1]
    inputs: int
    instructions: int
    chunk_rows: int
    chunk_vectors: int


@_struct
class Instruction(Structure):
    """The inputs are the first values, and each instruction adds one."""

    operation: int
    first: int
    second: int  # or for ACTIVATION, which one
    number: float


@_struct
class Band(Structure):
    """One of the layers that run a few rows at a time."""

    arguments: Arguments  # for one image and one thread
    rows: int  # of its output, at a time
    most_pixels: int  # in a block, which its scratch has room for
    ring: int  # the rows of its output that are held; 0 for all
    row_bytes: int  # of its output
    image_bytes: int  # of its input


@_struct
class Box(Structure):
    """What one lane of an interleaved kernel holds of a tensor: a tile, and some of its channels.

    The axes are in the order of memory. The last has no gaps, and may be several merged into one.
    """

    size: Quadruple
    limit: Quadruple  # the tensor's size. What lies outside it is padding.
    step: Quadruple
    own_step: Quadruple  # in the scratch, in vectors
    along: Quadruple  # the spatial axis along which its tiles are counted
    start: Quadruple  # of the first tile
    advance: Quadruple  # from one tile to the next
    channel_axis: int  # -1 where all channels are merged into another axis
    channel_step: int
    own_channel_step: int
    image_step: int
    elements: int  # of the tensor
    vectors: int  # of the scratch


@_struct
class Tiling(Structure):
    """Of an interleaved kernel. Its `Pass`es follow it, and then their `Offsets`."""

    source: Box
    target: Box
    tiles: Triple  # of an image
    channels_at_once: int
    channels_in_a_subtotal: int
    filters_at_once: int
    width: int  # filters in a register tile
    passes: int


@_struct
class Pass(Structure):
    """Pixels of a tile that all meet the same taps of the filter. Both are runs of `Offsets`."""

    first_pixel: int
    pixels: int
    first_tap: int
    taps: int
    is_first: int  # for these pixels


@_struct
class Offsets(Structure):
    source: int  # in vectors. A pixel's and a tap's add up.
    own: int  # of a pixel in the target's box, or of a tap in the filter


_STRUCTS = (
    *(Arguments, Norm, Attention, Strides, Product, AtOnce, Pointwise, Instruction, Band),
    *(Box, Tiling, Pass, Offsets),
)


@functools.cache
def declarations() -> str:
    """The header that comes before all the C."""

    def field(name: str, kind: Any) -> str:
        if issubclass(kind, ctypes.Array):
            return field(f"{name}[{kind._length_}]", kind._type_)
        return f"{kind.__name__.removeprefix('c_')} {name};"

    lines = [f"#define {name} {value:d}" for name, value in Constant.__members__.items()]
    lines += ["enum { " + ", ".join(one.__members__) + " };" for one in _ENUMS]
    for struct in _STRUCTS:
        fields = " ".join(field(*one[:2]) for one in struct._fields_)
        lines.append(f"typedef struct {{ {fields} }} {struct.__name__};")
    return "\n".join(lines) + "\n"


def initializer(value: Any) -> str:
    """A structure of whole numbers, as C spells it."""
    if isinstance(value, Structure):
        value = [getattr(value, field[0]) for field in value._fields_]
    return str(value) if isinstance(value, int) else "{" + ", ".join(map(initializer, value)) + "}"
