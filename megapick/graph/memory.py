"""The memory of a program's C functions: one block for their weights, and one for their results."""

import mmap

import torch
from torch.fx import Node

from megapick.algorithms.compiled.tiling import round_up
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
    """Move the launches' weights, which have no gaps, into one block in their order of use."""
    launches = [n for n in order if "launch" in n.meta and n.meta["launch"].weight is not None]
    sizes = [round_up(node.meta["launch"].weight.nbytes, _CACHE_LINE) for node in launches]
    for node, place in zip(launches, allocate(sum(sizes)).split(sizes), strict=True):
        weight = node.meta["launch"].weight
        moved = place[: weight.nbytes].copy_(
            weight.as_strided((weight.numel(),), (1,)).view(torch.uint8)
        )
        node.meta["launch"] = node.meta["launch"]._replace(weight=moved)
        node.target = ir.layer  # the one for the first run held the old copy


def place(order: list[Node]) -> tuple[dict[Node, int], int]:
    """The offset of each launch's result, and the bytes that all take. Scratch comes first.

    A result goes where an earlier one is done with.
    """
    launches = [node for node in order if "launch" in node.meta]
    scratch = max((node.meta["launch"].scratch_bytes for node in launches), default=0)
    last_use = {node: index for index, node in enumerate(order)}
    for index, node in enumerate(order):
        for source in node.all_input_nodes:
            last_use |= dict.fromkeys(source.meta["owners"], index)

    offsets: dict[Node, int] = {}
    live: list[tuple[int, int, Node]] = []
    total = first = round_up(scratch, _CACHE_LINE)
    for index, node in enumerate(order):
        if "launch" not in node.meta:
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
    return node.meta["spec"].numel * ir.known_value(node.args[0]).dtype.itemsize
