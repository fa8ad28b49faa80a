"""What the processor and a GPU share: both are asked about, and set, through torch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from megapick.core.device import Device, Family, Reader, Undo
from megapick.runtime import torch_internals

# A flag's reader, its writer and the new value.
Change = tuple[Reader, Callable[[Any], Any], Any]


class TorchDevice(Device):
    def conv_memory_format(
        self, input: torch.Tensor, weight: torch.Tensor, geometry: tuple[Any, ...]
    ) -> torch.memory_format:
        return torch_internals.conv_memory_format(input, weight, *geometry)


def set_flags(changes: Iterable[Change]) -> Undo:
    undo = Undo()
    for read, write, value in changes:
        if (before := read()) != value:
            undo.callback(write, before)
            write(value)
    return undo


def flag(name: str, value: object) -> Change:
    return torch_internals.flag_reader(name), torch_internals.flag_writer(name), value


def precision_flag(backend: str, family: Family, value: str) -> Change:
    read = torch_internals.precision_reader(backend, family)
    write = torch_internals.precision_writer(backend, family)
    return read, write, "none" if value == "ieee" and read() == "none" else value
