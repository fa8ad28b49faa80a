"""From a call of `scaled_dot_product_attention` to what runs it."""

from collections.abc import Callable
from typing import Any

import torch

from megapick.core import state
from megapick.core.device import Device
from megapick.core.operators import attention
from megapick.core.problem import HALF_DTYPES, AttentionParams
from megapick.dispatch import call_cache
from megapick.dispatch.operands import autocast_dtype, cast
from megapick.runtime import layouts, torch_internals
from megapick.runtime.devices import DEVICES

Tensor = torch.Tensor

_FEWEST_QUERIES = 8  # a decoder's steps are brief, and each has one more key than the last
_FEWEST_PRODUCTS = 1 << 20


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
    device, epoch = DEVICES[query.device], state.current
    assert device is not None
    disabled = device.disabled_attention()
    # cuDNN's is often turned off as a cure, and that leaves the others to choose from.
    if disabled not in ((), ("cudnn",)):
        call_cache.tell_listeners(is_routed, why_not="sdpa_kernel has chosen a back end")
        return None
    cast_to = autocast_dtype(device.location.type)
    with torch_internals.unrouted(), torch_internals.autocast_disabled():
        operands = cast(operands, cast_to)
        kinds = (t if t is None else (t.dtype, layouts.spec_of(t, device)) for t in operands)
        known = (device, device.read_flags("matmul"), disabled, is_routed, options, *kinds)
        run = epoch.others.get(known)
        if run is None:
            run = _prepare(device, is_routed, operands, options)
            if call_cache.may_keep(device):
                state.remember(epoch.others, known, run)
        return run(*operands)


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
    if query.shape[2] < _FEWEST_QUERIES:
        return "it has too few queries to repay a choice"
    if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors):
        return "it records a gradient"
    if why_not := torch_internals.why_not_plain(*tensors):
        return why_not
    if query.numel() * key.shape[2] < _FEWEST_PRODUCTS:
        return "it is too brief to repay a choice"
    if dropout_p or state.current.settings.batch_invariant or state.thread.in_users_algorithm:
        return "it has dropout, or batch_invariant is set"
    if not (type(is_causal) is type(enable_gqa) is bool and isinstance(scale, float | int | None)):
        return "an argument has the wrong type"
    if not DEVICES[query.device]:
        return f"megapick has no algorithms for the device {query.device}"
    return None


def _prepare(
    device: Device, is_routed: bool, operands: tuple[Any, ...], options: tuple[Any, ...]
) -> Callable[..., Tensor | None]:
    query, key, value, mask = operands = _with_four_axes(*operands)
    _, is_causal, scale, enable_gqa = options
    why_not = attention.why_unfit(query.shape, key.shape, value.shape, getattr(mask, "shape", None))
    dtypes = {t.dtype for t in operands[:3]} | {query.dtype if mask is None else mask.dtype}
    if dtypes - {torch.bool} != {query.dtype} or torch.bool in (key.dtype, value.dtype):
        why_not = "the operands have different dtypes"
    elif query.dtype not in (torch.float64, torch.float32, *HALF_DTYPES):
        why_not = f"megapick has no algorithms for {query.dtype}"
    elif (is_causal and mask is not None) or (query.shape[1] != key.shape[1] and not enable_gqa):
        why_not = "its arguments are invalid, or of a rare form"
    if why_not:
        call_cache.tell_listeners(is_routed, why_not=why_not)
        return _leave_to_torch
    order = _order_of_result(operands, is_causal, enable_gqa)
    has_bool_mask = mask is not None and mask.dtype == torch.bool
    params = AttentionParams(
        is_causal, scale if scale is None else float(scale), has_bool_mask, order
    )
    choice = call_cache.choose(
        state.current, device, "attention", params, operands, is_routed=is_routed
    )
    if choice.is_torch:
        return _leave_to_torch
    return lambda *given: choice.run(*_with_four_axes(*given))


def _leave_to_torch(*operands: Any) -> None:
    return None


def _with_four_axes(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> tuple[Any, ...]:
    is_short = mask is not None and 2 <= mask.dim() < 4
    return query, key, value, mask[(None,) * (4 - mask.dim())] if is_short else mask


def _order_of_result(operands: tuple[Any, ...], is_causal: bool, enable_gqa: bool) -> Any:
    """As in torch's own, which the caller may `view`."""
    back_end = torch_internals.attention_back_end(*operands, 0.0, is_causal, enable_gqa=enable_gqa)
    if back_end == "MATH":
        return (0, 1, 2)
    if back_end == "EFFICIENT_ATTENTION":
        return attention.HEADS_INSIDE
    strides = torch.empty_like(operands[0], device="meta").stride()
    return tuple(sorted(range(3), key=lambda axis: -strides[axis]))
