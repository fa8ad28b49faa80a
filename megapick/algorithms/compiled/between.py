"""The kernels for what lies between a graph's layers, so that a chain of them is not broken.

They are verified, and named by limits and files, as any algorithm is. They have no rivals, so they
serve a graph's nodes directly, and no problem is made to time them by.
"""

import functools
from collections.abc import Iterable
from types import ModuleType

from megapick.algorithms.compiled import (
    between_call,
    blocking,
    elementwise,
    gather,
    library,
    norms,
    pooling,
)
from megapick.algorithms.compiled.versions import version_of
from megapick.core.algorithm import Algorithm, Attributes, Source, Step
from megapick.core.caching import cached_property
from megapick.core.problem import Problem
from megapick.core.trial import Limits, Trial
from megapick.errors import suppress
from megapick.runtime import c_compiler

NAME = "c_between"
POINTWISE, NORMS, POOLING, GATHER = "pointwise", "norms", "pooling", "gather"
KINDS = dict.fromkeys(norms.OPERATORS, NORMS) | dict.fromkeys(pooling.OPERATORS, POOLING)
KINDS["embedding"] = GATHER
OPERATORS = norms.OPERATORS | pooling.OPERATORS

_SOURCES: dict[str, tuple[tuple[str, ...], ModuleType]] = {
    POINTWISE: (("elementwise.c",), elementwise),
    GATHER: (("gather.c",), gather),
    NORMS: (("norms.c",), norms),
    POOLING: (("pooling.c", "norms.c"), pooling),
}


@functools.cache
def step_of(kind: str) -> Step:
    files, module = _SOURCES[kind]
    return Step(
        NAME,
        version_of(files, [m.__name__ for m in (module, between_call, blocking)]),
        f"{NAME}:{kind}",
    )


def allowed_kinds(limits: Limits) -> frozenset[str]:
    trials = {kind: Trial((step_of(kind),), Attributes(), 0) for kind in _SOURCES}
    kinds = frozenset(kind for kind, trial in trials.items() if limits.objection(trial) is None)
    if kinds and not library.why_missing():
        with suppress(c_compiler.CompileError):  # which has warned
            library.load()
            return kinds
    return frozenset()


class Between(Source):
    name = NAME

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return "".join(step_of(kind).version[:4] for kind in _SOURCES)

    def supports(self, problem: Problem) -> bool:
        return False

    def algorithms(self, problem: Problem) -> Iterable[Algorithm]:
        return ()

    def rebuild(self, problem: Problem, step: Step) -> Algorithm:
        raise ValueError(f"{step.name} serves a graph's nodes, not {problem}")
