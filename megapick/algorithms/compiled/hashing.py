"""The work of hash.c: a large weight is hashed on all threads, since memory sets the pace."""

import ctypes
import functools
import os
from collections.abc import Callable

import torch
import xxhash

from megapick.algorithms.compiled import library
from megapick.algorithms.compiled.contract import Constant
from megapick.core.problem import Problem
from megapick.runtime import packing
from megapick.runtime.prepared import CCall

BLOCK_BYTES = Constant.HASHED_BYTES
_BLOCKS_PER_THREAD = 64  # fewer do not repay waking it
LARGE_BYTES = 2 * _BLOCKS_PER_THREAD * BLOCK_BYTES
_KEYS = os.urandom(2 * BLOCK_BYTES)


def hasher_for(problem: Problem) -> Callable[[torch.Tensor], bytes]:
    is_large = problem.nbytes(problem.weight) >= LARGE_BYTES
    return hash_of if is_large else packing.hash_on_one_thread


def hash_of(weight: torch.Tensor) -> bytes:
    """It does not depend on the number of threads, and means nothing to another process."""
    data = packing.bytes_of(weight)
    blocks = len(data) // BLOCK_BYTES
    sums = (ctypes.c_uint64 * (2 * blocks))()  # one with each key
    threads = min(torch.get_num_threads(), 1 + blocks // _BLOCKS_PER_THREAD)
    bound(blocks, threads)(data, _KEYS, 0, 0, sums, 0)
    hasher = xxhash.xxh3_128(sums)
    hasher.update(memoryview(data)[blocks * BLOCK_BYTES :])
    return hasher.digest()


@functools.lru_cache(256)
def bound(blocks: int, threads: int) -> CCall:
    return library.bind("hash", [{"blocks": blocks, "threads": threads}]).function
