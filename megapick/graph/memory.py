"""Placing the results of C functions in one buffer, each where an earlier one is done with."""

from torch.fx import Node

from megapick.algorithms.compiled.tiling import round_up
from megapick.graph import nodes

_CACHE_LINE = 64


def place(order: list[Node]) -> tuple[dict[Node, int], int]:
    """The offset of each launch's result, and the bytes that all take. Scratch comes first."""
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
    return node.meta["spec"].numel * nodes.known_value(node.args[0]).dtype.itemsize
