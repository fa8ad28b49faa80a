"""What the passes and the executor know about each of ATen's operators, in one table."""

import enum
import functools
from typing import Any

import torch

from megapick.runtime import torch_internals


class Trait(enum.Flag):
    CONVOLUTION = enum.auto()
    POINTWISE = enum.auto()  # torch tags most of these itself
    COPY = enum.auto()  # changes a layout or an identity, and no value
    CAST = enum.auto()  # the same, unless it changes the dtype or the device
    RESHAPE = enum.auto()
    KEEPS_LAYOUT = enum.auto()  # channels last in, channels last out; so does a pointwise one
    UPSAMPLING = enum.auto()
    READS_STRIDES = enum.auto()  # so its inputs must lie as they did in the trace
    READS_ROWS = enum.auto()  # so it is quickest with the last axis innermost
    LIKE_FIRST = enum.auto()  # takes only a shape or a dtype from its first argument
    LIKE_SECOND = enum.auto()
    IN_ACTIVATIONS = enum.auto()  # models write GELU and its kin with these
    EXACT = enum.auto()  # moves values, or rounds each once: no batch can change a bit
    PER_SAMPLE = enum.auto()  # treats each index of its first axis alone, unless `dim` names it
    PORTABLE = enum.auto()  # checks its arguments and touches nothing else, so a file may name it


_T = Trait
_MOVES = _T.EXACT | _T.PORTABLE
_ON_SAMPLES = _T.PER_SAMPLE | _T.PORTABLE
_ON_IMAGES = _T.KEEPS_LAYOUT | _ON_SAMPLES

# An operator has the traits of every row that names it.
_TABLE = (
    (
        _T.CONVOLUTION | _ON_SAMPLES,
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
    ),
    (
        _ON_SAMPLES,
        """
        linear matmul mm _int_mm bmm addmm baddbmm softmax _softmax log_softmax _log_softmax
        logsumexp sum mean prod var std var_mean cumsum cumprod norm linalg_vector_norm
        instance_norm glu cosine_similarity layer_norm rms_norm scaled_dot_product_attention
        """,
    ),
    (_T.READS_ROWS, "layer_norm rms_norm"),
    (
        _ON_IMAGES,
        """
        batch_norm group_norm prelu avg_pool1d avg_pool2d avg_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        """,
    ),
    (
        _T.KEEPS_LAYOUT | _MOVES,
        "cat pad constant_pad_nd pixel_shuffle max_pool1d max_pool2d max_pool3d",
    ),
    (
        _T.UPSAMPLING | _ON_IMAGES,
        """
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
        upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa
        """,
    ),
    (_T.COPY | _MOVES, "alias clone contiguous detach lift_fresh lift_fresh_copy"),
    (_T.CAST | _MOVES, "to _to_copy type_as"),
    (_T.RESHAPE | _MOVES, "reshape flatten unflatten"),
    (_T.READS_STRIDES | _MOVES, "as_strided as_strided_scatter view_as_complex"),
    (_T.LIKE_SECOND | _MOVES, "type_as expand_as reshape_as view_as"),
    (
        _T.LIKE_FIRST | _MOVES,
        "new_zeros new_ones new_full new_empty zeros_like ones_like full_like empty_like",
    ),
    (_T.LIKE_FIRST, "rand_like randn_like randint_like new_empty_strided"),
    (_T.READS_STRIDES, "new_empty_strided empty_strided view_as_complex_copy"),
    (
        _T.POINTWISE,
        """
        hardswish hardsigmoid hardtanh leaky_relu gelu silu mish elu softplus relu6 log_sigmoid
        __and__ __or__ __xor__ rsub square floor_divide
        """,
    ),
    (
        _T.IN_ACTIVATIONS,
        "add sub mul div neg pow exp erf tanh sigmoid hardsigmoid relu6 hardtanh",
    ),
    (
        _MOVES,
        """
        view view_as_real permute transpose t numpy_T mT movedim swapaxes squeeze unsqueeze expand
        select slice narrow split split_with_sizes chunk unbind unfold diagonal repeat tile stack
        concat roll flip tril triu pixel_unshuffle im2col embedding index index_select gather
        index_put scatter copy fill zero masked_fill where one_hot meshgrid outer
        zeros ones full empty eye arange linspace scalar_tensor
        max min amax amin argmax argmin all any sort argsort topk
        adaptive_max_pool1d adaptive_max_pool2d
        """,
    ),
    (_T.PORTABLE, "einsum"),
    (_T.EXACT, "add sub rsub mul div neg abs sqrt relu relu6 clamp hardtanh maximum minimum"),
)


@functools.cache
def traits_of(target: Any) -> Trait:
    name, traits = name_of(target), Trait(0)
    for own, names in _TABLE:
        if name in names.split():
            traits |= own
    if name and (Trait.POINTWISE in traits or torch.Tag.pointwise in target.tags):
        traits |= Trait.POINTWISE | Trait.KEEPS_LAYOUT | _ON_SAMPLES
    if target is torch.ops.aten.view.dtype:
        traits |= Trait.READS_STRIDES
    return traits


def name_of(target: Any) -> str:
    """Such as ``conv2d``, for any overload. Empty for whatever is not one of ATen's operators."""
    is_aten = isinstance(target, torch_internals.OpOverload) and target.namespace == "aten"
    return target.overloadpacket.__name__ if is_aten else ""
