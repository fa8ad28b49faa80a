"""cuDNN's engine configurations, each a candidate of its own."""

import json
from collections.abc import Iterable, Iterator
from enum import Enum
from operator import itemgetter
from typing import Any

import torch

from megapick.algorithms.cuda import cudnn_problem
from megapick.algorithms.cuda.common import (
    PARTLY_FUSED,
    gpu_of,
    launcher,
    taking_turns,
    then_activated,
    without_activation,
)
from megapick.core import state
from megapick.core.algorithm import Algorithm, Attributes, Runner, Source, Step
from megapick.core.operators import epilogue
from megapick.core.operators.convolution import per_channel
from megapick.core.problem import HALF_DTYPES, Problem
from megapick.errors import is_out_of_memory, logger
from megapick.runtime.bindings import cudnn, cudnn_errata
from megapick.runtime.bindings.cudnn_constants import Heuristic, Note
from megapick.runtime.bindings.cudnn_graph import Config, Graph, Plan, Target, Traits
from megapick.runtime.bindings.loading import VendorError
from megapick.runtime.devices.cuda import Cuda
from megapick.runtime.prepared import Operand, PreparedCall

_TRANSFORMS = {note for note in Note if note == Note.FFT or note.name.startswith("WINOGRAD")}
_MOST_VALUES_OF_A_KNOB = 16
_DEFAULT_STREAM = 0  # which CUDA cannot capture

# cuDNN does not say that a CUDA graph may outlive the plans in it, so these are never freed.
CAPTURED_PLANS = state.Slot(set[object])


class Fusion(Enum):
    """How much of the bias, residual and activation an engine takes, as its name starts."""

    NONE = ""
    PARTLY = PARTLY_FUSED
    ALL = "fused_"

    def part_of(self, problem: Problem) -> Problem:
        return without_activation(problem) if self is Fusion.PARTLY else problem

    def graph(self, problem: Problem) -> Graph:
        return graph_of(self.part_of(problem), fused=self is not Fusion.NONE)

    def fits(self, problem: Problem) -> bool:
        if self is Fusion.PARTLY and problem.activation is None:
            return False
        return self is Fusion.NONE or cudnn_problem.can_fuse(self.part_of(problem))


def target_for(gpu: Cuda) -> Target:
    return Target(gpu.handle(cudnn.handles))


def graph_of(problem: Problem, fused: bool) -> Graph:
    """Call it, and use the graph, while the problem's GPU is current."""
    return Graph(cudnn_problem.describe(problem, fused), target_for(gpu_of(problem)))


def is_allowed(problem: Problem, traits: Traits) -> bool:
    # One that compiles would do so again in every process, and in the midst of a graph capture.
    if traits.compiles_at_run_time or Note.DOWN_CONVERT_INPUTS in traits.notes:
        return False
    if Note.REDUCED_PRECISION_REDUCTION in traits.notes and problem.dtype not in HALF_DTYPES:
        return False
    uses_tf32 = problem.dtype == torch.float32 and Note.TENSOR_CORE in traits.notes
    return not uses_tf32 or problem.flags.precision == "tf32"


class Cudnn(Source):
    name = "cudnn"
    has_untested_neighbours = True

    def fuses(self, problem: Problem) -> bool:
        return True

    def supports(self, problem: Problem) -> bool:
        if problem.device.kind != "cuda" or problem.op == "matmul":
            return False
        return problem.flags.vendor_enabled and bool(cudnn.library())

    def algorithms(self, problem: Problem) -> Iterable[Algorithm]:
        fusions = [fusion for fusion in reversed(Fusion) if fusion.fits(problem)]
        lists = [gpu_of(problem).setting_up(_suggested, problem, fusion) for fusion in fusions]
        return taking_turns(*lists)

    def rebuild(self, problem: Problem, step: Step) -> Algorithm:
        fusion, config = _identity(step)
        engine = gpu_of(problem).setting_up(
            lambda: _usable(problem, fusion.graph(problem), fusion, config)
        )
        if engine is None:
            raise ValueError(f"cuDNN does not accept {step.name}")
        return engine

    def family(self, step: Step) -> str:
        return step.name.partition("_k")[0]

    def neighbours(self, problem: Problem, step: Step) -> Iterator[Algorithm]:
        """Change one knob at a time, nearest values first. Few of them are valid."""
        gpu, (fusion, config) = gpu_of(problem), _identity(step)
        graph, chosen = gpu.while_current(fusion.graph, problem), dict(config.knobs)
        changes = [
            [{knob: value} for value in _nearest(values, chosen.get(knob, values.start))]
            for knob, values in gpu.while_current(graph.knob_ranges, config.engine).items()
        ]
        for change in taking_turns(*changes):
            varied = Config(config.engine, tuple(sorted((chosen | change).items())))
            engine = gpu.while_current(_usable, problem, graph, fusion, varied)
            if engine and gpu.while_current(_builds, graph, varied):
                yield engine


def _builds(graph: Graph, config: Config) -> bool:
    try:
        return bool(graph.plan(config))
    except VendorError:
        return False


