"""Whole models: `optimize` against `cudnn.benchmark` and Inductor, with and without CUDA graphs."""

import copy
import time
from collections.abc import Callable
from functools import partial

import peers
import torch
import zoo
from harness import Contender, interleaved, relative_error

import megapick as mp
from megapick.graph.execution.cuda_graph import Replay

from acceptance.common import Row, Rows, Run

TOLERANCE = 2e-2  # convolutions are TF32, as torch's are by default


def _load(run: Run, name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    if run.on_gpu:
        model, (inputs,) = zoo.load(name)
    else:
        model, inputs = zoo.UNet((8, 16)).eval(), (torch.randn(1, 3, 16, 16),)
    return model.to(run.device), tuple(x.to(run.device) for x in inputs)


def _compared(calls: dict[str, Callable[[], torch.Tensor]], expected: torch.Tensor) -> Row:
    error = max(relative_error(call(), expected) for call in calls.values())
    timings, (peer, *_) = interleaved({who: Contender(call) for who, call in calls.items()}), calls
    speedups = {who: round(timing.speedup, 3) for who, timing in timings.items() if who != peer}
    return {"ok": error < TOLERANCE, "group": f"over {peer}", "speed-ups": speedups}


def replay(run: Run) -> Rows:
    """One ResNet as a CUDA graph, after brief searches, against torch's own as a CUDA graph."""
    mp.set_execution_strategy("PROFILE")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True

    def row(name: str) -> Row:
        model, (x,) = _load(run, name)
        model, x = (one.to(memory_format=torch.channels_last) for one in (model, x))
        start = time.perf_counter()
        optimized = mp.optimize(model, x, cuda_graph=run.on_gpu)
        facts = {"model": name, "chosen": optimized.report.chosen}
        facts["tuning seconds"] = round(time.perf_counter() - start, 1)
        calls = {"cudnn.benchmark": partial(model, x), "megapick": partial(optimized, x)}
        if run.on_gpu:
            graph = Replay(lambda inputs: [model(*inputs)], [x])
            calls = {"cudnn.benchmark, replayed": lambda: graph([x])[0]} | calls
        return facts | _compared(calls, model(x))

    return run.steps(row, [("ResNet-50, batch 8" if run.on_gpu else "a small U-Net",)])


def models(run: Run) -> Rows:
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.5 if run.on_gpu else 0.0)
    torch.set_grad_enabled(False)

    def row(name: str) -> Row:
        torch.compiler.reset()
        model, inputs = _load(run, name)
        torch.backends.cudnn.benchmark = True
        last = copy.deepcopy(model).to(memory_format=torch.channels_last)
        optimized = mp.optimize(model, inputs)
        calls = {
            "cudnn.benchmark": partial(model, *inputs),
            "the same, channels last": partial(last, *inputs),
            "megapick": partial(optimized, *inputs),
        }
        if run.on_gpu:
            calls["megapick, replayed"] = partial(
                mp.optimize(model, inputs, cuda_graph=True), *inputs
            )
            calls["Inductor"] = partial(peers.inductor(model), *inputs)
            calls["Inductor, replayed"] = partial(peers.inductor(model, "reduce-overhead"), *inputs)
        return {"model": name, "chosen": optimized.report.chosen} | _compared(calls, model(*inputs))

    return run.steps(row, zip((run.models or zoo.CLASSIC) if run.on_gpu else ["a small U-Net"]))
