"""What the cuDNN and cuBLASLt sources share."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from megapick.core.algorithm import Runner
from megapick.core.problem import Problem
from megapick.runtime.devices.cuda import Cuda

T = TypeVar("T")


def gpu_of(problem: Problem) -> Cuda:
    assert isinstance(problem.device, Cuda)
    return problem.device


def launcher(gpu: Cuda, make: Callable[[], T], launch: Callable[..., torch.Tensor]) -> Runner:
    """Calls ``launch(plan, *operands)``, with a plan from `make` that is this thread's own."""
    local = threading.local()
    local.unused = gpu.setting_up(make)  # now, so that a failure shows at once

    def first_launch(*operands: Any) -> torch.Tensor:
        plan = vars(local).pop("unused", None) or make()
        output = launch(plan, *operands)  # it may load the kernel
        local.plan = plan
        return output

    def run(*operands: Any) -> torch.Tensor:
        plan = getattr(local, "plan", None)
        if plan is None:
            return gpu.setting_up(first_launch, *operands)
        return gpu.while_current(launch, plan, *operands)

    return run


def workspace(problem: Problem, nbytes: int) -> torch.Tensor | None:
    """From torch's allocator, which orders its reuse by stream and knows of graph capture."""
    if not nbytes:
        return None
    return torch.empty(nbytes, dtype=torch.uint8, device=problem.device.location)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def taking_turns(*lists: Iterable[T]) -> Iterator[T]:
    """The first of each, then the second of each: a short budget still sees every kind."""
    turns = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return (item for item in turns if item is not None)
