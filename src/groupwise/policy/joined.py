"""Linear layers that read the same input, run as one product. In decoding, each call has a cost of its own."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from groupwise.policy.overrides import Forwards
from groupwise.policy.products import Routine, plain_linears

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def copied_linears(model: nn.Module, copy: Callable[[Tensor, Tensor | None], Routine], *, join: bool) -> Forwards:
    """A routine for each linear layer, which `copy` makes from a weight and a bias."""
    routines: dict[nn.Module, Routine] = {}
    for siblings in sibling_linears(model) if join else ():
        bias = None if siblings[0].bias is None else torch.cat([layer.bias for layer in siblings])
        product = _Joined(copy(torch.cat([layer.weight for layer in siblings]), bias), siblings)
        routines |= {layer: partial(product.part, index) for index, layer in enumerate(siblings)}
    return routines | {layer: copy(layer.weight, layer.bias) for layer in plain_linears(model) if layer not in routines}


def sibling_linears(model: nn.Module) -> Iterator[list[nn.Linear]]:
    layers = set(plain_linears(model))
    for parent in model.modules():
        children = dict(parent.named_children())
        for names in _SIBLINGS:
            found = [child for name in names if isinstance(child := children.get(name), nn.Linear) and child in layers]
            if len(found) == len(names) and len({(layer.in_features, layer.bias is None) for layer in found}) == 1:
                yield found


class _Joined:
    """Whichever layer is called first computes for all. The names are only a hint: another input is computed anew."""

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
