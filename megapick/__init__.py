"""Runs each convolution and matrix product with the fastest algorithm that is correct."""

import importlib
from typing import TYPE_CHECKING, Any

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
from megapick.dispatch.routing import routing
from megapick.enabling import disable, enable
from megapick.errors import (
    DeviceLostError,
    FileError,
    MegapickWarning,
    NotTunedError,
    OutsideGuardsError,
    SettingError,
)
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
from megapick.loading import LoadedModule, load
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
from megapick.report import (
    GraphReport,
    LayerReport,
    ModelReport,
    PrecisionReport,
    Report,
    Stats,
    TraceReport,
)
from megapick.strategy import Strategy

if TYPE_CHECKING:
    from megapick import distributed
    from megapick.kernel_tuning import compile_kernel, tune_kernel
    from megapick.optimization import OptimizedModule, optimize
    from megapick.optimization.saving import save
    from megapick.profiling import profile
    from megapick.profiling.summary import RunReport

__version__ = "0.3.0"

# Imported at first use. `optimize` brings Dynamo, which a loaded program does without.
_LATE = {
    "compile_kernel": "kernel_tuning",
    "tune_kernel": "kernel_tuning",
    "OptimizedModule": "optimization",
    "optimize": "optimization",
    "save": "optimization.saving",
    "profile": "profiling",
    "RunReport": "profiling.summary",
}


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return importlib.import_module("megapick.distributed")
    if name not in _LATE:
        raise AttributeError(f"module 'megapick' has no attribute {name!r}")
    return getattr(importlib.import_module(f"megapick.{_LATE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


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
    "LoadedModule",
    "MegapickWarning",
    "ModelReport",
    "MultiheadAttention",
    "NotTunedError",
    "OptimizedModule",
    "OutsideGuardsError",
    "PrecisionReport",
    "Problem",
    "Report",
    "RunReport",
    "SettingError",
    "Stats",
    "Strategy",
    "TraceReport",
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
    "load",
    "matmul",
    "mm",
    "optimize",
    "options",
    "profile",
    "register",
    "routing",
    "save",
    "scaled_dot_product_attention",
    "set_conv_execution_strategy",
    "set_execution_strategy",
    "stats",
    "tune_kernel",
    "unregister",
]
