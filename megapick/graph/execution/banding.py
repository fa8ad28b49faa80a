"""Joining the consecutive layers of a chain whose results would leave a core's cache."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from megapick.algorithms.compiled import bands
from megapick.graph.execution.schedule import Group, Row, View, work_of


def in_bands(groups: list[Group], outputs: set[Any]) -> list[Group]:
    """`outputs` is what the results of the schedule use."""
    uses = Counter(used for group in groups for one in work_of(group) for used in one.uses)
    uses.update(outputs)
    return [list(_joined(group, uses)) if isinstance(group, list) else group for group in groups]


def _joined(chain: list[Row], uses: Counter[Any]) -> Iterable[Row]:
    threads, runs = torch.get_num_threads(), list[list[Row]]()
    for row in chain:
        run = runs[-1] if runs else []
        if (
            run
            and row.layer
            and _only_feeds(run[-1], row, uses)
            and bands.gains(_layers(run), row.layer, threads)
        ):
            run.append(row)
        else:
            runs.append([row])
    return (run[0] if len(run) == 1 else _as_one(run, threads) for run in runs)


def _layers(run: list[Row]) -> list[bands.Layer]:
    return [row.layer for row in run if row.layer]


def _only_feeds(row: Row, following: Row, uses: Counter[Any]) -> bool:
    output = row.output
    if row.layer is None or type(output) is not View or output.buffer.whole:
        return False
    input, *others = (source for source, _ in following.operands)
    is_read_again = any(type(other) is View and other.buffer is output.buffer for other in others)
    return (
        type(input) is View and input == output and uses[output.buffer] == 2 and not is_read_again
    )


def _as_one(run: list[Row], threads: int) -> Row:
    """The results between the layers take no place in the arena."""
    inner = {row.output.buffer for row in run[:-1]}
    uses = set[Any]().union(*(row.uses for row in run)) - inner
    # An earlier layer reads rows beyond those of the last, which another thread may have written.
    output = run[-1].output.buffer
    output.inputs = [one for one in output.inputs if not any(one in row.uses for row in run[:-1])]
    function, scratch_bytes = bands.bind(_layers(run), threads)
    return Row(run[-1].node, uses, function, [(None, None)] * 5, scratch_bytes, members=run)
