"""Whole models: `optimize` against `cudnn.benchmark` and Inductor, with and without CUDA graphs."""

import copy
from functools import partial

import peers
import torch
import zoo
from harness import Contender, interleaved, relative_error

import megapick as mp

from acceptance.common import Row, Rows, Run

TOLERANCE = 2e-2  # convolutions are TF32, as torch's are by default


def models(run: Run) -> Rows:
    mp.set_execution_strategy("PROFILE")
    mp.configure(time_budget=0.5 if run.on_gpu else 0.0)
    torch.set_grad_enabled(False)

    def row(name: str) -> Row:
        torch.compiler.reset()
        if run.on_gpu:
            model, (inputs,) = zoo.load(name)
        else:
            model, inputs = zoo.UNet((8, 16)).eval(), (torch.randn(1, 3, 16, 16),)
        model, inputs = model.to(run.device), tuple(x.to(run.device) for x in inputs)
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
        error = max(relative_error(call(), model(*inputs)) for call in calls.values())
        timings = interleaved({who: Contender(call) for who, call in calls.items()})
        speedups = {who: round(timing.speedup, 3) for who, timing in list(timings.items())[1:]}
        return {
            "model": name,
            "chosen": optimized.report.chosen,
            "ok": error < TOLERANCE,
            "group": "over cudnn.benchmark",
            "speed-ups": speedups,
        }

    return run.steps(row, zip((run.models or zoo.CLASSIC) if run.on_gpu else ["a small U-Net"]))
