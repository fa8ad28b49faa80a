"""The kernel library for each processor, as it is built at install.

`setup.py` reads this before torch is installed, so it imports only the contract.
"""

import functools
import hashlib
import platform
from pathlib import Path
from typing import NamedTuple

from megapick.algorithms.compiled import contract

FOLDER = Path(__file__).with_name("c")
FLAGS = ("-O2", "-ffp-contract=off", "-fno-math-errno", "-falign-loops=64")

# Joined in this order, they make one translation unit.
HEADERS = (
    *("vectors.h", "tasks.h", "threads.h", "sums.h", "numbers.h"),
    *("epilogue.h", "pixels.h", "microkernel.h", "panels.h"),
)
KERNELS = (
    *(
        "gemm.c",
        "direct.c",
        "narrow.c",
        "int8_weights.c",
        "planar.c",
        "redo.h",
        "winograd.c",
        "depthwise.c",
        "few_rows.c",
    ),
    *("stencil.c", "spans.h", "packing_gemm.c", "double_gemm.c", "gathered.h", "attention.c"),
    *("few_queries.c", "attention_gradient.c"),
    *("weight_gradient.h", "weight_gradient.c", "depthwise_gradient.c", "winograd_gradient.c"),
    *("interleaving.h", "interleaved.c", "interleaved_gradient.c", "tiny_products.c"),
    *("elementwise.c", "pooling.c", "norms.c", "batch_norm.c", "hash.c", "bands.c", "gather.c"),
)


class Target(NamedTuple):
    """An instruction set. The C is told all of this as macros, and asks for a feature by name."""

    name: str
    lanes: int
    registers: int
    most_vectors: int  # in a panel
    # Each with the capability, as torch names it, that a processor needs besides.
    features: tuple[tuple[str, str | None], ...]
    instructions: tuple[str, ...]  # the compiler's flags

    @property
    def flags(self) -> tuple[str, ...]:
        sizes = {
            "LANES": self.lanes,
            "REGISTERS": self.registers,
            "MOST_VECTORS": self.most_vectors,
        }
        own = dict(self.features)
        macros = sizes | {f"HAS_{name.upper()}": int(name in own) for name in FEATURES}
        return (*self.instructions, *(f"-D{name}={value}" for name, value in macros.items()))

    @property
    def file_name(self) -> str:
        """After the source, so that an edited one never runs a stale binary."""
        return f"kernels-{self.name}-{digest(source(), *FLAGS, *self.flags)}.so"


FEATURES = (
    "masks",  # part of a vector is loaded and stored at no extra cost
    "pairs",  # bfloat16 numbers are multiplied two by two
    "quads",  # bytes are multiplied four by four
)

_AVX = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")
_OF_AVX512 = (("masks", None), ("pairs", "avx512_bf16"), ("quads", "avx512_vnni"))
AVX512 = Target("avx512", 16, 32, 4, _OF_AVX512, _AVX512)
AVX2 = Target("avx2", 8, 16, 3, (("quads", "avx_vnni"),), _AVX)
NEON = Target("neon", 4, 32, 4, (("quads", "dot"),), ())


def of_this_architecture() -> tuple[Target, ...]:
    on_arm = dict.fromkeys(("aarch64", "arm64"), (NEON,))
    return {"x86_64": (AVX512, AVX2), **on_arm}.get(platform.machine(), ())


@functools.cache
def source(kernels: tuple[str, ...] = KERNELS) -> str:
    texts = ((name, (FOLDER / name).read_text("utf-8")) for name in (*HEADERS, *kernels))
    files = (f'#line 1 "{name}"\n{text}' for name, text in texts)
    return contract.declarations() + "".join(files)


@functools.cache
def digest(*texts: str) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:12]
