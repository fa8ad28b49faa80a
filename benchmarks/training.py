"""Training against eager: the speed of a step, the losses, when tuning pays back, and memory."""

import argparse
import contextlib
import itertools
import random
import resource
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
import zoo
from harness import Contender, describe_machine, fresh_store, interleaved, seconds_of
from torch import nn

import megapick as mp

WAYS = ("eager", "routing", "convert", "convert with BatchNorm")
SENTENCES = 8  # batches, which one turn goes through
# Later a model learns its few batches by heart, and then two eager runs that start 1e-7 apart
# come to differ by a tenth.
STEPS_COMPARED = 32


class Task(NamedTuple):
    model: nn.Module
    batches: list[Any]
    loss: Callable[[Any], torch.Tensor]
    optimiser: Callable[..., torch.optim.Optimizer] = partial(
        torch.optim.SGD, lr=1e-4, momentum=0.9
    )


def classifier(name: str) -> Task:
    model = zoo.load(name)[0]
    batch = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
    return Task(model, [batch], lambda batch: F.cross_entropy(model(batch[0]), batch[1]))


def unet() -> Task:
    model, images = zoo.load("U-Net")[0], torch.randn(4, 3, 128, 128)
    return Task(model, [images], lambda images: F.mse_loss(model(images)[:, 0], images[:, 0]))


def distilbert(dtype: torch.dtype) -> Task:
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load("distilbert/distilbert-base-uncased")
    lengths = random.Random(0).sample(range(24, 129), SENTENCES)
    batches = [(torch.randint(1000, 20_000, (8, n)), torch.randint(2, (8,))) for n in lengths]

    def loss(batch: Any) -> torch.Tensor:
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            return model(batch[0], labels=batch[1]).loss

    # The optimiser that transformers' Trainer uses.
    return Task(model, batches, loss, partial(torch.optim.AdamW, lr=2e-5, fused=True))


TASKS: dict[str, Callable[[], Task]] = {
    "ResNet-50": partial(classifier, "ResNet-50"),
    "MobileNetV2": partial(classifier, "MobileNetV2"),
    "U-Net": unet,
    "DistilBERT": partial(distilbert, torch.float32),
    "DistilBERT, bfloat16": partial(distilbert, torch.bfloat16),
}


class Trainer:
    """All start alike, and draw the same dropout. A call is one step on each batch."""

    def __init__(self, name: str, way: str) -> None:
        torch.manual_seed(0)
        self.task, self.losses = TASKS[name](), list[float]()
        model = self.task.model.train().requires_grad_()
        self._optimiser = self.task.optimiser(model.parameters())
        self._scope = mp.routing if way == "routing" else contextlib.nullcontext
        if way.startswith("convert"):
            mp.convert(model, batch_norm=way != "convert")

    def __call__(self) -> None:
        for batch in self.task.batches:
            torch.manual_seed(len(self.losses))
            self._optimiser.zero_grad()
            with self._scope():
                loss = self.task.loss(batch)
                loss.backward()
            self._optimiser.step()
            self.losses.append(loss.item())


def race(name: str, strategy: str, rounds: int) -> None:
    trainers = {"eager": Trainer(name, "eager")}
    has_norms = any(isinstance(m, nn.BatchNorm2d) for m in trainers["eager"].task.model.modules())
    ways = WAYS[1:] if has_norms else WAYS[1:-1]
    trainers |= {way: Trainer(name, way) for way in ways}
    steps = len(trainers["eager"].task.batches)
    with fresh_store(strategy):
        before = mp.stats().tuning_seconds
        first = {way: seconds_of(one) for way, one in trainers.items()}
        timings = interleaved({way: Contender(one) for way, one in trainers.items()}, rounds)
        tuning = mp.stats().tuning_seconds - before
    eager, routed = timings["eager"].seconds, timings["routing"].speedup
    saved, lost = eager - eager / routed, first["routing"] - first["eager"]
    payback = f"after {steps * (1 + max(0, lost) / saved):.0f} steps" if saved > 0 else "never"
    expected = trainers["eager"].losses[:STEPS_COMPARED]
    pairs = (zip(trainers[way].losses[:STEPS_COMPARED], expected, strict=True) for way in ways)
    drift = max(abs(ours - theirs) for ours, theirs in itertools.chain(*pairs)) / max(expected)
    gains = ", ".join(f"{way} {timings[way].speedup:.2f}x" for way in ways)
    print(
        f"{name}: eager {eager / steps * 1e3:.0f} ms a step; {gains}; "
        f"{tuning:.1f} s of tuning pay back {payback}; "
        f"over {len(expected)} steps the losses are within {drift:.0e} of eager's",
        flush=True,
    )
    if drift > 0.05:
        raise SystemExit("the losses do not track eager's")


def peak_memory(name: str, way: str, strategy: str) -> int:
    """In a new process, which tunes."""
    command = [sys.executable, __file__, "--models", name, "--strategy", strategy, "--peak", way]
    return int(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--strategy", default="PROFILE_REPRODUCIBLE")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--race-only", action="store_true", help="leave out the memory")
    parser.add_argument("--peak", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.peak:
        trainer = Trainer(args.models[0], args.peak)
        with fresh_store(args.strategy):
            while len(trainer.losses) < 3:
                trainer()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        return
    print(describe_machine())
    # First, since a child starts with the peak of its parent.
    for name in [] if args.race_only else args.models:
        eager, routed = (peak_memory(name, way, args.strategy) for way in WAYS[:2])
        print(f"{name}: peak {eager} MiB, and {routed / eager:.2f} times that while it tunes")
    for name in args.models:
        race(name, args.strategy, args.rounds)


if __name__ == "__main__":
    main()
