"""Function modes that megapick may step around, as opposed to those that must see torch's call."""

import contextlib
from collections.abc import Iterator

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext


class Transparent(TorchFunctionMode):
    """A mode of megapick's own, which must be off inside an algorithm."""


def all_are_transparent() -> bool:
    # The default device only affects new tensors, and algorithms always name theirs.
    stack = _get_current_function_mode_stack()
    return all(isinstance(mode, Transparent | DeviceContext) for mode in stack)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Take this thread's modes off the stack. New ones, such as the tuner's, still work."""
    modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
