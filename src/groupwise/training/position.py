"""Where a run stands, apart from its weights, its optimizer and its data."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from groupwise.training.batch import Batch

Metrics = dict[str, float]


@dataclass(slots=True)
class Pending:
    """A batch with updates still to come."""

    batch: Batch
    updates: list[list[int]]  # the rows of each
    metrics: Metrics
    logged: Metrics  # by the rewards
    supervised: bool

    def state(self) -> dict[str, Any]:
        return {
            "batch": self.batch.state(),
            "updates": self.updates,
            "metrics": self.metrics,
            "logged": self.logged,
            "supervised": self.supervised,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Pending":
        batch = Batch.from_state(state["batch"])
        return cls(batch, state["updates"], state["metrics"], state["logged"], state["supervised"])


@dataclass(slots=True)
class Position:
    step: int = 0  # optimizer steps taken
    tokens: int = 0
    pending: Pending | None = None
    unlogged: Metrics | None = None  # of the last step, while its evaluation runs
    random: dict[str, Any] | None = None  # this rank's, from before the work that is under way

    def state(self) -> dict[str, Any]:
        pending = self.pending and self.pending.state()
        return {"step": self.step, "tokens": self.tokens, "unlogged": self.unlogged, "pending": pending}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Position":
        pending = state["pending"] and Pending.from_state(state["pending"])
        return cls(state["step"], state["tokens"], pending, state["unlogged"])


def random_state(device: torch.device) -> dict[str, Any]:
    """The global generators. groupwise draws from none of them, but a reward or an environment may."""
    generators = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        generators[device.type] = torch.get_device_module(device).get_rng_state(device)
    state = {name: values.numpy().tobytes() for name, values in generators.items()}
    return state | {"python": random.getstate(), "numpy": numpy.random.get_state(legacy=False)}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    def of(name: str) -> torch.Tensor:
        return torch.frombuffer(bytearray(state[name]), dtype=torch.uint8)

    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(of("cpu"))
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(of(device.type), device)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
