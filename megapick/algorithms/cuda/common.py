"""What the cuDNN and cuBLASLt sources share."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from megapick.core.algorithm import Runner
from megapick.core.operators.epilogue import ACTIVATIONS
from megapick.core.problem import Problem
from megapick.runtime.devices.cuda import Cuda

T = TypeVar("T")
Launch = Callable[[Any, tuple[int, ...]], None]

# Starts the name of a kernel that adds the bias and the residual, and leaves the activation to
# torch. The libraries have few activations, and their ReLU may lose a NaN.
PARTLY_FUSED = "partly_fused_"


def without_activation(problem: Problem) -> Problem:
    return replace(problem, activation=None)


def then_activated(run: Runner, activation: str) -> Runner:
    activate = ACTIVATIONS[activation]
    return lambda *operands: activate(run(*operands))


def gpu_of(problem: Problem) -> Cuda:
    assert isinstance(problem.device, Cuda)
    return problem.device


def launcher(gpu: Cuda, first: T, make: Callable[[], T], launch: Launch) -> Callable[..., None]:
    """Calls ``launch(plan, addresses)`` with this thread's own plan: `first`, or a new one."""
    local = threading.local()
    local.unused = first

    def first_launch(addresses: tuple[int, ...]) -> None:
        plan = vars(local).pop("unused", None) or make()
        launch(plan, addresses)  # it may load the kernel
        local.plan = plan

    def run(*addresses: int) -> None:
        plan = getattr(local, "plan", None)
        if plan is None:
            gpu.setting_up(first_launch, addresses)
        else:
            gpu.while_current(launch, plan, addresses)

    return run


def taking_turns(*lists: Iterable[T]) -> Iterator[T]:
    """The first of each, then the second of each: a short budget still sees every kind."""
    turns = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return (item for item in turns if item is not None)
