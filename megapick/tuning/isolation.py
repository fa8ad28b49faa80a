"""The conditions that candidates are tried under, whatever the caller's were."""

import contextlib
from collections.abc import Iterator

import torch

from megapick.core.device import Device
from megapick.runtime import packing, registry, torch_internals


@contextlib.contextmanager
def isolated(device: Device) -> Iterator[None]:
    """`plain_modes` on an idle device, which gets its memory back at the end.

    Allocate in a function that is called inside, so that the memory is free to go by then.
    """
    device.synchronize()  # or a candidate could be blamed for the caller's last kernel
    with device.returning_memory(), plain_modes(device):
        yield


@contextlib.contextmanager
def plain_modes(device: Device) -> Iterator[None]:
    """No grad, autocast, routing or inference mode, and the global generators left as they were."""
    gpus = [device.location] if device.location.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch_internals.unrouted(),
        torch_internals.autocast_disabled(),
        # Only a user's candidate might draw. Otherwise this would just rewind other threads.
        torch.random.fork_rng(gpus, enabled=registry.has_users_algorithms()),
        packing.even_without_room(),
    ):
        yield