def _nearest(values: range, current: int) -> list[int]:
    middle = (current - values.start) // values.step
    near = values[max(0, middle - _MOST_VALUES_OF_A_KNOB) : middle + _MOST_VALUES_OF_A_KNOB]
    others = sorted(set(near) - {current}, key=lambda value: (abs(value - current), value))
    return others[:_MOST_VALUES_OF_A_KNOB]


def _identity(step: Step) -> tuple[Fusion, Config]:
    data = json.loads(step.config)
    knobs = tuple((int(knob), int(value)) for knob, value in data["knobs"])
    fusion = {False: Fusion.NONE, "partly": Fusion.PARTLY, True: Fusion.ALL}[data["fused"]]
    return fusion, Config(int(data["engine"]), knobs)


def _suggested(problem: Problem, fusion: Fusion) -> list["Engine"]:
    try:
        graph = fusion.graph(problem)
    except VendorError as error:
        if not cudnn.is_refusal(error):
            raise
        logger.info("cuDNN declines %s: %s", problem, error)
        return []
    configs = dict.fromkeys(config for mode in Heuristic for config in _by_mode(graph, mode))
    return [engine for config in configs if (engine := _usable(problem, graph, fusion, config))]


def _by_mode(graph: Graph, mode: Heuristic) -> list[Config]:
    try:
        return graph.suggestions(mode)
    except VendorError as error:
        if mode != Heuristic.B or is_out_of_memory(error):
            raise
        logger.info("cuDNN's mode B, which torch does without, failed: %s", error)
        return []


def _usable(problem: Problem, graph: Graph, fusion: Fusion, config: Config) -> "Engine | None":
    version = cudnn.library().cudnnGetVersion()
    if cudnn_errata.bars(graph.convolution, config, version, gpu_of(problem).capability):
        return None
    try:
        traits = graph.traits(config.engine)
        if not is_allowed(problem, traits):
            return None
        return Engine(fusion, config, traits, graph.workspace_bytes(config))
    except VendorError as error:
        # Any status: one engine that cannot be built must not take the others with it.
        logger.debug("cuDNN cannot build %s for %s: %s", config, problem, error)
        return None


class Engine(Algorithm):
    def __init__(
        self, fusion: Fusion, config: Config, traits: Traits, workspace_bytes: int
    ) -> None:
        self.name = f"{Cudnn.name}:{fusion.value}{config.tag}"
        self._fusion = fusion
        self._fused = fusion is not Fusion.NONE
        self._config = config
        self._traits = traits
        self._workspace_bytes = workspace_bytes

    @property
    def step(self) -> Step:
        fused = "partly" if self._fusion is Fusion.PARTLY else self._fused
        config = json.dumps({"fused": fused, **self._config._asdict()})
        return Step(Cudnn.name, Cudnn.version, self.name, config)

    def supports(self, problem: Problem) -> bool:
        return is_allowed(problem, self._traits)

    def attributes(self, problem: Problem) -> Attributes:
        notes = self._traits.notes
        return Attributes(Note.NONDETERMINISTIC not in notes, transform=bool(notes & _TRANSFORMS))

    def workspace_bytes(self, problem: Problem) -> int:
        return self._workspace_bytes + cudnn_problem.copied_bytes(problem, self._fused)

    def prepare(self, problem: Problem) -> Runner:
        gpu, fused = gpu_of(problem), self._fused
        order = cudnn_problem.operand_order(problem, fused)
        places: list[int | None] = [place for place in order[:3] if place is not None]
        places += [2 if fused else None, 3 if fused and problem.residual else None]
        inputs = tuple(
            None if place is None else Operand(place, cudnn_problem.as_given(problem, place))
            for place in places
        )
        # From a prepared call's order of addresses to cuDNN's.
        in_order = itemgetter(*(4 if place is None else places.index(place) for place in order))

        def make_plan() -> Plan:
            return self._fusion.graph(problem).plan(self._config)

        def launch(plan: Plan, addresses: tuple[int, ...]) -> None:
            stream = gpu.stream()
            is_capturing = stream != _DEFAULT_STREAM and gpu.is_current_stream_capturing()
            if is_capturing:
                state.process[CAPTURED_PLANS].add(plan)
            plan.launch(in_order(addresses), addresses[5], stream, is_capturing)

        first = gpu.setting_up(make_plan)
        function, nbytes = launcher(gpu, first, make_plan, launch), first.workspace_bytes
        call = PreparedCall(function, inputs, problem.output, nbytes, problem.dtype, gpu.location)
        if self._fusion is Fusion.PARTLY and problem.activation:
            return then_activated(call, problem.activation)
        return (
            call if fused or not (problem.bias or problem.is_fused) else _finishing(call, problem)
        )


def _finishing(call: PreparedCall, problem: Problem) -> Runner:
    """For an engine that takes neither the bias, the residual nor the activation."""

    def run(input: Any, weight: Any, bias: Any, residual: Any = None) -> torch.Tensor:
        output = call(input, weight)
        if bias is not None:
            output += per_channel(bias, output.dim() - 2)
        return epilogue.finish(problem, output, residual)

    return run
