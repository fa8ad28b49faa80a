"""The memory of a program's C functions: one block for their weights, and one for their results."""

import mmap
from dataclasses import replace

import torch
from torch.fx import Node

from megapick.algorithms.compiled.blocking import round_up
from megapick.errors import suppress
from megapick.graph import ir

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def allocate(size: int) -> torch.Tensor:
    """Bytes on huge pages where the system has them: they spare most misses of the TLB."""
    if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, round_up(size, _HUGE_PAGE) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = torch.frombuffer(pages, dtype=torch.uint8)
    return block.narrow(0, -block.data_ptr() % _HUGE_PAGE, size)


def gather_weights(order: list[Node]) -> None:
    """Move the C functions' weights, which have no gaps, into one block in their order of use."""
    nodes = [n for n in order if ir.info(n).c_call and ir.c_call_of(n).inputs[1] is not None]
    sizes = [round_up(_weight_of(node).nbytes, _CACHE_LINE) for node in nodes]
    for node, place in zip(nodes, allocate(sum(sizes)).split(sizes), strict=True):
        call, weight = ir.c_call_of(node), _weight_of(node)
        bytes_ = weight.as_strided((weight.numel(),), (1,)).view(torch.uint8)
        moved = place[: weight.nbytes].copy_(bytes_)
        ir.make_c_call(node, replace(call, inputs=(call.inputs[0], moved, *call.inputs[2:])))


def _weight_of(node: Node) -> torch.Tensor:
    weight = ir.c_call_of(node).inputs[1]
    assert isinstance(weight, torch.Tensor)
    return weight


def place(order: list[Node]) -> tuple[dict[Node, int], int]:
    """The offset of each C function's result, and the bytes that all take. Scratch comes first.

    A result goes where an earlier one is done with.
    """
    calls = filter(None, (ir.info(node).c_call for node in order))
    scratch = max((call.scratch_bytes for call in calls), default=0)
    last_use = {node: index for index, node in enumerate(order)}
    for index, node in enumerate(order):
        for source in node.all_input_nodes:
            last_use |= dict.fromkeys(ir.info(source).owners, index)

    offsets: dict[Node, int] = {}
    live: list[tuple[int, int, Node]] = []
    total = first = round_up(scratch, _CACHE_LINE)
    for index, node in enumerate(order):
        if not ir.info(node).c_call:
            continue
        size = round_up(nbytes(node), _CACHE_LINE)
        live = sorted((span for span in live if last_use[span[2]] >= index), key=lambda s: s[0])
        # The lowest gap that fits, so that the same memory stays in the caches.
        offset = first
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        live.append((offset, offset + size, node))
        offsets[node], total = offset, max(total, offset + size)
    return offsets, total


def nbytes(node: Node) -> int:
    call = ir.c_call_of(node)
    return call.output.numel * call.dtype.itemsize
