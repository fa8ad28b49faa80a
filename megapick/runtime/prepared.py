"""Preparing a plan for a problem, and running it: for eager calls, gradients and graphs alike."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from megapick.core import state
from megapick.core.algorithm import TORCH, Plan, Rewrite, Runner, Step, plan_name
from megapick.core.caching import cached_property
from megapick.core.operators import epilogue, onednn_faults, sizes, torch_runner
from megapick.core.problem import Problem, TensorSpec
from megapick.core.state import counters
from megapick.core.trial import Trial, leads
from megapick.errors import (
    is_out_of_memory,
    is_passing,
    reraise_if_fatal,
    summarise,
    suppress,
    warn_once,
)
from megapick.report import Report
from megapick.runtime import launch_extension, layouts, packing, registry
from megapick.runtime.devices import host_memory
from megapick.runtime.observation import observed
from megapick.runtime.torch_internals import (
    IMPL,
    address_of,
    count_dispatch_modes,
    empty_on_cpu,
    has_function_mode,
    is_profiler_on,
)

# torch's operator for a call that is too short to tune, and so with torch's own autograd.
TOO_SHORT: Plan = (Step(TORCH, "1", TORCH, "too short"),)

_CPU = torch.device("cpu")
_NOTICEABLE_PRODUCTS = 1 << 24  # on fewer, a wider dtype costs under a millisecond
_MOST_SLOWDOWN = 2  # times torch's time
BYTES_PACKED_A_SECOND = 1e9  # into fresh pages, on a slow machine


Resize = Callable[[Problem], "PreparedCall | None"]


class CCall(partial[None]):
    """A function of the kernel library, bound to no team and to its sizes."""

    @property
    def arguments(self) -> bytes:
        return self.args[1]

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """Of the function and of its arguments."""
        parts: tuple[Any, ...] = (self.func, self.arguments)
        return tuple(ctypes.cast(part, ctypes.c_void_p).value or 0 for part in parts)


class Operand(NamedTuple):
    """Where one of a kernel's inputs comes from."""

    place: int  # among the call's operands
    layout: TensorSpec | None = None  # that it is copied to, if it lies otherwise
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None  # such as to its packed form


class Launch(NamedTuple):
    """A prepared call as launch.c reads it."""

    function: int
    sizes: int
    inputs: tuple[Operand | torch.Tensor | None, ...]
    allocate: Callable[[], torch.Tensor]
    scratch_bytes: int


def _launch_in_c() -> Callable[[Launch, tuple[Any, ...]], torch.Tensor | None] | None:
    functions = (
        f"aoti_torch_get_{name}" for name in ("dim", "strides", "data_ptr", "storage_size")
    )
    with suppress(OSError):
        return launch_extension.load((Operand, IMPL), list(map(address_of, functions)))
    return None


launch_in_c = _launch_in_c()


@dataclass(frozen=True, eq=False)
class PreparedCall:
    """A kernel with all that it needs: one of ours in C, a cuDNN plan or a cuBLASLt algorithm.

    `function` takes six addresses: input, weight, bias, residual, output and scratch, each 0 if
    there is none. It writes all of the output, and needs nothing in the scratch.
    """

    function: Callable[..., object]
    inputs: tuple[Operand | torch.Tensor | None, ...]  # the first four; a tensor is a constant
    output: TensorSpec
    scratch_bytes: int
    dtype: torch.dtype
    location: torch.device
    resize: Resize | None = None  # gives the call for another size of its class, if that is simple
    # Gives the function that writes to a part of a larger tensor, if it can.
    into: Callable[[TensorSpec], CCall | None] | None = None
    # The shape of the sums over each channel that it can write to the third address on its way:
    # the bias's gradient beside the weight's, or a BatchNorm's statistics.
    sums: tuple[int, ...] = ()
    runs_in_bands: bool = False  # a graph may run it a few rows at a time, between its neighbours
    may_overwrite_residual: bool = False  # it reads each element just before it writes that output

    def __call__(self, *operands: Any) -> torch.Tensor:
        # A mode, such as the verifier's, must see the allocations.
        is_watched = has_function_mode() or count_dispatch_modes()
        if launch_in_c and not is_watched and (launch := self._launch):
            output = launch_in_c(launch, operands)
            if output is not None:
                return output
        return self.launch_in_python(operands, not is_watched)

    @cached_property
    def _launch(self) -> Launch | None:
        """None where huge pages matter more than the host's microseconds."""
        largest = max(self.output.numel * self.dtype.itemsize, self.scratch_bytes)
        if not isinstance(self.function, CCall) or largest >= host_memory.LARGE:
            return None
        (function, sizes), (shape, strides, _) = self.function.addresses, self.output
        allocate = partial(empty_on_cpu, (*shape,), (*strides,), self.dtype)
        return Launch(function, sizes, self.inputs, allocate, self.scratch_bytes)

    def launch_in_python(self, operands: tuple[Any, ...], is_unwatched: bool) -> torch.Tensor:
        held, addresses = [], []
        tensor: Any
        for tensor in self.inputs:
            if type(tensor) is Operand:
                place, layout, convert = tensor
                tensor = operands[place]
                if layout is not None and tensor.stride() != layout.strides:
                    tensor = layouts.laid_out(tensor, layout)
                if convert is not None:
                    tensor = convert(tensor)
                held.append(tensor)
            addresses.append(0 if tensor is None else layouts.address_of(tensor))
        shape, strides, _ = self.output
        scratch = None
        if is_unwatched and self.location == _CPU:
            output = empty_on_cpu((*shape,), (*strides,), self.dtype)
            if output.nbytes >= host_memory.LARGE:
                host_memory.prefer_huge_pages(output)
            if self.scratch_bytes:
                scratch = empty_on_cpu((self.scratch_bytes,), (1,), torch.uint8)
                if self.scratch_bytes >= host_memory.LARGE:
                    host_memory.prefer_huge_pages(scratch)
        else:
            output = torch.empty_strided(shape, strides, dtype=self.dtype, device=self.location)
            if self.scratch_bytes:
                # From torch's allocator, which orders reuse by stream and knows of graph capture.
                scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.location)
        self.function(*addresses, output.data_ptr(), 0 if scratch is None else scratch.data_ptr())
        return output

    @property
    def is_c_function(self) -> bool:
        return isinstance(self.function, CCall)

    def with_inputs(self, inputs: tuple[Operand | torch.Tensor | None, ...]) -> "PreparedCall":
        kept = (self.output, self.scratch_bytes, self.dtype, self.location)
        return PreparedCall(
            self.function,
            inputs,
            *kept,
            into=self.into,
            runs_in_bands=self.runs_in_bands,
            may_overwrite_residual=self.may_overwrite_residual,
        )


