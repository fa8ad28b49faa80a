"""A training step under autocast against `cudnn.benchmark`: converted, and unedited but routed."""

import contextlib
import copy
import time
from functools import partial

import torch
import zoo
from harness import Contender, enabled, interleaved
from torch import nn

import megapick as mp

from acceptance.common import Row, Rows, Run

TOLERANCE = 5e-2  # of the loss, after some steps in bfloat16
STEPS_COMPARED = 3
SCOPES = {"convert": contextlib.nullcontext, "routing": mp.routing, "enable": enabled}


def _step(
    run: Run, model: nn.Module, optimiser: torch.optim.Optimizer, images: torch.Tensor
) -> torch.Tensor:
    optimiser.zero_grad()
    with torch.autocast(run.device, run.half):
        loss = model(images).float().square().mean()
    loss.backward()
    optimiser.step()
    return loss.detach()


def _row(run: Run, way: str, batch: int) -> Row:
    mp.set_execution_strategy("PROFILE")
    torch.backends.cudnn.benchmark = True
    model = zoo.load("ResNet-18")[0] if run.on_gpu else zoo.UNet((8,))
    model = model.train().to(run.device, memory_format=torch.channels_last)
    size = 224 if run.on_gpu else 8
    images = run.randn(batch, 3, size, size, dtype=torch.float32, last=True)
    twin = mp.convert(copy.deepcopy(model)) if way == "convert" else copy.deepcopy(model)
    torchs_step, our_step = (
        partial(_step, run, one, torch.optim.SGD(one.parameters(), 1e-3), images)
        for one in (model, twin)
    )
    theirs, start = [float(torchs_step()) for _ in range(STEPS_COMPARED)], time.perf_counter()
    with SCOPES[way]():
        ours = [float(our_step()) for _ in range(STEPS_COMPARED)]
        first_steps = time.perf_counter() - start
        met = [report.problem for report in mp.explain_model(our_step).reports]
    timings = interleaved(
        {"cudnn.benchmark": Contender(torchs_step), "megapick": Contender(our_step, SCOPES[way])}
    )
    # Routing has to reach autograd's thread. A converted layer may leave its backward to torch.
    gradients = sum(problem.is_gradient for problem in met)
    agrees = all(abs(a / b - 1) < TOLERANCE for a, b in zip(ours, theirs, strict=True))
    return {
        "ok": agrees and (gradients > 0 or way == "convert"),
        "losses": [ours, theirs],
        "gradients met": gradients,
        "seconds of the first steps": round(first_steps, 1),
        "group": f"{way}, batch {batch}, over cudnn.benchmark",
        "speed-ups": {"megapick": round(timings["megapick"].speedup, 3)},
    }


def training(run: Run) -> Rows:
    # The small batch waits for the host, and must not be slowed.
    return run.steps(partial(_row, run, "convert"), zip((128, 8) if run.on_gpu else (2,)))


def routing(run: Run) -> Rows:
    batch = 128 if run.on_gpu else 2
    return run.steps(partial(_row, run), [("routing", batch), ("enable", batch)])
