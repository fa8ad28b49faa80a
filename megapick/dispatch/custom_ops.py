"""Under `torch.compile`: operators that are opaque to the compiler, and choose at run time."""

from collections.abc import Sequence
from typing import Any

import torch

from megapick.core.operators import convolution, matmul, signatures
from megapick.core.operators.signatures import OpSignature
from megapick.core.problem import Geometry, MatmulParams, Op, TensorSpec
from megapick.dispatch import gradients
from megapick.dispatch.proxy import dispatch
from megapick.runtime import layouts, torch_internals

Tensor = torch.Tensor

_GEOMETRY = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
)
_library = torch.library.Library("megapick", "DEF")
_library.define(
    f"conv(Tensor input, Tensor weight, Tensor? bias, bool constant, {_GEOMETRY}) -> Tensor"
)
_library.define(
    f"conv_grad(Tensor grad, Tensor input, Tensor weight, str op, {_GEOMETRY}) -> Tensor"
)
_library.define(
    "matmul(Tensor input, Tensor other, Tensor? bias, bool constant, bool transposed) -> Tensor"
)
_ops = torch.ops.megapick


def _run(signature: OpSignature, constant: bool, operands: Any, arguments: Any = ()) -> Any:
    rule = "always" if constant else "never"
    signature = signatures.varied(signature, constant=rule, is_primitive=True, is_bare=True)
    with torch_internals.autocast_disabled(), torch_internals.unrouted(), torch.no_grad():
        return dispatch(signature, *operands, arguments)  # type: ignore[call-arg]


def _geometry(fields: Sequence[Any]) -> Geometry:
    return Geometry(*(tuple(f) if isinstance(f, list) else f for f in fields))  # type: ignore[arg-type]


def _memory_format(input: Tensor, weight: Tensor) -> torch.memory_format:
    """The compiler must know the strides beforehand, so no backend's quirks are followed."""
    formats = map(torch_internals.suggested_memory_format, (input, weight))
    return next((one for one in formats if one != torch.contiguous_format), torch.contiguous_format)


def _in_format(output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    last = _memory_format(input, weight) != torch.contiguous_format
    return layouts.as_output(output, TensorSpec.dense(output.shape, last))


def _conv(input: Tensor, weight: Tensor, bias: Any, constant: bool, *fields: Any) -> Tensor:
    output = _run(signatures.CONVOLUTION, constant, (input, weight, bias), fields)
    return _in_format(output, input, weight)


def _conv_grad(grad: Tensor, input: Tensor, weight: Tensor, op: Op, *fields: Any) -> Tensor:
    index = int(op == "conv_weight_grad")
    arguments = (None, *fields, [index == 0, index == 1, False])
    outputs = _run(signatures.CONV_BACKWARD, False, (grad, input, weight), arguments)
    return _in_format(outputs[index], input, weight)


def _matmul(input: Tensor, other: Tensor, bias: Any, constant: bool, transposed: bool) -> Tensor:
    product = signatures.MATMUL if bias is None else signatures.ADDMM
    output = _run(signatures.LINEAR if transposed else product, constant, (input, other, bias))
    return layouts.as_output(output, TensorSpec.dense(output.shape))


def _empty(shape: Sequence[int], input: Tensor, weight: Tensor) -> Tensor:
    memory_format = _memory_format(input, weight)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=memory_format)


def _fake_conv(input: Tensor, weight: Tensor, bias: Any, constant: bool, *fields: Any) -> Tensor:
    return _empty(
        convolution.output_shape(input.shape, weight.shape, _geometry(fields)), input, weight
    )


def _fake_conv_grad(grad: Tensor, input: Tensor, weight: Tensor, op: Op, *fields: Any) -> Tensor:
    return _empty(input.shape if op == "conv_input_grad" else weight.shape, input, weight)


def _fake_matmul(
    input: Tensor, other: Tensor, bias: Any, constant: bool, transposed: bool
) -> Tensor:
    shape = matmul.output_shape(input.shape, other.shape[::-1] if transposed else other.shape)
    assert shape is not None
    return input.new_empty(shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.specs = [None if t is None else TensorSpec(tuple(t.shape), t.stride()) for t in inputs[:3]]
    ctx.fields = inputs[4:]


def _conv_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed, operands = ctx.needs_input_grad, (grad, *ctx.saved_tensors)
    if torch.is_grad_enabled():  # a double backward, which only torch's operator supports
        bias_sizes = ctx.specs[2] and ctx.specs[2].shape
        backward = torch.ops.aten.convolution_backward
        return (
            *backward(*operands, bias_sizes, *ctx.fields, needed[:3]),
            None,
            *[None] * len(ctx.fields),
        )
    return (
        _ops.conv_grad(*operands, "conv_input_grad", *ctx.fields) if needed[0] else None,
        _ops.conv_grad(*operands, "conv_weight_grad", *ctx.fields) if needed[1] else None,
        grad.sum([0, *range(2, grad.dim())]) if needed[2] else None,
        *[None] * (1 + len(ctx.fields)),
    )


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    def multiply(left: Tensor, right: Tensor) -> Tensor:
        return _ops.matmul(left, right, None, False, False)

    operands, needed = ctx.saved_tensors, ctx.needs_input_grad
    results = gradients.of_matmul(
        MatmulParams(*ctx.fields), ctx.specs, multiply, grad, operands, needed
    )
    return *results, None, None


def _register() -> None:
    for name, real, fake, backward in (
        ("conv", _conv, _fake_conv, _conv_backward),
        ("conv_grad", _conv_grad, _fake_conv_grad, None),
        ("matmul", _matmul, _fake_matmul, _matmul_backward),
    ):
        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"megapick::{name}", fake, lib=_library)
        if backward is not None:
            torch.library.register_autograd(
                f"megapick::{name}", backward, setup_context=_remember, lib=_library
            )


if not torch_internals.WHY_UNSUPPORTED:
    _register()
