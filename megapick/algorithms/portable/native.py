"""torch's own operator: the candidate to beat, and the one to fall back on."""

from megapick.core import operators
from megapick.core.algorithm import TORCH, Algorithm, Attributes, Runner
from megapick.core.operators.convolution import solved_for
from megapick.core.problem import Problem


class TorchOperator(Algorithm):
    name = TORCH
    takes_any_operator = takes_complex = takes_narrow = takes_scaling = True

    def fuses(self, problem: Problem) -> bool:
        return True

    def supports(self, problem: Problem) -> bool:
        return True

    def attributes(self, problem: Problem) -> Attributes:
        if problem.device.kind == "cpu" or not problem.is_conv:
            return Attributes()
        # `cudnn.benchmark` picks anew in each process, and cuDNN's gradients may use atomics.
        flags = problem.flags
        repeats = flags.deterministic or solved_for(problem) == "features"
        return Attributes(reproducible=repeats and not flags.benchmark)

    def prepare(self, problem: Problem) -> Runner:
        return operators.torch_runner(problem)
