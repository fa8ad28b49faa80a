"""torch's layers, computing through the proxy, and `convert`, which swaps them into a model."""

import types
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from megapick.core.operators import signatures
from megapick.core.operators.signatures import of_layer
from megapick.dispatch.proxy import dispatch
from megapick.dispatch.routing import routing
from megapick.runtime import torch_internals
from megapick.runtime.torch_internals import WHY_UNSUPPORTED

Tensor = torch.Tensor
ModuleT = TypeVar("ModuleT", bound=nn.Module)

_LINEAR = of_layer(signatures.LINEAR)
_CONV = {rank: of_layer(signature) for rank, signature in signatures.CONV.items()}
_TRANSPOSE = {rank: of_layer(signature) for rank, signature in signatures.CONV_TRANSPOSE.items()}


def _convolve(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        input = F.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)
        padding = 0
    arguments = (layer.stride, padding, layer.dilation, layer.groups)
    return dispatch(_CONV[len(layer.kernel_size)], input, weight, bias, arguments)


def _convolve_transposed(layer: Any, input: Tensor, output_size: list[int] | None) -> Tensor:
    if layer.padding_mode != "zeros":
        raise ValueError(f"Only `zeros` padding mode is supported for {type(layer).__name__}")
    rank = len(layer.kernel_size)
    output_padding = layer._output_padding(
        input, output_size, layer.stride, layer.padding, layer.kernel_size, rank, layer.dilation
    )
    arguments = (layer.stride, layer.padding, tuple(output_padding), layer.groups, layer.dilation)
    return dispatch(_TRANSPOSE[rank], input, layer.weight, layer.bias, arguments)


def _renamed(layer: type[nn.Module], name: str) -> Any:
    """TorchScript cannot run the proxy, so it gets torch's method, under a name of its own."""
    if WHY_UNSUPPORTED:
        return None
    method = getattr(layer, name)
    copy = types.FunctionType(method.__code__, method.__globals__, "_torchs", method.__defaults__)
    copy.__annotations__ = method.__annotations__
    return copy


class _Conv(nn.Module):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            return _convolve(self, input, weight, bias)
        return self._torchs(input, weight, bias)  # type: ignore[operator]


class _ConvTranspose(nn.Module):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not is_scripting():
            return _convolve_transposed(self, input, output_size)
        return self._torchs(input, output_size)  # type: ignore[operator]


if WHY_UNSUPPORTED:  # what is missing may be one of the protected members that these use
    del _Conv._conv_forward, _ConvTranspose.forward


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d`, by the algorithm that the strategy chooses.

    It is a subclass with the same arguments and `state_dict`. `convert` makes one of torch's layer.
    """

    _torchs = _renamed(nn.Conv1d, "_conv_forward")


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d`, by the algorithm that the strategy chooses.

    It is a subclass with the same arguments and `state_dict`. `convert` makes one of torch's layer.
    """

    _torchs = _renamed(nn.Conv2d, "_conv_forward")


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d`, by the algorithm that the strategy chooses.

    It is a subclass with the same arguments and `state_dict`. `convert` makes one of torch's layer.
    """

    _torchs = _renamed(nn.Conv3d, "_conv_forward")


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, by the algorithm that the strategy chooses.

    It is a subclass with the same arguments and `state_dict`. `convert` makes one of torch's layer.
    """

    _torchs = _renamed(nn.ConvTranspose1d, "forward")


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, by the algorithm that the strategy chooses.

    It is a subclass with the same arguments and `state_dict`. `convert` makes one of torch's layer.
    """

    _torchs = _renamed(nn.ConvTranspose2d, "forward")


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, by the algorithm that the strategy chooses.

    It is a subclass with the same arguments and `state_dict`. `convert` makes one of torch's layer.
    """

    _torchs = _renamed(nn.ConvTranspose3d, "forward")


class _EqualToTorchs(type):
    """`quantize_dynamic` looks a layer's class up in dicts, and passes over one that is missing."""

    def _as_key(cls) -> type:
        return nn.Linear if cls is Linear else cls

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._as_key()

    def __hash__(cls) -> int:
        return type.__hash__(cls._as_key())


class Linear(nn.Linear, metaclass=_EqualToTorchs):
    """`torch.nn.Linear`, by the algorithm that the strategy chooses.

    It is a subclass with the same arguments and `state_dict`. `convert` makes one of torch's layer.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return dispatch(_LINEAR, input, self.weight, self.bias)
        return F.linear(input, self.weight, self.bias)


class _Routed(nn.Module):
    """For layers whose products are inside torch's fused operators, where only routing sees them.

    It overrides the call and leaves `forward`, so that TorchScript and the fast path see no change.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch_internals.is_tracing_for_compiler():
            return super().__call__(*args, **kwargs)
        with routing():
            return super().__call__(*args, **kwargs)


class MultiheadAttention(_Routed, nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, under `routing`. `convert` makes one of torch's layer."""


class TransformerEncoderLayer(_Routed, nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, under `routing`. `convert` makes one of torch's layer."""


class _RoutedInTraining(_Routed):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            return super().__call__(*args, **kwargs)
        return nn.Module.__call__(self, *args, **kwargs)


class BatchNorm1d(_RoutedInTraining, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, under `routing` while it trains."""


class BatchNorm2d(_RoutedInTraining, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, under `routing` while it trains."""


class BatchNorm3d(_RoutedInTraining, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, under `routing` while it trains."""


_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose1d: ConvTranspose1d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
    nn.Linear: Linear,
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
}
_WITH_BATCH_NORM = _REPLACEMENTS | {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
}


def convert(model: ModuleT, *, batch_norm: bool = False) -> ModuleT:
    """Make a model's convolution, linear and attention layers megapick's, in place. Returns it.

    Only their class changes, so parameters, ties, hooks and `state_dict` stay as they are. It
    serves training and inference, and each layer is tuned at its first call. The transformer
    layers and `nn.MultiheadAttention` keep their fast path, and run under `routing`. RNNs are left
    alone, and so are subclasses, which may compute something else. `routing` reaches both.

    With `batch_norm=True` BatchNorm is converted too, which speeds up training on a CPU. Leave it
    off if the program finds those layers by their exact class, as in `type(m) is nn.BatchNorm2d`,
    or as `torch.ao.quantization.fuse_modules` does.

    >>> model = mp.convert(model)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        convert_layer(module, batch_norm)
    return model


def convert_layer(module: nn.Module, batch_norm: bool = False) -> None:
    kind, ours = type(module), _WITH_BATCH_NORM if batch_norm else _REPLACEMENTS
    if kind in ours:
        module.__class__ = ours[kind]
        if isinstance(module, _Routed):
            # By this, `torch.fx` knows not to trace into it.
            module.__module__ = kind.__module__
    elif parametrize.is_parametrized(module) and kind.__bases__[0] in ours:
        # torch made this class to hold the parametrised properties; rebuild it on ours.
        base = ours[kind.__bases__[0]]
        module.__class__ = type(kind.__name__, (base,), dict(vars(kind)))
    elif isinstance(module, LazyModuleMixin) and module.cls_to_become in ours:
        module.cls_to_become = ours[module.cls_to_become]
        if issubclass(module.cls_to_become, _Routed):
            module.__module__ = kind.__module__
