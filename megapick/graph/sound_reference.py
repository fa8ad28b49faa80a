"""Keeps oneDNN's faults out of the model's own answers, with which a plan is compared."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from megapick.core import operators
from megapick.core.operators import onednn_faults, signatures
from megapick.runtime import layouts
from megapick.runtime.devices import DEVICES
from megapick.runtime.torch_internals import TorchDispatchMode


def for_dtypes(dtypes: Iterable[torch.dtype]) -> Callable[[], Any]:
    """Makes the context to call the model in. A mode slows every operator, so most get none."""
    is_at_risk = any(map(onednn_faults.has_fragile_kernels, dtypes))
    return _SoundConvolutions if is_at_risk else contextlib.nullcontext


class _SoundConvolutions(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # as for `Effects`

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.convolution.default and args[0].is_cpu and args[0].numel():
            device, call = DEVICES[args[0].device], signatures.CONVOLUTION.normalise(*args)
            if device and call and args[0].dtype == args[1].dtype:
                specs = [None if t is None else layouts.spec_of(t, device) for t in args[:3]]
                problem = operators.make_problem("conv", call.params, specs, args[0].dtype, device)
                if onednn_faults.is_faulty(problem):
                    return operators.torch_runner(problem)(*args[:3])
        return func(*args, **(kwargs or {}))
