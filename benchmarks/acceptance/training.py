"""A training step under autocast: a converted model against `cudnn.benchmark`."""

import copy
from functools import partial

import torch
import zoo
from harness import Contender, interleaved
from torch import nn

import megapick as mp

from acceptance.common import Row, Rows, Run

TOLERANCE = 5e-2  # of the loss, after some steps in bfloat16
STEPS_COMPARED = 3


def training(run: Run) -> Rows:
    mp.set_execution_strategy("PROFILE")
    mp.configure(time_budget=0.3 if run.on_gpu else 0.0)
    torch.backends.cudnn.benchmark = True

    def step(
        model: nn.Module, optimiser: torch.optim.Optimizer, images: torch.Tensor
    ) -> torch.Tensor:
        optimiser.zero_grad()
        with torch.autocast(run.device, run.half):
            loss = model(images).float().square().mean()
        loss.backward()
        optimiser.step()
        return loss.detach()

    def row(batch: int) -> Row:
        model = zoo.load("ResNet-18")[0] if run.on_gpu else zoo.UNet((8,))
        model = model.train().to(run.device, memory_format=torch.channels_last)
        size = 224 if run.on_gpu else 8
        images = run.randn(batch, 3, size, size, dtype=torch.float32, last=True)
        twins = {"cudnn.benchmark": model, "megapick": mp.convert(copy.deepcopy(model))}
        steps = {
            who: partial(step, twin, torch.optim.SGD(twin.parameters(), 1e-3), images)
            for who, twin in twins.items()
        }
        theirs, ours = ([float(one()) for _ in range(STEPS_COMPARED)] for one in steps.values())
        timings = interleaved({who: Contender(one) for who, one in steps.items()})
        return {
            "ok": all(abs(a / b - 1) < TOLERANCE for a, b in zip(ours, theirs, strict=True)),
            "losses": [ours, theirs],
            "group": f"batch {batch}, over cudnn.benchmark",
            "speed-ups": {"megapick": round(timings["megapick"].speedup, 3)},
        }

    # The small batch waits for the host, and must not be slowed.
    return run.steps(row, zip((128, 8) if run.on_gpu else (2,)))
