"""Runs each convolution and matrix product with the fastest algorithm that is correct."""

from megapick import distributed
from megapick import released_paths as released_paths
from megapick.api import (
    clear_algorithm_cache,
    configure,
    execution_strategy,
    get_conv_execution_strategy,
    get_execution_strategy,
    get_settings,
    options,
    register,
    set_conv_execution_strategy,
    set_execution_strategy,
    unregister,
)
from megapick.core.problem import Problem
from megapick.core.trial import Trial
from megapick.dispatch.routing import disable, enable, routing
from megapick.errors import DeviceLostError, FileError, MegapickWarning, NotTunedError, SettingError
from megapick.explanation import explain, explain_model, stats
from megapick.functional import (
    addmm,
    bmm,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    einsum,
    linear,
    matmul,
    mm,
    scaled_dot_product_attention,
)
from megapick.kernel_tuning import compile_kernel, tune_kernel
from megapick.nn import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Linear,
    MultiheadAttention,
    TransformerEncoderLayer,
    convert,
)
from megapick.optimization import OptimizedModule, optimize
from megapick.profiling import profile
from megapick.profiling.summary import RunReport
from megapick.report import GraphReport, LayerReport, ModelReport, Report, Stats
from megapick.strategy import Strategy

__version__ = "0.2.0"

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DeviceLostError",
    "FileError",
    "GraphReport",
    "LayerReport",
    "Linear",
    "MegapickWarning",
    "ModelReport",
    "MultiheadAttention",
    "NotTunedError",
    "OptimizedModule",
    "Problem",
    "Report",
    "RunReport",
    "SettingError",
    "Stats",
    "Strategy",
    "TransformerEncoderLayer",
    "Trial",
    "addmm",
    "bmm",
    "clear_algorithm_cache",
    "compile_kernel",
    "configure",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "disable",
    "distributed",
    "einsum",
    "enable",
    "execution_strategy",
    "explain",
    "explain_model",
    "get_conv_execution_strategy",
    "get_execution_strategy",
    "get_settings",
    "linear",
    "matmul",
    "mm",
    "optimize",
    "options",
    "profile",
    "register",
    "routing",
    "scaled_dot_product_attention",
    "set_conv_execution_strategy",
    "set_execution_strategy",
    "stats",
    "tune_kernel",
    "unregister",
]
