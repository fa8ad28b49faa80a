"""The devices that megapick covers."""

import torch

from megapick.core.device import Device
from megapick.runtime.devices.cpu import Cpu
from megapick.runtime.devices.cuda import Cuda


class _Devices(dict[torch.device, Device | None]):
    """Filled as tensors arrive. None stands for a device that is left to torch."""

    def __missing__(self, location: torch.device) -> Device | None:
        device: Device | None = None
        if location.type == "cpu":
            device = Cpu(location)
        elif location.type == "cuda" and torch.version.cuda:  # ROCm calls itself "cuda" too
            device = Cuda(location)
        return self.setdefault(location, device)


DEVICES = _Devices()
