"""The parts that check results."""

import contextlib
import copy
import hashlib
import importlib
import multiprocessing
import runpy
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import relative_error
from torch import nn

import megapick as mp
from megapick.core import operators
from megapick.core.problem import Geometry, MatmulParams, Op, Problem
from megapick.core.trial import Trial
from megapick.runtime import layouts, registry
from megapick.runtime.devices import DEVICES
from megapick.selection.candidates import by_name, usable_sources
from megapick.tuning.isolation import isolated
from megapick.tuning.known_answer import KnownAnswer
from megapick.tuning.verify import verify

from acceptance.common import Row, Rows, Run, Skip

TOLERANCE = 3e-2  # for bfloat16, as a share of the largest value
NEIGHBOURS_CHECKED = 12


def problems(run: Run) -> Iterator[Problem]:
    """A spread of operators, ranks, layouts, dtypes, alignments and fusions."""
    device = DEVICES[run.randn(1).device]

    def make(op: Op, params: Any, *tensors: Any, activation: str | None = None) -> Problem:
        specs = [None if t is None else layouts.spec_of(t, device) for t in tensors]
        return operators.make_problem(
            op, params, specs, tensors[0].dtype, device, activation=activation
        )

    padded = Geometry.plain(2)._replace(padding=(1, 1))
    variants = [(torch.bfloat16, True), (torch.float32, False), (torch.float16, False)]
    for dtype, last in [*variants, (torch.float64, False)]:
        x, w = (run.randn(*s, dtype=dtype, last=last) for s in [(4, 32, 14, 14), (32, 32, 3, 3)])
        a, m, b = (run.randn(*s, dtype=dtype) for s in [(72, 512), (32, 512), (32,)])
        yield make("conv", padded, x, w, b)
        yield make("conv_input_grad", padded, x, x, w)
        yield make("conv_weight_grad", padded, x, x, w)
        yield make("matmul", MatmulParams(True), a, m, b)
    x, w, b = run.randn(4, 32, 14, 14, last=True), run.randn(32, 32, 3, 3, last=True), run.randn(32)
    a, m = run.randn(72, 512), run.randn(32, 512)
    yield make("conv", padded, x, w, b, x, activation="relu")
    yield make("conv", padded._replace(groups=32), x, w[:, :1], b)
    yield make(
        "conv", padded._replace(groups=2, dilation=(2, 2), stride=(2, 1)), x, w[:, :16], None
    )
    yield make(
        "conv", padded._replace(transposed=True, stride=(2, 2), output_padding=(1, 0)), x, w, b
    )
    yield make(
        "conv",
        padded,
        run.randn(x.numel() + 1)[1:].as_strided(x.shape, x.stride()),
        w,
        run.randn(33)[1:],
    )
    yield make("conv", Geometry.plain(1), run.randn(2, 32, 100), run.randn(32, 32, 5), b)
    yield make("conv", Geometry.plain(3), run.randn(2, 8, 6, 9, 9), run.randn(32, 8, 3, 3, 3), b)
    yield make("matmul", MatmulParams(True), a, m, b, run.randn(72, 32), activation="relu")
    yield make("matmul", MatmulParams(True), a, m, b, activation="gelu_tanh")
    yield make("matmul", MatmulParams(), a[:, 1:66].T, run.randn(72, 35), None)
    yield make("matmul", MatmulParams(), a, run.randn(6, 512, 40), None)
    yield make("matmul", MatmulParams(), run.randn(2, 3, 40, 64), run.randn(2, 3, 48, 64).mT, None)
    yield make("matmul", MatmulParams(), a, m[0], None)


def candidates(run: Run) -> Rows:
    """Every listed candidate, and some neighbours of the first, against float64."""
    return run.steps(partial(_candidates_for, run), enumerate(problems(run)))


