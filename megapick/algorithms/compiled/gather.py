"""The work of gather.c: an embedding, so that a chain can begin with one."""

import torch
from torch import Tensor

from megapick.algorithms.compiled import elementwise, library
from megapick.core.problem import TensorSpec
from megapick.runtime.prepared import Operand, PreparedCall

FEWEST_ROWS = 3  # the verifier draws integers below this


def takes(table: Tensor, indices: Tensor) -> bool:
    """An index out of range is left to torch, which raises. In a later call the chain does."""
    if not (table.is_cpu and indices.is_cpu and indices.dtype == torch.int64):
        return False
    if table.dim() != 2 or len(table) < FEWEST_ROWS or table.dtype not in elementwise.DTYPES:
        return False
    least, most = indices.aminmax()
    return table.is_contiguous() and bool(least >= 0 and most < len(table))


def prepare(table: Tensor, indices: Tensor) -> PreparedCall:
    (rows, width), count = table.shape, indices.numel()
    threads = elementwise.threads_for(count * width, torch.get_num_threads())
    fields = {"images": count, "filters": rows, "channels": width * table.itemsize}
    function, _ = library.bind("gather", [fields | {"threads": threads}])
    inputs = (
        Operand(1, TensorSpec.dense(indices.shape)),
        Operand(0, TensorSpec.dense(table.shape)),
        None,
        None,
    )
    output = TensorSpec.dense((*indices.shape, width))
    return PreparedCall(function, inputs, output, 0, table.dtype, table.device)
