"""Linear layers, RMSNorm, SwiGLU and the rotary embedding on the CPU kernels, with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from groupwise.model.kernels.cpu.library import call
from groupwise.model.kernels.cpu.products import product
from groupwise.model.kernels.linear import Product, grad_to_add_to

_NORM_PARTS = 16  # of the rows, whose sums for a norm's gradient are made apart


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, *, bf16: bool = False) -> Tensor:
    source = None if inputs._version else vars(inputs).get("recomputed_by")  # unless a hook has changed it in place
    return _Linear.apply(inputs, weight, bias, partial(product, bf16=bf16), source)


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    inputs = inputs.contiguous()
    return _recomputable(_RmsNorm.apply(inputs, weight, epsilon), lambda x, w: _rms_norm(x, w, epsilon), inputs, weight)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up."""
    gate, up = gate.contiguous(), up.contiguous()
    return _recomputable(_SwiGlu.apply(gate, up), _swiglu, gate, up)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding to (tokens, heads, dim). Both halves of `cos` and `sin` (tokens, dim) are equal."""
    return _Rotation.apply(heads, cos.contiguous(), sin.contiguous())


def _recomputable(result: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Lets a linear layer keep, in place of `result`, the inputs that it comes from, which autograd keeps anyway."""
    vars(result)["recomputed_by"] = function, inputs
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, product: Product, source: Any) -> Tensor:
        ctx.product, (ctx.recompute, kept) = product, source or (None, [inputs])
        ctx.parameter = weight  # activation checkpointing would give back a copy without its gradient
        ctx.save_for_backward(weight, *(kept if weight.requires_grad else ()))
        return product(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), (for_inputs, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        rows, weight_grad = grad.reshape(-1, len(weight)), None
        if for_weight:
            inputs, existing = ctx.recompute(*kept) if ctx.recompute else kept[0], grad_to_add_to(ctx.parameter)
            added = ctx.product(rows.T, inputs.reshape(-1, weight.shape[1]).T, added_to=existing)
            weight_grad = added if existing is None else None
        input_grad = ctx.product(grad, weight.T) if for_inputs else None
        return input_grad, weight_grad, rows.sum(0) if for_bias else None, None, None


def _rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    call("rms_norm", inputs, weight, epsilon, *inputs.view(-1, len(weight)).shape, out := torch.empty_like(inputs))
    return out


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.epsilon = epsilon
        return _rms_norm(inputs, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        sizes, grads = (
            inputs.view(-1, len(weight)).shape,
            (torch.empty_like(inputs), grad.new_zeros(_NORM_PARTS, len(weight))),
        )
        call("rms_norm_backward", inputs, weight, ctx.epsilon, *sizes, grad.contiguous(), *grads, _NORM_PARTS)
        return grads[0], grads[1].sum(0) if ctx.needs_input_grad[1] else None, None


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    call("swiglu", gate, up.view_as(gate), gate.numel(), out := torch.empty_like(gate))
    return out


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        grads = tuple(map(torch.empty_like, saved := ctx.saved_tensors))
        call("swiglu_backward", *saved, grad.numel(), grad.contiguous(), *grads)
        return grads


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    angles = (each.view(len(heads), heads.shape[2]) for each in (cos, sin))
    call("rotate", heads.contiguous(), *angles, direction, *heads.shape, out := heads.new_empty(heads.shape))
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, -1.0), None, None
