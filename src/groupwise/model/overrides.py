"""Changes how some modules run, for a while, without changing the model that the user holds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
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
    """As `overridden`, for linear layers only. torch.compile would compile again for each object's own `forward`."""
    classes: dict[nn.Module, type] = {layer: type(layer) for layer in linears}
    for layer, own in classes.items():
        layer.__class__, vars(layer)["routine"] = _rerouted(own), linears[layer]
    try:
        yield
    finally:
        for layer, own in classes.items():
            layer.__class__ = own
            del layer.routine


@cache
def _rerouted(kind: type) -> type:
    return type("Rerouted", (kind,), {"forward": _call_routine})


def _call_routine(layer: Any, inputs: Tensor) -> Tensor:
    return layer.routine(inputs)