def build(problem: Problem, plan: Plan) -> Runner:
    """Prepare a plan. Its result has the strides that the problem asks for."""
    *rewrites, (inner, part, innermost) = registry.walk(problem, plan)
    run = innermost.prepare(part)
    for _, part, rewrite in reversed(rewrites):
        assert isinstance(rewrite, Rewrite)
        run = rewrite.around(part, _as_inner(run, inner))
        inner = part
    if part != problem:
        run = epilogue.after(run, problem)
    if isinstance(run, PreparedCall) or (plan[0].name == TORCH and not problem.is_gradient):
        return run
    output = problem.output
    return lambda *operands: layouts.as_output(run(*operands), output)


def build_overwriting(problem: Problem, plan: Plan) -> Runner | None:
    """The plan for a caller that has no more use for the residual, if that helps it."""
    _, part, algorithm = next(registry.walk(problem, plan))
    return algorithm.prepare_overwriting(problem) if part == problem else None


def _as_inner(run: Runner, problem: Problem) -> Runner:
    """Hold a rewrite to its declared sub-problem: vendor kernels trust those strides blindly."""
    fit = layouts.fitter(problem)

    def run_inner(*operands: torch.Tensor | None) -> torch.Tensor:
        fitted = [
            None if tensor is None or spec is None else fit(tensor, spec)
            for tensor, spec in zip(operands, problem.operands, strict=True)
        ]
        return layouts.laid_out(run(*fitted), problem.output)

    return run_inner


