"""Dividing a problem among caches and threads."""

import math

from megapick.algorithms.compiled.library import known_target
from megapick.algorithms.compiled.shapes import Conv
from megapick.core.problem import Problem

POINTER_BYTES = 8

_PRODUCTS_PER_THREAD = 1 << 16  # below this, waking a thread costs more than it gives
_PRODUCTS_FOR_STEALING = 1 << 23  # a thread's. Below this, so does moving a task's data to another.
_MOST_STOLEN_FROM = 3


def threads_for(problem: Problem, products: int) -> int:
    return max(1, min(problem.flags.threads, products // _PRODUCTS_PER_THREAD))


def threads_to_steal_from(threads: int, products: int) -> int:
    return (
        min(threads - 1, _MOST_STOLEN_FROM) if products >= threads * _PRODUCTS_FOR_STEALING else 0
    )


def round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def count_vectors(floats: int) -> int:
    return math.ceil(floats / known_target().lanes)


def vector_bytes(vectors: int) -> int:
    return 4 * known_target().lanes * vectors


def totals_bytes(rows: int) -> int:
    """For a block of rows and one panel."""
    return vector_bytes(rows * known_target().most_vectors)


def scratch_bytes(*parts: int) -> int:
    """For the parts that a task takes in turn, each in whole cache lines."""
    return sum(round_up(part, 64) for part in parts)


def count_panels(conv: Conv) -> int:
    return conv.groups * math.ceil(count_vectors(conv.filters) / known_target().most_vectors)


def panel_floats(conv: Conv) -> int:
    """Of all the panels of packed filters."""
    filters = conv.groups * round_up(conv.filters, known_target().lanes)
    return filters * conv.channels * conv.filter_size


def count_blocks(total: int, most: float, threads: int) -> int:
    """How many near-equal blocks of at most `most`; if several, as many for each thread."""
    blocks = math.ceil(total / max(1, int(most)))
    return min(total, round_up(blocks, threads)) if blocks > 1 else 1


def block_size(total: int, most: float, threads: int = 1) -> int:
    return math.ceil(total / count_blocks(total, most, threads))


def filter_splits(blocks: int, panels: int, threads: int) -> int:
    """Among how many tasks a block's filters are shared, where blocks alone leave threads idle."""
    return min(panels, threads // math.gcd(blocks, threads)) if blocks < 4 * threads else 1


def in_spans(fields: dict[str, int], sums: int) -> list[dict[str, int]]:
    """The phases of a kernel whose sums, so many of them, are cut as in spans.h."""
    if fields["splits"] == 1:
        return [fields]
    fields = fields | {"shared_bytes": 4 * sums * fields["splits"]}
    is_brief = sums * fields["splits"] < _PRODUCTS_PER_THREAD
    return [fields, fields | {"threads": 1, "steals_from": 0} if is_brief else fields]
