"""Keeps oneDNN's faults out of the model's own answers, with which a plan is compared."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from megapick.core import operators
from megapick.core.operators import onednn_faults, signatures
from megapick.runtime import layouts
from megapick.runtime.devices import DEVICES
from megapick.runtime.torch_internals import FUSED_TRANSFORMERS, TorchDispatchMode


class SoundConvolutions(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch 2.11 can never again compile `torch.cond`

    def __init__(self, autocast: Callable[[], Any]) -> None:
        super().__init__()
        self._autocast, self._has_met_fault = autocast, False

    def if_needed(self) -> Any:
        """After a first call. A mode slows every operator, and torch may take other paths in it."""
        return self if self._has_met_fault else contextlib.nullcontext()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.convolution.default and args[0].is_cpu and args[0].numel():
            device, call = DEVICES[args[0].device], signatures.CONVOLUTION.normalise(*args)
            if device and call and args[0].dtype == args[1].dtype:
                specs = [None if t is None else layouts.spec_of(t, device) for t in args[:3]]
                problem = operators.make_problem("conv", call.params, specs, args[0].dtype, device)
                if onednn_faults.is_faulty(problem):
                    self._has_met_fault = True
                    return operators.torch_runner(problem)(*args[:3])
        # Autocast is off inside a mode.
        with self._autocast() if func in FUSED_TRANSFORMERS else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))
