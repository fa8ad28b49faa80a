"""A user's own function as a candidate."""

import functools
import hashlib
import types
from collections.abc import Callable, Iterator

import torch

from megapick.core import state
from megapick.core.algorithm import Algorithm, Attributes, Runner
from megapick.core.operators import matmul
from megapick.core.problem import Problem
from megapick.errors import reraise_if_fatal
from megapick.migrations import store as migrations

OPERATORS = (
    *(f"{stem}{rank}d" for stem in ("conv", "conv_transpose") for rank in (1, 2, 3)),
    "matmul",
    "linear",
)


class UsersAlgorithm(Algorithm):
    def __init__(
        self,
        operator: str,
        name: str,
        function: Callable[..., torch.Tensor],
        attributes: Attributes,
        supports: Callable[[Problem], bool] | None,
        version: str | None,
    ) -> None:
        self.name = name
        # The attributes and the operator are part of it, since stored trials depend on them.
        code = version or list(code_identity(function))
        identity = migrations.identity_of_users_algorithm(operator, attributes, code)
        self.version = hashlib.sha256(identity.encode()).hexdigest()[:12]
        self._operator = operator
        self._function = function
        self._attributes = attributes
        self._supports = supports

    def supports(self, problem: Problem) -> bool:
        # `linear` is a matrix product too.
        if self._operator not in (problem.label, problem.op):
            return False
        return self._supports is None or self._supports(problem)

    def attributes(self, problem: Problem) -> Attributes:
        return self._attributes

    def prepare(self, problem: Problem) -> Runner:
        def run(
            input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> torch.Tensor:
            before, state.thread.in_users_algorithm = state.thread.in_users_algorithm, True
            try:
                with torch.no_grad():
                    return self._call(problem, input, weight, bias)
            finally:
                state.thread.in_users_algorithm = before

        return run

    def _call(
        self, problem: Problem, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if self._operator == "linear":
            return self._function(input, weight, bias)
        if self._operator == "matmul":
            output = self._function(input, matmul.right_matrix(problem, weight))
            return output if bias is None else output + bias
        stride, padding, dilation, transposed, output_padding, groups = problem.geometry
        if transposed:
            return self._function(
                input, weight, bias, stride, padding, output_padding, groups, dilation
            )
        return self._function(input, weight, bias, stride, padding, dilation, groups)


def code_identity(thing: object, depth: int = 0) -> Iterator[object]:
    """What defines a function's behaviour, as far as it reads the same in every process."""
    parts: list[object] = []
    if isinstance(thing, types.FunctionType):
        parts = [thing.__code__, thing.__defaults__, *(thing.__kwdefaults__ or {}).values()]
        # The helpers that it calls in its own module, too.
        helpers = map(thing.__globals__.get, thing.__code__.co_names)
        parts += [
            h
            for h in helpers
            if isinstance(h, types.FunctionType)
            and h is not thing
            and h.__module__ == thing.__module__
        ]
        for cell in thing.__closure__ or ():
            try:
                parts.append(cell.cell_contents)
            except ValueError as error:  # not yet assigned
                reraise_if_fatal(error)
                continue
    elif isinstance(thing, functools.partial):
        parts = [thing.func, thing.args, *sorted(thing.keywords.items())]
    elif isinstance(thing, types.MethodType):
        parts = [thing.__func__, *sorted(getattr(thing.__self__, "__dict__", {}).items())]
    elif callable(thing) and isinstance(thing.__call__, types.MethodType):
        parts = [getattr(thing, "forward", thing.__call__)]
    elif isinstance(thing, types.CodeType):
        parts = [thing.co_code, thing.co_names, thing.co_consts]
    elif isinstance(thing, tuple):
        parts = list(thing)
    elif isinstance(thing, int | float | str | bytes | None):
        yield thing
    else:
        yield getattr(thing, "__qualname__", type(thing).__qualname__)
    if depth < 8:
        for part in parts:
            yield from code_identity(part, depth + 1)
