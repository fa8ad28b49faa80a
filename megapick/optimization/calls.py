"""One call of an optimized model: what it is for, and its arguments as the user knows them."""

import enum
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from megapick.errors import suppress
from megapick.optimization.compiled_graph import plain_name

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Purpose(enum.Enum):
    SERVE = enum.auto()
    PREPARE = enum.auto()  # for the user's example
    PREPARE_OTHER_BATCH = enum.auto()  # for one that is made from it
    CALIBRATE = enum.auto()  # only to learn the inputs of its graphs
    SAVE = enum.auto()


@dataclass
class Call:
    arguments: Arguments
    purpose: Purpose = Purpose.SERVE
    # Unless it serves: takes the place of a whole graph's call, and is given its trace and inputs.
    intercept: Callable[..., Any] | None = None
    has_marked_axes: bool = False  # then the others are fixed
    records_gradients: bool = field(default_factory=torch.is_grad_enabled)
    is_first_of_trace: bool = False

    @property
    def wording(self) -> tuple[Any, ...]:
        """Its keywords and switches, which often decide whether the model is one graph."""
        args, kwargs = self.arguments
        values = (*args, *kwargs.values())
        return *kwargs, *(x if x is None or type(x) is bool else type(x) for x in values)


class Signature:
    """Of a model's `forward`."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.python: inspect.Signature | None = None
        with suppress(ValueError):  # a scripted module has none
            self.python = inspect.signature(forward)
        self._is_decorated = hasattr(forward, "__wrapped__")
        parameters = self.python.parameters.values() if self.python else ()
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def normalised(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """One form for a call, whichever of its arguments were named, so it needs one trace."""
        if kwargs and self.python and not self._is_decorated:  # which could tell the difference
            with suppress(TypeError):  # the model will raise it too
                bound = self.python.bind(*args, **kwargs)
                return bound.args, bound.kwargs
        return args, kwargs

    def name_of(self, source: str) -> str:
        """Dynamo's name for something, or a text with such names, as the user knows them."""

        def argument(match: re.Match[str]) -> str:
            place = int(match[1])
            return self.positional[place] if place < len(self.positional) else match[0]

        text = re.sub(r"\bargs\[(\d+)\]", argument, plain_name(source))
        return re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)
