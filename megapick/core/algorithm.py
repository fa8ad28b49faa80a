"""What an algorithm is: the one interface behind vendor engines, rewrites and users' functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from megapick.core.problem import Problem

TORCH = "torch"

# Takes a problem's operands, with exactly its shapes and strides, and returns a new tensor.
Runner = Callable[..., torch.Tensor]


class Attributes(NamedTuple):
    reproducible: bool = True  # equal operands give equal bits
    transform: bool = False  # Winograd or FFT, whose rounding errors are a few times larger
    compiled: bool = False  # needs a compiler at run time
    shape_specific: bool = False  # is built anew for each shape, so no other size can reuse it
    on_request: bool = False  # is a candidate only under op_compile=True

    def combined(self, inner: "Attributes") -> "Attributes":
        return Attributes(
            self.reproducible and inner.reproducible,
            self.transform or inner.transform,
            self.compiled or inner.compiled,
            self.shape_specific or inner.shape_specific,
            self.on_request or inner.on_request,
        )


class Step(NamedTuple):
    """The stored identity of one algorithm: enough for its source to rebuild it."""

    source: str
    version: str
    name: str
    config: str = ""


# An algorithm, then the one that solves its sub-problem, and so on.
Plan = tuple[Step, ...]


def plan_name(plan: Plan) -> str:
    """Names joined by ``>``. An innermost ``torch`` goes without saying."""
    return ">".join([plan[0].name, *(step.name for step in plan[1:] if step.name != TORCH)])


class Source(ABC):
    """Something that offers algorithms for a problem, as cuDNN does."""

    name: str
    version = "1"  # change it when results or speed change, and stored trials are made afresh
    multiplies = False  # whether it convolves by matrix products, whose precision has other flags
    takes_any_operator = False  # whether it is offered attention and BatchNorm too
    takes_complex = False  # likewise, complex numbers
    takes_narrow = False  # likewise, a layer with a `Problem.precision`
    takes_scaling = False  # whether what it fuses may include `Problem.scaling`
    packs_weight = False  # whether it runs on a rearranged copy
    # Whether tests have shown it right at any size, with a sample's bits the same in any batch.
    # Just our own C kernels are.
    is_for_any_size = False
    # Whether it only rearranges the work for torch's kernels, and so cannot beat one of ours that
    # beats torch. Measured by `benchmarks/wins.py`; in float64 it can.
    yields_to_our_kernels = False
    has_untested_neighbours = False  # whether they may crash, so that only a full search tries them

    @abstractmethod
    def supports(self, problem: Problem) -> bool:
        """Cheap, because a warm start asks too."""

    @abstractmethod
    def algorithms(self, problem: Problem) -> Iterable["Algorithm"]:
        """The candidates, likeliest first."""

    @abstractmethod
    def rebuild(self, problem: Problem, step: Step) -> "Algorithm":
        """The algorithm with this identity, without listing the others."""

    def neighbours(self, problem: Problem, step: Step) -> Iterable["Algorithm"]:
        """Unlisted variations on an algorithm that did well."""
        return ()

    def is_promising(self, problem: Problem) -> bool:
        """Whether it can win at this size. If not, it is neither listed nor reused."""
        return True

    def packed_bytes(self, problem: Problem) -> int:
        return problem.nbytes(problem.weight) if self.packs_weight else 0

    def family(self, step: Step) -> str:
        """Names the code behind a configuration. If one crashes, its whole family is avoided."""
        return step.name

    def for_other_sizes(self, problem: Problem, step: Step) -> Step | None:
        """The step for this layer's other sizes. None if each would need its own packed weight."""
        return step

    def fuses(self, problem: Problem) -> bool:
        """Whether it applies the problem's residual and activation. If not, torch does."""
        return False

    def supported_part(self, problem: Problem) -> Problem:
        """The problem that all the other methods are given."""
        if problem.scaling and not self.takes_scaling:
            return problem.unfused
        return problem if self.fuses(problem) else problem.unfused


class Algorithm(Source):
    """One way to solve a problem. It is a source that offers only itself."""

    transform = False

    def attributes(self, problem: Problem) -> Attributes:
        return Attributes(transform=self.transform)

    def workspace_bytes(self, problem: Problem) -> int:
        """Memory beyond the operands and the output: temporaries and packed weights."""
        return 0

    @abstractmethod
    def prepare(self, problem: Problem) -> Runner:
        """A `PreparedCall` for a kernel that takes addresses, or else a function of tensors."""

    def prepare_overwriting(self, problem: Problem) -> Runner | None:
        """The same computation with its result in the residual's memory, if that is quicker."""
        return None

    @property
    def step(self) -> Step:
        return Step(self.name, self.version, self.name)

    def algorithms(self, problem: Problem) -> Iterable["Algorithm"]:
        return [self] if self.is_promising(problem) else []

    def rebuild(self, problem: Problem, step: Step) -> "Algorithm":
        return self


class Rewrite(Algorithm):
    """An algorithm that turns its problem into another, whose algorithm is picked in turn."""

    @abstractmethod
    def subproblem(self, problem: Problem) -> Problem: ...

    @abstractmethod
    def around(self, problem: Problem, inner: Runner) -> Runner:
        """Prepare, given the prepared algorithm for the sub-problem."""

    def tunes_inner(self, problem: Problem) -> bool:
        """Whether a search of the sub-problem can find what no direct candidate offers."""
        return True

    def prepare(self, problem: Problem) -> Runner:
        raise TypeError(f"{self.name} needs the algorithm for its sub-problem: call around()")
