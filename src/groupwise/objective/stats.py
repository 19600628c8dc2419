"""Metrics that accumulate across a step's micro-batches, so that they do not depend on how the step is split."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import add

import torch
from torch import Tensor


@dataclass(slots=True)
class Stats:
    """The sums, counts and extremes behind the loss's metrics.

    Add the micro-batches' stats with `+` or `sum`, then read `metrics`. Names that start with `_` are not reported.
    """

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)  # for the sums that are reported as means
    minima: dict[str, float] = field(default_factory=dict)
    maxima: dict[str, float] = field(default_factory=dict)

    def record_total(self, name: str, value: Tensor) -> None:
        self.sums[name] = value.item()

    def record_mean(self, name: str, values: Tensor, where: Tensor) -> None:
        self.sums[name] = torch.where(where, values.detach(), 0).sum().item()
        self.counts[name] = where.sum().item()

    def record_min(self, name: str, values: Tensor, where: Tensor) -> None:
        self.minima[name] = values[where].min().item() if where.any() else math.inf

    def record_max(self, name: str, values: Tensor, where: Tensor) -> None:
        self.maxima[name] = values[where].max().item() if where.any() else -math.inf

    def record_setting(self, name: str, value: float) -> None:
        """Records a value that is the same in every micro-batch of the step."""
        self.maxima[name] = value

    def value(self, name: str) -> float:
        return self.sums[name] / max(self.counts.get(name, 1), 1)

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {name: self.value(name) for name in self.sums if not name.startswith("_")}
        for name, extreme in (self.minima | self.maxima).items():
            metrics[name] = extreme if math.isfinite(extreme) else 0.0
        if "_ratio" in self.sums:
            mean_square = self.value("_ratio_squared")
            metrics["ESS"] = self.value("_ratio") ** 2 / mean_square if mean_square else 0.0
        return metrics

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(
            _merged(self.sums, other.sums, add),
            _merged(self.counts, other.counts, add),
            _merged(self.minima, other.minima, min),
            _merged(self.maxima, other.maxima, max),
        )

    def __radd__(self, start: int) -> "Stats":
        return self if start == 0 else NotImplemented


def _merged(left: dict[str, float], right: dict[str, float], join: Callable[..., float]) -> dict[str, float]:
    return left | {name: join(left[name], value) if name in left else value for name, value in right.items()}
