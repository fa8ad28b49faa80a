"""What megapick's autograd node costs this host. A short call on a GPU cannot hide that time."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

from megapick.core import state
from megapick.core.device import Device
from megapick.core.problem import MatmulParams
from megapick.core.settings import Settings
from megapick.core.state import Epoch
from megapick.core.trial import EAGER, Mode
from megapick.dispatch import autograd, call_cache
from megapick.runtime import torch_internals
from megapick.runtime.devices import DEVICES
from megapick.strategy import Strategy

_RUNS = 30


def mode_for(device: Device, epoch: Epoch) -> Mode:
    """The mode of a call that records a gradient."""
    if device.kind == "cpu" or Strategy.PROFILE not in epoch.strategy:
        return EAGER
    return training()


def training() -> Mode:
    return Mode("training", node_seconds())


@functools.cache
def node_seconds() -> float:
    """For one forward and backward pass, beyond torch's own node."""
    # On a new thread, which has none of the caller's modes, hooks or autocast.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_measure).result()


def _measure() -> float:
    """On the CPU, with operands so small that only the host's work is left."""
    epoch, cpu = Epoch(Strategy.HEURISTIC, Settings()), DEVICES[torch.device("cpu")]
    assert cpu is not None
    x, weight = (torch.ones(2, 2, dtype=torch.float32, device="cpu").requires_grad_() for _ in "xw")

    def best(linear: Callable[..., torch.Tensor]) -> float:
        times = []
        for _ in range(_RUNS):
            start = time.perf_counter()
            # Given the output's gradient, torch would import sympy.
            torch.autograd.grad(linear(x, weight, None).sum(), (x, weight))
            times.append(time.perf_counter() - start)
        return min(times)

    state.thread.is_internal = True
    with torch_internals.unrouted():  # `enable` routes new threads too
        operands = (x, weight, None)
        choice = call_cache.choose(epoch, cpu, "matmul", MatmulParams(transposed=True), operands)
        return max(0.0, best(autograd.recorded(choice, epoch, EAGER, None)) - best(F.linear))
