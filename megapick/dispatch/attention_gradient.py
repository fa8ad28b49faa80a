"""Attention that records a gradient, where one of megapick's kernels takes its forward pass."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from megapick.core import state
from megapick.core.algorithm import Runner
from megapick.core.operators.attention import HEADS_INSIDE
from megapick.core.problem import AttentionParams
from megapick.dispatch import call_cache
from megapick.runtime import torch_internals
from megapick.runtime.devices import DEVICES

Tensor = torch.Tensor

_FEWEST_QUERIES = 32


def why_not_covered(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    is_float32 = query.dtype == torch.float32 and not torch_internals.is_any_autocast_enabled()
    if not (query.is_cpu and is_float32):
        return "it records a gradient, and is not in float32 on a CPU"
    if query.shape[-1:] != value.shape[-1:] or (mask is not None and mask.requires_grad):
        return "it records a gradient, and torch spells it out"
    if query.shape[2] < _FEWEST_QUERIES:
        return "it records a gradient, and has too few queries to fill the kernel's vectors"
    if torch_internals.saved_tensors_hooks():
        return "a checkpoint may be recomputed unrouted, and must save the same tensors"
    if any(t is not None and t.is_inference() for t in (query, key, value, mask)):
        return "an inference tensor cannot be saved"
    return None


def recorded(
    run: Runner | None, heads: Any, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor | None:
    """`run` is the forward pass, or None where that is torch's. None if torch is to answer."""
    if run is None and state.current.settings.record:
        # Once tuned, our kernel may take it, so the workload needs the gradient too.
        options: Any = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
        run = partial(F.scaled_dot_product_attention, **options)
    return run and _Attention.apply(*heads, mask, is_causal, scale, run)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *heads, mask, ctx.is_causal, ctx.scale, run = arguments
        ctx.epoch = state.current
        ctx.set_materialize_grads(False)
        # torch saves a copy of a boolean mask, so its caller may write to it.
        is_boolean = mask is not None and mask.dtype == torch.bool
        ctx.save_for_backward(*heads, mask.clone() if is_boolean else mask)
        return run(*heads, mask)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * 7
        is_plain = not (torch.is_grad_enabled() or torch_internals.why_not_plain(*grads))
        with (
            torch_internals.unrouted(),
            torch_internals.function_modes_suspended(),
            torch_internals.autocast_disabled(),
        ):
            return *(_chosen if is_plain else _by_torch)(ctx, *grads), None, None, None, None


def _chosen(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    query, key, value, mask = ctx.saved_tensors
    has_bool_mask = mask is not None and mask.dtype == torch.bool
    params = AttentionParams(
        ctx.is_causal, None if ctx.scale is None else float(ctx.scale), has_bool_mask
    )
    operands, device = (torch.cat((query, grad), 2), key, value, mask), DEVICES[query.device]
    assert device is not None
    choice = call_cache.choose(ctx.epoch, device, "attention_grad", params, operands)
    of_query, *others = choice.run(*operands).split([t.shape[2] for t in (query, key, value)], 2)
    if key.shape[1] != query.shape[1]:
        others = [one.unflatten(1, (key.shape[1], -1)).sum(2) for one in others]
    # Laid out as torch's are, which a hook may `view`.
    return [
        torch.empty_permuted(
            one.shape, (*HEADS_INSIDE, 3), dtype=one.dtype, device=one.device
        ).copy_(one)
        for one in (of_query, *others)
    ]


def _by_torch(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """For a second order, or a batch of gradients."""
    *saved, mask = ctx.saved_tensors
    has_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, since one tensor may have been given several times.
        query, key, value = (
            t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in saved
        )
        attended = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=ctx.is_causal, scale=ctx.scale, enable_gqa=True
        )
    return list(torch.autograd.grad(attended, (query, key, value), grad, create_graph=has_graph))