def _candidates_for(run: Run, number: int, problem: Problem) -> Row:
    listed = by_name(problem, "*" if run.on_gpu else "[!c]*")  # no compiling on a CPU
    vendors = [trial for trial in listed if trial.name.startswith(("cudnn:", "cublaslt:"))]
    neighbours = []
    for first, *_ in (trial.plan for trial in vendors[:1]):
        near = usable_sources(problem)[first.source].neighbours(problem, first)
        neighbours = [registry.new_trial(problem, n) for n in islice(near, NEIGHBOURS_CHECKED)]
    with isolated(problem.device):
        answer = KnownAnswer(problem)
        timer = problem.device.timer(answer.operands[0], 0)

        def tried(trial: Trial) -> Trial:
            name = f"problem {number}, {trial.name}"
            if name in run.journal.deaths:
                return trial.disqualified("failed", "ruined the process")
            with run.journal.running(name):
                return verify(problem, trial, answer, timer)[0]

        listed, neighbours = (list(map(tried, trials)) for trials in (listed, neighbours))
    unfit, rejected = (
        {trial.name: trial.reason for trial in trials if not trial.is_verified}
        for trials in (listed, neighbours)
    )
    return {
        "problem": str(problem),
        "ok": not unfit and bool(vendors or not run.on_gpu),
        "listed": len(listed),
        "from the vendor": len(vendors),
        "unfit": unfit,
        "rejected neighbours": rejected,
        "lose NaNs": [trial.name for trial in listed if trial.keeps_nans is False],
        "declared reproducible, but not": [
            t.name for t in listed if t.attributes.reproducible and t.repeats_bits is False
        ],
    }


def _workload(run: Run) -> tuple[torch.Tensor, Callable[..., torch.Tensor]]:
    """An input, and a convolution and a product on it by either `mp` or `F`."""
    mp.configure(force="cu*" if run.on_gpu else "half_as_float32")
    x, w, b = run.randn(4, 32, 16, 16, last=True), run.randn(32, 32, 3, 3, last=True), run.randn(32)
    matrix = run.randn(48, 32)

    def model(home: object, images: torch.Tensor) -> torch.Tensor:
        return home.linear(home.conv2d(images, w, b, padding=1).movedim(1, -1), matrix)

    chosen = [report.chosen for report in mp.explain_model(model, mp, x).reports]
    if "torch" in chosen:
        raise SystemExit(f"the forced algorithms did not run: {chosen}")
    return x, model


def _compared(name: str, actual: torch.Tensor, expected: torch.Tensor) -> dict[str, object]:
    error = relative_error(actual, expected)
    return {"check": name, "ok": error < TOLERANCE, "error": error}


def streams(run: Run) -> Rows:
    """Threads on streams of their own, with inputs that are still being produced."""
    x, model = _workload(run)

    def work(scale: int) -> torch.Tensor:
        with torch.cuda.stream(torch.cuda.Stream()) if run.on_gpu else contextlib.nullcontext():
            model(mp, x)  # makes this thread's handles, which may synchronise
            late = torch.zeros_like(x)
            if run.on_gpu:
                torch.cuda._sleep(200_000_000)  # a launch on another stream would read zeros
            return model(mp, late.copy_(x * scale)).cpu()

    run.synchronize()
    with ThreadPoolExecutor(4) as pool:
        for scale, result in enumerate(pool.map(work, range(1, 9)), start=1):
            yield _compared(f"stream {scale}", result, model(F, x * scale).cpu())


