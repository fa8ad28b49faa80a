"""Tune a ResNet-50, print what was chosen, and time it before and after. Downloads nothing."""

import statistics
import time

import torch
import torchvision

import megapick as mp


def seconds(model: torch.nn.Module, images: torch.Tensor) -> float:
    start = time.perf_counter()
    model(images).cpu()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    eager = torchvision.models.resnet50().eval().to(device)
    images = torch.randn(1, 3, 224, 224, device=device)

    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    tuned = mp.optimize(eager, (images,))

    print(tuned.report)
    stats = mp.stats()
    print(
        f"\n{stats.problems_profiled} problems tuned in {stats.tuning_seconds:.1f} s, "
        f"{stats.store_hits} read from the store"
    )

    rounds = [(seconds(eager, images), seconds(tuned, images)) for _ in range(20)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    print(f"before {before * 1e3:.1f} ms, after {after * 1e3:.1f} ms: {before / after:.2f}x")
    expected = eager(images)
    error = (tuned(images) - expected).abs().max() / expected.abs().max()
    print(f"largest relative difference from eager: {error:.1e}")


if __name__ == "__main__":
    main()
