"""Linear layers for decoding on a CPU. With few rows, the usual routine spends its time rearranging the weight."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from groupwise.policy.overrides import overridden

_TYPICAL_ROWS = 32


def packed_linears(model: nn.Module) -> AbstractContextManager[None]:
    """Within this block, linear layers use a copy of their weights in oneDNN's layout. They have no gradient."""
    if not torch.backends.mkldnn.is_available() or not torch.backends.mkldnn.enabled:
        return nullcontext()
    return overridden({layer: partial(_product, _pack(layer.weight), layer.bias) for layer in _packable(model)})


def _packable(model: nn.Module) -> Iterator[nn.Linear]:
    for layer in model.modules():
        if type(layer) is not nn.Linear or "forward" in vars(layer):
            continue  # it may compute something else
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            yield layer


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