def capture(run: Run) -> Rows:
    """A cached choice, a stored one and an unknown problem, each captured and replayed."""
    if not run.on_gpu:
        raise Skip("graph capture needs a GPU")
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.5)
    x, model = _workload(run)
    for name, images in [("cached", x), ("stored", x), ("unknown", x[:3].clone())]:
        model(F, images)  # torch needs its warm-up too
        if name == "stored":
            mp.clear_algorithm_cache()
        before, graph = mp.stats().problems_profiled, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = model(mp, images)
        images.normal_()
        graph.replay()
        yield _compared(name, output, model(F, images))
        yield {"check": f"{name}: nothing tuned", "ok": mp.stats().problems_profiled == before}

    leaf, side = x.clone().requires_grad_(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # as torch asks for a warm-up of backward
        _gradient(partial(model, mp), leaf)
    side.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        gradient = _gradient(partial(model, mp), leaf)
    leaf.detach().normal_()
    graph.replay()
    yield _compared("backward", gradient, _gradient(partial(model, F), leaf))


def _gradient(model: Callable[..., torch.Tensor], leaf: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(model(leaf).float().square().sum(), leaf)[0]


def autocast(run: Run) -> Rows:
    """Converted layers on float32 weights: the output, and every gradient."""
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.2, force="cu*" if run.on_gpu else "half_as_float32")
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Linear(16, 48)).to(run.device)
    twins, x = (mp.convert(copy.deepcopy(model)), model), run.randn(4, 32, 18, 18).float()

    def results(model: nn.Module, dtype: torch.dtype) -> list[torch.Tensor]:
        with torch.autocast(run.device, dtype):
            output = model(x.requires_grad_())
        leaves = [x, *model.parameters()]
        return [output, *torch.autograd.grad(output, leaves, output.detach())]

    def compared(dtype: torch.dtype) -> Row:
        pairs = list(zip(*(results(twin, dtype) for twin in twins), strict=True))
        error = max(relative_error(*pair) for pair in pairs)
        is_alike = all(ours.dtype == theirs.dtype for ours, theirs in pairs)
        return {"check": str(dtype), "ok": is_alike and error < TOLERANCE, "error": error}

    return run.steps(compared, [(torch.bfloat16,), (torch.float16,)])


def arrays(run: Run) -> Rows:
    """CuPy on its default stream and on another; NumPy in CPU mode."""
    try:
        library = importlib.import_module("cupy" if run.on_gpu else "numpy")
    except ImportError as error:
        raise Skip("CuPy is not installed") from error
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.5)
    size = 2048 if run.on_gpu else 64
    scopes = {"default stream": contextlib.nullcontext()}
    if run.on_gpu:
        scopes["side stream"] = library.cuda.Stream(non_blocking=True)
    for name, scope in scopes.items():
        with scope:
            a = library.sin(library.arange(size * size, dtype="float32")).reshape(size, size)
            late = a @ a.T @ a / size  # still running when megapick is called
            result = mp.matmul(late, a.T)
            expected = late @ a.T
            error = float(abs(result - expected).max() / abs(expected).max())
        yield {
            "check": name,
            "ok": type(result) is library.ndarray and error < 1e-3,
            "error": error,
        }


def _train_one_step(device: str) -> tuple[str, int]:
    run = Run(device, None)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(effort="full", time_budget=0.5)
    x, w, matrix = run.randn(8, 32, 14, 14, last=True), run.randn(32, 32, 3, 3), run.randn(64, 12)
    leaves = [tensor.requires_grad_() for tensor in (x, w, matrix)]
    output = mp.linear(mp.conv2d(x, w).contiguous(), matrix)
    tensors = [output, *torch.autograd.grad(output, leaves, output.detach())]
    data = torch.cat([tensor.detach().flatten() for tensor in tensors]).float().cpu().numpy()
    return hashlib.sha256(data).hexdigest(), mp.stats().problems_profiled


def processes(run: Run) -> Rows:
    """Two processes race on a cold store; a third starts afterwards."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, spawn) as pool:
        racers = list(pool.map(_train_one_step, [run.device] * 2))
    digest, profiled = _train_one_step(run.device)
    yield {"check": "equal bits", "ok": {bits for bits, _ in racers} == {digest}}
    yield {"check": "no timing on a second start", "ok": profiled == 0 < sum(n for _, n in racers)}


def tune_kernel(run: Run) -> Rows:
    """The example of a CUDA kernel; in CPU mode, that of a C kernel."""
    example = "tune_cuda_kernel.py" if run.on_gpu else "tune_c_kernel.py"
    results, env = runpy.run_path(str(Path(__file__).parents[2] / "examples" / example))["tune"]()
    yield {"ok": bool(results) and not env["failures"], "results": results, "env": env}