class Choice:
    """A plan that has been chosen and prepared. If it ever fails, torch answers."""

    is_too_short = False
    lead: float | None = None  # torch's time over its own, at this size or the one it is taken from
    avoids_fault = False  # torch's own call would meet one of oneDNN's, so it must not be made
    is_provisional = False  # from a brief search or another size, so `explain` searches in full
    avoids_slow_path = False  # then, though it has no times, it is known to be far ahead of torch
    is_row_invariant: bool | None = None  # found out when `batch_invariant` asks
    doubt: str | None = None  # why it was not stored as the problem's answer
    is_interim = False  # it only stands in until a search or a check has ended
    replaced_by: "Choice | None" = None  # after that

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        reproducible: bool,
        why: str,
        trials: tuple[Trial, ...] = (),
    ) -> None:
        self.problem = problem
        self.plan = plan
        self.report = Report(problem, plan_name(plan), why, trials)
        self.is_torch = plan[0].name == TORCH
        self.is_too_short = plan == TOO_SHORT
        self.reproducible = reproducible
        self.runner = build(problem, plan)
        self.avoids_fault = onednn_faults.is_faulty(problem)
        if self.is_torch and self.avoids_fault and sizes.work(problem) > _NOTICEABLE_PRODUCTS:
            why = f"oneDNN is known to fail on shapes like {problem}"
            warn_once("widened", f"{why}, so torch runs it in a wider dtype, which is slower")
        before, after = self.report.torch_seconds, self.report.seconds
        self.saving = before - after if before and after else 0.0
        self.lead = leads(trials).get(plan[0].source) if before and after else None
        self._torch_seconds = before or math.inf

    @property
    def is_native(self) -> bool:
        """Whether the program's own call of torch does the same."""
        return self.is_torch and not self.avoids_fault

    def resized(self, problem: Problem) -> "Choice | None":
        """For another size of its class, with no more work than the kernel's new arguments."""
        if self.plan[0].name == TORCH and not self.is_too_short:
            trials = (registry.trial_of(problem, self.plan),)
            return Choice(problem, self.plan, self.reproducible, self.report.why, trials)
        resize = self.runner.resize if isinstance(self.runner, PreparedCall) else None
        runner = resize and resize(problem)
        return _Resized(self, problem, runner) if runner else None

    def run(self, *operands: torch.Tensor | None) -> torch.Tensor:
        start, packed = perf_counter(), counters.packing_seconds
        counters.calls_running += 1
        try:
            if state.process.observers or is_profiler_on():
                output = observed(self.report, self.runner, *operands)
            else:
                output = self.runner(*operands)
            self._count(perf_counter() - start, counters.packing_seconds - packed)
            return output
        except packing.NoRoomToPack:
            return self._run_without_room(*operands)
        except Exception as error:
            reraise_if_fatal(error)
            if self.is_torch:
                raise
            self.problem.device.raise_if_lost()  # any earlier kernel may be to blame
            self._note_failure(error)
        finally:
            counters.calls_running -= 1
        # Outside the handler, whose traceback would hold on to the failed call's memory.
        return torch_runner(self.problem)(*operands)

    def run_with_sums(self, *operands: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The output and `PreparedCall.sums`, if the kernel gives both and does not fail."""
        runner = self.runner
        if not (isinstance(runner, PreparedCall) and runner.sums):
            return None
        start, sums = perf_counter(), operands[0].new_empty(runner.sums)
        runner = runner.with_inputs((*runner.inputs[:2], sums, runner.inputs[3]))
        try:
            if state.process.observers or is_profiler_on():
                output = observed(self.report, runner, *operands)
            else:
                output = runner(*operands)
            self._count(perf_counter() - start)
            return output, sums
        except Exception as error:
            reraise_if_fatal(error)
            self._note_failure(error)
            return None

    def note_duel(self, torch_seconds: float, own_seconds: float) -> None:
        """Times from the job's own calls, for a choice that has had no race."""
        self.lead, self._torch_seconds = torch_seconds / own_seconds, torch_seconds

    def _count(self, seconds: float, packing_seconds: float = 0.0) -> None:
        """Add a call's estimated saving. It goes by a ratio, since a machine's speed drifts."""
        if self.lead is None:
            counters.seconds_not_compared += 0 if self.is_torch else seconds
        elif self.problem.device.kind != "cpu":  # where the clock sees only the launch
            counters.seconds_saved += self.saving
        else:
            # What slows a call is taken to slow torch's by the same factor, up to a limit.
            longest = _MOST_SLOWDOWN * self._torch_seconds
            own = min(seconds - packing_seconds, longest) if seconds > packing_seconds else 0.0
            saving = min(own * self.lead, longest) - own - packing_seconds
            counters.seconds_saved += saving / (counters.calls_running or 1)

    def _run_without_room(self, *operands: torch.Tensor | None) -> torch.Tensor:
        advice = "so some weights are packed on every call, or left to torch"
        warn_once("packed_limit", f"packed_limit is reached, {advice}")
        if not self._is_worth_packing_each_call:
            return torch_runner(self.problem)(*operands)
        with packing.even_without_room():
            return self.run(*operands)

    @cached_property
    def _is_worth_packing_each_call(self) -> bool:
        if self.reproducible:
            return True
        if self.saving:
            return self.saving > self.problem.nbytes(self.problem.weight) / BYTES_PACKED_A_SECOND
        return self.avoids_slow_path

    def _note_failure(self, error: Exception) -> None:
        name = self.report.chosen
        why = f"{name} raised {summarise(error)}"
        warn_once(("run", name), f"torch answers {self.problem}, because {why}")
        if not is_out_of_memory(error) and not is_passing(error):
            self.runner, self.is_torch = torch_runner(self.problem), True
            self.saving, self.lead = 0.0, None
            self.avoids_fault = onednn_faults.is_faulty(self.problem)
            self.report = Report(self.problem, TORCH, why, self.report.trials)


class _Resized(Choice):
    is_torch, saving, _torch_seconds = False, 0.0, math.inf

    def __init__(self, like: Choice, problem: Problem, runner: Runner) -> None:
        self.problem, self.plan, self.runner = problem, like.plan, runner
        self._why, self.lead = like.report.why, like.lead
        self.reproducible, self.avoids_slow_path = like.reproducible, like.avoids_slow_path

    @cached_property
    def report(self) -> Report:  # type: ignore[override]
        trial = registry.trial_of(self.problem, self.plan)
        return Report(self.problem, trial.name, self._why, (trial,))
