"""From a call of `scaled_dot_product_attention` to what runs it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from megapick.core import state
from megapick.core.operators import attention
from megapick.core.operators.signatures import Call, OpSignature, varied
from megapick.core.problem import AttentionParams, TensorSpec
from megapick.dispatch import attention_gradient, call_cache
from megapick.dispatch.operands import autocast_dtype, cast
from megapick.dispatch.proxy import find
from megapick.runtime import layouts, torch_internals
from megapick.runtime.devices import DEVICES

Tensor = torch.Tensor

_FEWEST_QUERIES = 8  # each step of a decoder is a new size, and on a short cache a brief one
_FEWEST_PRODUCTS = 1 << 20


class _MaskKind(NamedTuple):
    spec: TensorSpec
    dtype: torch.dtype
    requires_grad: bool


def attend(
    is_routed: bool,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None if torch is to answer."""
    operands = (query, key, value, attn_mask)
    options = (dropout_p, is_causal, scale, enable_gqa)
    if why_not := _why_not_covered(operands, *options):
        call_cache.tell_listeners(is_routed, why_not=why_not)
        return None
    device = DEVICES[query.device]
    assert device is not None
    disabled = device.disabled_attention()
    # cuDNN's is often turned off as a workaround, and that leaves the others to choose from.
    if disabled not in ((), ("cudnn",)):
        call_cache.tell_listeners(is_routed, why_not="sdpa_kernel has chosen a back end")
        return None
    cast_to = autocast_dtype(device.location.type)
    with torch_internals.unrouted(), torch_internals.autocast_disabled():
        query, key, value, mask = cast(operands, cast_to)
        # The call cache knows three tensors, so the mask counts among the arguments.
        mask_kind = None
        if mask is not None:
            mask_kind = _MaskKind(layouts.spec_of(mask, device), mask.dtype, mask.requires_grad)
        arguments = (mask_kind, is_causal, scale, enable_gqa, disabled)
        heads: Any = (query, key, value)
        is_recorded = _is_recorded(*heads)
        first, second, third = map(Tensor.detach, heads) if is_recorded else heads
        cached = find(_ROUTED if is_routed else _OWN, first, second, third, arguments)
        if cached is None:
            return None
        mask = None if mask is None else _with_four_axes(mask)
        if is_recorded:
            return attention_gradient.recorded(cached.run, heads, mask, is_causal, scale)
        return cached.run(query, key, value, mask) if cached.run else None


def is_brief(query: Tensor, key: Tensor, *_: Any) -> bool:
    """Whether it is known to be too brief to repay a choice, as a decoder's early steps are."""
    if query.is_nested or key.is_nested or query.dim() != 4 or key.dim() != 4:
        return False
    query_numbers, key_numbers = query.numel(), key.numel()
    # To compare a tracer's symbolic size would narrow the sizes that its graph serves.
    if not type(query_numbers) is type(key_numbers) is int:
        return False
    if query.shape[2] < _FEWEST_QUERIES and key_numbers < _FEWEST_PRODUCTS:
        return True
    return query_numbers * key.shape[2] < _FEWEST_PRODUCTS


def _is_recorded(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _with_four_axes(mask: Tensor) -> Tensor:
    return mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]


def _why_not_covered(
    operands: tuple[Any, ...], dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any
) -> str | None:
    """All that must be asked on every call."""
    tensors = operands[:3] if operands[3] is None else operands
    query, key = operands[:2]
    if not (isinstance(query, Tensor) and isinstance(key, Tensor)) or query.is_nested:
        return "an operand is not a dense tensor"
    if query.dim() != 4 or key.dim() != 4:
        return "an operand does not have four axes"
    if is_brief(query, key):
        return "it is too brief to repay a choice"
    if why_not := torch_internals.why_not_plain(*tensors):
        return why_not
    if _is_recorded(*tensors) and (why_not := attention_gradient.why_not_covered(*operands)):
        return why_not
    if dropout_p or state.current.settings.batch_invariant or state.thread.in_users_algorithm:
        return "it has dropout, or batch_invariant is set"
    if not (type(is_causal) is type(enable_gqa) is bool and isinstance(scale, float | int | None)):
        return "an argument has the wrong type"
    if not DEVICES[query.device]:
        return f"megapick has no algorithms for the device {query.device}"
    return None


def _normalise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_kind: _MaskKind | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    disabled: tuple[str, ...],
) -> Call | None:
    mask = spec = None
    if mask_kind:
        given, dtype, requires_grad = mask_kind
        if not 2 <= len(given.shape) <= 4 or dtype not in (query.dtype, torch.bool):
            return None
        # Just like the caller's, since torch picks its back end by it.
        mask = query.new_empty_strided(*given[:2], dtype=dtype).requires_grad_(requires_grad)
        expanded = _with_four_axes(mask)
        spec = TensorSpec(tuple(expanded.shape), expanded.stride(), given.alignment)
    if attention.why_unfit(query.shape, key.shape, value.shape, spec and spec.shape):
        return None
    is_grouped = query.shape[1] != key.shape[1]
    if not query.is_floating_point() or (is_causal and spec) or (is_grouped and not enable_gqa):
        return None
    params = AttentionParams(
        is_causal,
        None if scale is None else float(scale),
        mask is not None and mask.dtype == torch.bool,
        _order_of_result((query, key, value, mask), is_causal, enable_gqa),
    )
    return Call("attention", params, more_operands=(spec,))


def _order_of_result(operands: tuple[Any, ...], is_causal: bool, enable_gqa: bool) -> Any:
    """As in torch's own, which the caller may `view`."""
    back_end = torch_internals.attention_back_end(*operands, 0.0, is_causal, enable_gqa=enable_gqa)
    if back_end == "MATH":
        return (0, 1, 2)
    if back_end == "EFFICIENT_ATTENTION":
        return attention.HEADS_INSIDE
    strides = torch.empty_like(operands[0], device="meta").stride()
    return tuple(sorted(range(3), key=lambda axis: -strides[axis]))


_OWN = OpSignature(
    F.scaled_dot_product_attention, _normalise, "matmul", "never", is_primitive=True, is_bare=True
)
_ROUTED = varied(_OWN, is_routed=True)
