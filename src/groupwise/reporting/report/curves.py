"""Turns a run's metrics into the series that the report plots."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

_MOST_POINTS = 2000  # more than a chart has pixels


def read_metrics(line: bytes) -> dict[str, float]:
    record = json.loads(line)
    metrics = {name: math.nan if value is None else float(value) for name, value in record.items()}
    if metrics.get("entropy") == 0:  # no token was scored, and the curve would look like a collapse
        metrics["entropy"] = math.nan
    return metrics | {"step": int(record["step"])}


def curves_of(history: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Returns the axes and series to plot. In a long run a point is the mean of `stride` steps, placed at the last."""
    stride = max(math.ceil(len(history) / _MOST_POINTS), 1)
    parts = [history[start : start + stride] for start in range(0, len(history), stride)]
    names = dict.fromkeys(name for metrics in history for name in metrics if name != "step")
    seconds = accumulate(sum(_finite(part, "step_time")) for part in parts)
    axes = {
        "step": [part[-1]["step"] for part in parts],
        "seconds": [round(each, 3) for each in seconds],
        "tokens": [part[-1].get("num_tokens") for part in parts],
    }
    values = {name: [_rounded_mean(_finite(part, name)) for part in parts] for name in names}
    return {"stride": stride, "axes": axes, "values": values}


def _finite(part: Sequence[Mapping[str, float]], name: str) -> list[float]:
    return [value for metrics in part if math.isfinite(value := metrics.get(name, math.nan))]


def _rounded_mean(values: Sequence[float]) -> float | None:
    return float(f"{fmean(values):.6g}") if values else None
