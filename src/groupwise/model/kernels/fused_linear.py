"""Copies of linear layers for decoding, with Q/K/V and gate/up projections fused to save each call's overhead."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from groupwise.model.kernels.linear import Routine, plain_linears
from groupwise.model.lora import mergeable_layers, merged_weight
from groupwise.model.overrides import Forwards

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def copied_linears(
    model: nn.Module, copy: Callable[[Tensor, Tensor | None], Routine], *, join: bool, merge: bool
) -> Forwards:
    """Returns a replacement forward pass for each linear layer, which `copy` makes from a weight and a bias.

    `join` fuses the layers that read the same input. `merge` adds LoRA to the weight.
    """
    adapted = set(mergeable_layers(model) if merge else ())
    inside = {part for layer in adapted for part in layer.modules()}
    layers = [*adapted, *(layer for layer in plain_linears(model) if layer not in inside)]

    def weight(layer: Any) -> Tensor:
        return merged_weight(layer) if layer in adapted else layer.weight

    routines: dict[nn.Module, Routine] = {}
    for siblings in sibling_linears(model, set(layers)) if join else ():
        bias = None if siblings[0].bias is None else torch.cat([layer.bias for layer in siblings])
        product = _Joined(copy(torch.cat(list(map(weight, siblings))), bias), siblings)
        routines |= {layer: partial(product.part, index) for index, layer in enumerate(siblings)}
    return routines | {layer: copy(weight(layer), layer.bias) for layer in layers if layer not in routines}


def sibling_linears(model: nn.Module, layers: Collection[nn.Module]) -> Iterator[list[Any]]:
    """Yields each set of Q/K/V or gate/up projections among `layers` that can be fused."""
    for parent in model.modules():
        children: dict[str, Any] = {
            name: child if child in layers else getattr(child, "base_layer", child)
            for name, child in parent.named_children()
        }
        for names in _SIBLINGS:
            found = [children[name] for name in names if children.get(name) in layers]
            if len(found) == len(names) and len({(layer.in_features, layer.bias is None) for layer in found}) == 1:
                yield found


class _Joined:
    """Several linear layers fused into one matmul. Whichever is called first computes for all.

    The layers' names only suggest that they share an input, so a different input is computed anew.
    """

    def __init__(self, routine: Routine, layers: Sequence[nn.Linear]) -> None:
        self._routine, self._layers = routine, layers
        self._inputs: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._parts:
            widths = [layer.out_features for layer in self._layers]
            self._inputs, self._parts = inputs, dict(enumerate(self._routine(inputs).split(widths, -1)))
        part = self._parts.pop(index)
        if not self._parts:
            self._inputs = None
        return part
