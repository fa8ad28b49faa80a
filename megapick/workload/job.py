"""One problem of a workload, and the posing of it on this machine."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from megapick.core import operators
from megapick.core.device import ATTENTION_FLAGS, BackendFlags, Device, Undo
from megapick.core.problem import Op, Params, Precision, Problem, TensorSpec
from megapick.runtime.devices import DEVICES
from megapick.runtime.devices.base import set_flags


@dataclass(frozen=True)
class Job:
    """A problem that has not yet met a device. None stands for what this process has set."""

    op: Op
    params: Params
    operands: tuple[TensorSpec | None, ...]
    dtype: torch.dtype
    kind: str
    weights: str  # or "constant": hashed or frozen, by the setting
    activation: str | None
    flags: BackendFlags | None
    threads: int | None
    precision: Precision | None = None

    @contextlib.contextmanager
    def instantiated(self, frozen_weights: bool) -> Iterator[Problem]:
        """The problem, with torch's flags set for it meanwhile."""
        device, family = _device(self.kind), operators.OPERATORS[self.op].family
        flags = self.flags or device.flags(family, self.dtype)
        flags = flags._replace(threads=self.threads or torch.get_num_threads())
        constant = "frozen" if frozen_weights else "hashed"
        weights: Any = constant if self.weights == "constant" else self.weights
        with device.set_flags_to(family, self.dtype, flags), self._set_attention_flags():
            yield operators.make_problem(
                self.op,
                self.params,
                self.operands,
                self.dtype,
                device,
                weights,
                self.activation,
                weights == "fixed",
                self.precision,
            )

    def _set_attention_flags(self) -> Undo:
        if not self.op.startswith("attention") or self.flags is None:
            return Undo()
        off = self.flags.disabled_attention
        return set_flags((*flag, name not in off) for name, flag in ATTENTION_FLAGS.items())


def _device(kind: str) -> Device:
    if kind == "cuda" and not (torch.version.cuda and torch.cuda.is_available()):
        raise RuntimeError("it is for an NVIDIA GPU, and there is none")
    device = DEVICES[torch.empty(0, device=kind).device]
    assert device is not None
    return device
