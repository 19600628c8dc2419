"""Changes how some modules run, for a while, without changing the model that the user holds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def overridden(forwards: Forwards) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, forward_before in earlier.items():
            del module.forward
            if forward_before is not None:
                module.forward = forward_before


@contextmanager
def rerouted(linears: Forwards) -> Iterator[None]:
    """As `overridden`, for `nn.Linear` only. torch.compile would compile again for each object's own `forward`."""
    for layer, routine in linears.items():
        layer.__class__, vars(layer)["routine"] = _Rerouted, routine
    try:
        yield
    finally:
        for layer in linears:
            layer.__class__ = nn.Linear
            del layer.routine


class _Rerouted(nn.Linear):
    routine: Callable[[Tensor], Tensor]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.routine(inputs)
