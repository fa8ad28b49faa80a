"""The operators, and the making of problems for them."""

from collections.abc import Sequence

import torch

from megapick.core.algorithm import Runner
from megapick.core.device import Device
from megapick.core.operators import epilogue, narrow, onednn_faults
from megapick.core.operators.attention import Attention
from megapick.core.operators.attention_gradient import AttentionGradient
from megapick.core.operators.base import Operator
from megapick.core.operators.batch_norm import BatchNorm
from megapick.core.operators.convolution import Convolution
from megapick.core.operators.matmul import Matmul
from megapick.core.problem import Op, Params, Precision, Problem, TensorSpec, Weights
from megapick.core.state import shared

OPERATORS: dict[Op, Operator] = {
    "conv": Convolution(),
    "conv_input_grad": Convolution(),
    "conv_weight_grad": Convolution(),
    "matmul": Matmul(),
    "attention": Attention(),
    "attention_grad": AttentionGradient(),
    "batch_norm": BatchNorm(),
    "batch_norm_grad": BatchNorm(),
}


def make_problem(
    op: Op,
    params: Params,
    operands: Sequence[TensorSpec | None],
    dtype: torch.dtype,
    device: Device,
    weights: Weights = "changing",
    activation: str | None = None,
    in_graph: bool = False,
    precision: Precision | None = None,
) -> Problem:
    """A problem under torch's flags as they stand."""
    operator = OPERATORS[op]
    if device.kind != "cpu" and weights != "fixed":
        weights = "changing"  # hashing a weight on a GPU would stall the stream
    output = operator.output(op, params, operands, dtype, device)
    dtypes = operator.operand_dtypes(op, params, operands)
    if precision and op != "attention":
        dtypes, output = narrow.operand_dtypes(precision), narrow.spec_of_output(params, output)
    return Problem(
        op,
        shared(params),
        tuple(map(shared, operands)),
        output,
        dtype,
        device,
        shared(operator.flags(device, dtype)),
        weights,
        activation,
        in_graph,
        dtypes,
        precision,
    )


def operator_of(problem: Problem) -> Operator:
    """The one that draws, runs and checks this problem's operands."""
    operator = OPERATORS[problem.op]
    return narrow.Narrow(operator) if problem.is_narrow else operator


def torch_runner(problem: Problem) -> Runner:
    """What torch would run for a problem."""
    run = operator_of(problem).torch_runner(problem)
    if onednn_faults.is_faulty(problem):
        run = onednn_faults.in_wider_dtype(problem, run)
    return epilogue.after(run, problem) if problem.is_fused else run
