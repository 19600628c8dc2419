"""Faster replacements for `torch.nn.functional.linear`: through oneDNN on a CPU, and in bfloat16."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from groupwise.model.overrides import Forwards

Product = Callable[..., Tensor]  # called like `linear`
Routine = Callable[[Tensor], Tensor]  # a linear function that holds its own weight and bias

_TYPICAL_ROWS = 32
_KERNELS_KEPT = 256


def keep_fewer_kernels() -> None:
    """Shrinks oneDNN's kernel cache, whose default of 1,024 entries slowly fills 300 MiB.

    oneDNN makes a kernel for each shape, and row counts seldom repeat.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own, and torch's in front of it
        os.environ.setdefault(cache, str(_KERNELS_KEPT))


def packed_copy(weight: Tensor, bias: Tensor | None) -> Routine:
    """Returns a linear function on a copy of the weight in oneDNN's packed layout, for decoding on a CPU.

    With few rows, the usual matmul spends its time rearranging the weight.
    """
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
    torch._dynamo.mark_static(packed)
    return partial(onednn_linear, weight=packed, bias=bias)


def bfloat16_copy(weight: Tensor, bias: Tensor | None) -> Routine:
    """Returns a linear function on the weight in bfloat16. A float32 one is copied now, not at every decode step."""
    weight = weight.bfloat16()
    torch._dynamo.mark_static(weight)
    return partial(linear, weight=weight, bias=None if bias is None else bias.bfloat16())


def onednn_linears(module: nn.Module) -> Forwards:
    """Returns a differentiable oneDNN forward pass for each plain linear layer, for many rows on a CPU."""
    return {layer: partial(_differentiable, layer) for layer in plain_linears(module)}


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `linear` with oneDNN, without a gradient. `weight` may be packed or transposed."""
    if torch.compiler.is_compiling():
        return torch.ops.groupwise.linear.default(inputs, weight, bias)
    return _call_onednn(inputs, weight, bias)


def bfloat16_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(inputs.bfloat16(), weight.bfloat16(), None if bias is None else bias.bfloat16())


def widening_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(inputs, weight.to(inputs.dtype), None if bias is None else bias.to(inputs.dtype))


def plain_linears(module: nn.Module) -> list[nn.Linear]:
    """Returns the `nn.Linear` layers, without subclasses and patched layers, which may compute something else."""
    return [layer for layer in module.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]


def grad_to_add_to(weight: Tensor) -> Tensor | None:
    """Returns the weight's existing gradient if it may be added to in place, and else None.

    That takes a leaf weight on a CPU, with no hook that expects to see each new part of its gradient.
    """
    has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    grad = weight.grad if weight.is_cpu and weight.is_leaf and not has_hooks else None
    return grad if grad is not None and not grad.is_sparse and grad.is_contiguous() else None


def _differentiable(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Runs the layer through oneDNN. Its weight is read at each call, since FSDP all-gathers it only then."""
    return _OneDnnLinear.apply(inputs, layer.weight, layer.bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            onednn_linear(grad, weight.T) if for_inputs else None,
            onednn_linear(rows.T.contiguous(), inputs.reshape(-1, weight.shape[1]).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _call_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


# Inductor accepts oneDNN's own operator only with constant weights, so it is shown an opaque one.
# `torch.library.custom_op` would add more to each call than a small product takes.
_LIBRARY = torch.library.Library("groupwise", "DEF")
_LIBRARY.define("linear(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor", tags=[torch.Tag.needs_exact_strides])
_LIBRARY.impl("linear", _call_onednn, "CompositeExplicitAutograd")
torch.library.register_fake(
    "groupwise::linear", lambda inputs, weight, _bias: inputs.new_empty(*inputs.shape[:-1], weight.shape[0])
)
