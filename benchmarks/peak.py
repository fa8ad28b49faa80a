"""Large products and 1x1 convolutions, as a share of the processor's peak of fused multiply-adds.

The peak is that of a loop of nothing else, on the same threads. It takes turns with the layer.
"""

import ctypes
import math
from functools import partial

import torch
import torch.nn.functional as F
from harness import (
    Contender,
    describe_machine,
    fresh_store,
    frozen,
    geomean,
    interleaved,
    require_close,
)

import megapick as mp
from megapick.algorithms.compiled import library, targets
from megapick.runtime import c_compiler, torch_internals

CHAINS, STEPS = 12, 2_000_000
LOOP = f"""
static void only_multiply(int64_t first, int64_t end, void *unused) {{
    vec sums[{CHAINS}], a, b;
    for (int i = 0; i < LANES; i++) a[i] = 1.0f / (i + 3), b[i] = 1.0f / (i + 7);
    UNROLLED for (int i = 0; i < {CHAINS}; i++) sums[i] = splat(i);
    EACH(step, {STEPS})
        UNROLLED for (int i = 0; i < {CHAINS}; i++) sums[i] = add_product(sums[i], a, b);
    UNROLLED for (int i = 0; i < {CHAINS}; i++) __asm__ volatile("" : : VECTOR_REGISTER(sums[i]));
}}
void peak(long threads) {{ megapick_parallel_for(0, threads, 1, only_multiply, 0); }}
"""

# Rows, depth and columns; then batch, channels, side and filters.
PRODUCTS = [(1024, 1024, 1024), (2048, 2048, 2048), (512, 768, 3072), (512, 3072, 768)]
POINTWISE = [(8, 256, 56, 128), (8, 512, 28, 256), (8, 256, 14, 1024), (8, 2048, 7, 512)]


def peak_loop() -> tuple[Contender, float]:
    """The loop, and its floating-point operations."""
    target, threads = library.known_target(), torch.get_num_threads()
    built = c_compiler.load(targets.source(()) + LOOP, [*targets.FLAGS, *target.flags])
    pointer = ctypes.c_void_p.in_dll(built, "megapick_parallel_for")
    pointer.value = torch_internals.address_of("torch_parallel_for")
    flops = 2 * target.lanes * CHAINS * STEPS * threads
    return Contender(partial(built.peak, ctypes.c_long(threads))), flops


def share(name: str, x: torch.Tensor, weight: torch.Tensor) -> float:
    loop, loop_flops = peak_loop()
    theirs, ours = (partial(getattr(home, name), x, weight) for home in (F, mp))
    require_close(output := ours(), theirs())
    contenders = {"loop": loop, "torch": Contender(theirs), "megapick": Contender(ours)}
    timings, flops = interleaved(contenders, 21), 2 * output.numel() * math.prod(weight.shape[1:])
    shares = {who: timing.speedup * flops / loop_flops for who, timing in timings.items()}
    print(
        f"{mp.explain(ours).problem}: {shares['megapick']:.0%}, torch {shares['torch']:.0%}, "
        f"of {loop_flops / timings['loop'].seconds / 1e9:.0f} GFLOP/s"
    )
    return shares["megapick"]


@torch.no_grad()
def main() -> None:
    print(describe_machine())
    with fresh_store(), frozen():
        found = [share("linear", torch.randn(m, k), torch.randn(n, k)) for m, k, n in PRODUCTS]
        print(f"products: {geomean(found):.0%}")
        for layout in (torch.channels_last, torch.contiguous_format):
            images = (torch.randn(n, c, side, side) for n, c, side, _ in POINTWISE)
            found = [
                share("conv2d", x.contiguous(memory_format=layout), torch.randn(f, c, 1, 1))
                for x, (_, c, _, f) in zip(images, POINTWISE, strict=True)
            ]
            print(f"1x1 convolutions, {layout}: {geomean(found):.0%}")


if __name__ == "__main__":
    main()
