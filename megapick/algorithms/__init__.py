"""The built-in algorithms, in the order of trial: workarounds for slow paths come first."""

from megapick.algorithms.compiled import (
    depthwise,
    few_rows,
    gemm,
    gemm_bfloat16,
    interleaved,
    narrow,
    planar,
    stencil,
    weight_gradient,
    winograd,
)
from megapick.algorithms.compiled.attention import (
    AttentionGradient,
    FewQueries,
    FusedAttention,
    RoundingAttention,
)
from megapick.algorithms.compiled.batch_norm import BatchNorm
from megapick.algorithms.compiled.between import Between
from megapick.algorithms.compiled.complex_gemm import ComplexGemm
from megapick.algorithms.compiled.packing_gemm import DoubleGemm, PackingGemm
from megapick.algorithms.compiled.tiny_products import TinyProducts
from megapick.algorithms.cpu.half_as_float32 import HalfAsFloat32
from megapick.algorithms.cpu.mkl_gemm import MklPackedGemm
from megapick.algorithms.cpu.onednn_conv import OnednnPackedConv, OnednnReluConv
from megapick.algorithms.cpu.onednn_gemm import OnednnPackedGemm, OnednnReluGemm
from megapick.algorithms.cpu.onednn_narrow import AsBfloat16, OnednnInt8
from megapick.algorithms.cuda import attention
from megapick.algorithms.cuda.cublaslt import Cublaslt
from megapick.algorithms.cuda.cudnn import Cudnn
from megapick.algorithms.cuda.triton_gemm import TritonGemm
from megapick.algorithms.portable.fft import Fft
from megapick.algorithms.portable.fold_broadcast import FoldBroadcast
from megapick.algorithms.portable.gemm_scatter import GemmScatter
from megapick.algorithms.portable.gradient_as_conv import GradientAsConv
from megapick.algorithms.portable.gradient_im2col import GradientIm2col
from megapick.algorithms.portable.im2col import Im2col
from megapick.algorithms.portable.integers import IntegersAsFloats, IntMm
from megapick.algorithms.portable.native import TorchOperator
from megapick.algorithms.portable.other_layout import OtherLayout
from megapick.algorithms.portable.padded_sizes import PaddedSizes
from megapick.algorithms.portable.patches import PatchesAsGemm
from megapick.algorithms.portable.pointwise import PointwiseGemm
from megapick.algorithms.portable.pretransposed import Pretransposed
from megapick.algorithms.portable.space_to_batch import SpaceToBatch
from megapick.algorithms.portable.split_batch import SplitBatch
from megapick.algorithms.portable.subpixel import Subpixel
from megapick.algorithms.portable.swapped import Swapped
from megapick.algorithms.portable.winograd import Winograd
from megapick.runtime import registry

for _source in (
    TorchOperator(),
    HalfAsFloat32(),
    FoldBroadcast(),
    IntMm(),
    IntegersAsFloats(),
    SplitBatch(),
    Fft(),
    PaddedSizes(),
    winograd.Winograd(4, 4),
    winograd.Winograd(2, 2),
    winograd.Winograd(2, 2, taps=5),
    winograd.Winograd(3, 3, taps=4),
    winograd.Winograd(1, 4),
    depthwise.DepthwiseLast(),
    depthwise.Depthwise(),
    stencil.Stencil(),
    few_rows.FewRows(),
    TinyProducts(),
    PackingGemm(),
    DoubleGemm(),
    ComplexGemm(),
    gemm.Gemm(),
    gemm_bfloat16.GemmBfloat16(),
    narrow.GemmRounding(),
    narrow.Bfloat16(),
    narrow.Int8(),
    narrow.Int8FewRows(),
    narrow.Int8Widened(),
    planar.Planar(),
    interleaved.Interleaved(),
    gemm.Direct(),
    gemm_bfloat16.DirectBfloat16(),
    weight_gradient.OfWinograd(),
    weight_gradient.OfDepthwise(),
    weight_gradient.WeightGradient(),
    interleaved.InterleavedGradient(),
    PointwiseGemm(),
    PatchesAsGemm(),
    OnednnPackedConv(),
    OnednnReluConv(),
    Winograd(tile=4),
    Winograd(tile=2),
    Subpixel(),
    GradientAsConv(),
    SpaceToBatch(),
    GemmScatter(),
    Im2col(),
    GradientIm2col(),
    OtherLayout(),
    MklPackedGemm(),
    OnednnPackedGemm(),
    OnednnReluGemm(),
    OnednnInt8(),
    AsBfloat16(),
    Pretransposed(),
    Swapped(),
    BatchNorm(),
    FewQueries(),
    RoundingAttention(),
    FusedAttention(),
    AttentionGradient(),
    Between(),
    attention.FlashAttention(),
    attention.CudnnAttention(),
    attention.EfficientAttention(),
    attention.MathAttention(),
    # Last, because their long lists could use up the budget.
    Cudnn(),
    Cublaslt(),
    TritonGemm(),
):
    registry.add(_source)
