"""The dtypes that a model's weights are held in, and a way to compute in full float32 whatever they are.

Trained weights are always float32 or wider, since usual updates round to nothing in half precision. An adapter's
frozen base may be bfloat16.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.modeling_layers import GradientCheckpointingLayer

from groupwise.model.overrides import overridden
from groupwise.runtime.device import full_float32_matmul, rounds_float32_matmul

_GOLDEN_STEP = 40503  # 2^16 over the golden ratio, whose multiples spread most evenly
_DITHERED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Precision:
    """A run's number formats."""

    bf16: bool = False  # whether matmuls are in bfloat16
    frozen: torch.dtype = torch.float32  # of an adapter's base


def cast_weights(model: nn.Module, device: torch.device, frozen: torch.dtype) -> None:
    """Moves the model to `device` in place, with its frozen weights in `frozen` and the rest in float32 or wider.

    A weight on the meta device stays there.
    """
    # A loaded model may keep a few weights in float32 on purpose, as transformers does for some norms and routers.
    narrows = frozen == torch.bfloat16 and not has_bfloat16_weights(model)
    for parameter in model.parameters():
        if not parameter.is_floating_point() or hasattr(parameter, "quant_state"):
            continue
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        if frozen == torch.bfloat16 and not parameter.requires_grad and (narrows or parameter.dtype == frozen):
            dtype = frozen
        parameter.data = parameter.data.to(parameter.device if parameter.is_meta else device, dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if frozen != torch.bfloat16 and buffer.is_floating_point():
                module._buffers[name] = buffer.to(torch.promote_types(buffer.dtype, torch.float32))
    # transformers' own `to` refuses a quantised model.
    nn.Module._apply(model, lambda tensor: tensor if tensor.is_meta else tensor.to(device))


@torch.no_grad()
def dither(weight: Tensor) -> None:
    """Moves each float32 value that is exact in bfloat16 to some place among those that round to it.

    Published weights are exact, so a model that computes in bfloat16 would see no update until they added up to half
    the gap to the next value. From evenly spread places, a small update moves a few by a whole gap, which is right on
    average. The place depends only on the value, so it is the same on any device and in any shard.
    """
    for part in weight.split(max(_DITHERED_AT_ONCE // weight.shape[1:].numel(), 1)):
        bits = part.view(torch.int32)
        offsets = ((bits >> 16) * _GOLDEN_STEP & 0xFFFF).sub_(0x8000).clamp_(min=-0x7FFF)
        bits += offsets * ((bits & 0xFFFF == 0) & (part != 0) & part.isfinite())


def has_bfloat16_weights(model: nn.Module) -> bool:
    return any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())


def is_coarser_than_float32(model: Any) -> bool:
    """Returns whether the model's matmuls round more than float32's do, even without autocast."""
    halved = any(dtype.itemsize < 4 for dtype in (layer.compute_dtype for layer in _quantised_layers(model)))
    return halved or has_bfloat16_weights(model) or rounds_float32_matmul(model.device)


@contextmanager
def float32_compute(model: nn.Module) -> Iterator[None]:
    """Makes the model compute in full float32 within the block, so that a check can tell a fault from rounding.

    bfloat16 weights are widened one layer at a time. Gradients need activation checkpointing, or autograd would keep
    every widened layer.
    """
    with ExitStack() as stack:
        stack.enter_context(full_float32_matmul())
        for layer in _quantised_layers(model):
            stack.callback(setattr, layer, "compute_dtype", layer.compute_dtype)
            layer.compute_dtype = torch.float32
        parts = _parts(model) if has_bfloat16_weights(model) else ()
        stack.enter_context(overridden({part: partial(_in_float32, part, part.forward) for part in parts}))
        yield


def _quantised_layers(model: nn.Module) -> list[Any]:
    """Returns the layers of bitsandbytes, which dequantise their weights to a dtype of their own."""
    return [layer for layer in model.modules() if isinstance(vars(layer).get("compute_dtype"), torch.dtype)]


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the transformer layers, and every module outside them that has weights of its own."""
    if isinstance(module, GradientCheckpointingLayer) or any(module.named_parameters(recurse=False)):
        yield module
    else:
        for child in module.children():
            yield from _parts(child)


def _in_float32(part: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if isinstance(part, nn.Embedding):  # widening the rows that are looked up is enough
        return _widened(forward(*args, **kwargs))
    held = [(module, name, p) for module in part.modules() for name, p in module.named_parameters(recurse=False)]
    args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
    try:
        for module, name, parameter in held:
            module._parameters[name] = _widened(parameter)  # type: ignore[assignment]
        return forward(*args, **kwargs)
    finally:
        for module, name, parameter in held:
            module._parameters[name] = parameter


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 and not hasattr(tensor, "quant_state") else tensor
