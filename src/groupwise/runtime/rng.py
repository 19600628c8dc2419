"""Reads and restores the global random generators, so that a resumed run draws what an unbroken one would."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    """Returns the state of the global random generators of Python, NumPy and torch.

    groupwise draws from none of them, but a reward or an environment may.
    """
    generators = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        generators[device.type] = torch.get_device_module(device).get_rng_state(device)
    state = {name: values.numpy().tobytes() for name, values in generators.items()}
    return state | {"python": random.getstate(), "numpy": numpy.random.get_state(legacy=False)}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Restores the global random generators from a result of `random_state`."""

    def of(name: str) -> torch.Tensor:
        return torch.frombuffer(bytearray(state[name]), dtype=torch.uint8)

    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(of("cpu"))
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(of(device.type), device)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    """Restores the global random generators after the block, so that its draws do not affect later ones."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
