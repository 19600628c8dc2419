"""TRL's fastest settings for a workload, found by trying. The trials are kept, so a processor runs them once."""

import json
import math
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.processes import PEER, measure, processor
from benchmarks.workloads import GROUP_SIZE, Measurement, Workload

TRIALS = PEER / "trials.json"
# Left alone, its cache takes half the machine's memory. This one holds any workload's step whole.
_CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 96, "max_batch_tokens": 1024},
}


def settings(rows: int) -> dict[str, Any]:
    """Returns TRL's tuned settings for a micro-batch of this many rows."""
    return {"per_device_train_batch_size": rows, "gradient_checkpointing": False}


def best_settings(workload: Workload, data: Path) -> dict[str, Any]:
    """The micro-batch is doubled, then halved, for as long as that helps. It affects only the update."""

    def update_time(rows: int) -> float:
        trial = _trial(workload, data, settings(rows)) if 1 <= rows <= workload.prompts * GROUP_SIZE else None
        return trial.mean("seconds") - trial.mean("sampling_seconds") if trial else math.inf

    def sampling_time(changes: dict[str, Any]) -> float:
        trial = _trial(workload, data, settings(rows) | changes)
        return trial.mean("sampling_seconds") / trial.mean("sampled_tokens") if trial else math.inf

    rows = workload.trl_rows
    while update_time(rows * 2) < update_time(rows):
        rows *= 2
    while update_time(rows // 2) < update_time(rows):
        rows //= 2
    if workload.distils:  # that trainer has no continuous batching
        return settings(rows)
    return settings(rows) | min(({}, _CONTINUOUS), key=sampling_time)


def _trial(workload: Workload, data: Path, settings: dict[str, Any]) -> Measurement | None:
    """One step, or None if it fails, as it does past the memory cap."""
    trials = json.loads(TRIALS.read_text()) if TRIALS.exists() else {}
    key = f"{processor()}: {workload} {settings}"
    if key not in trials:
        try:
            trials[key] = asdict(measure("trl", workload, data, 1, keep_heap=True, **settings))
        except subprocess.CalledProcessError:
            trials[key] = None
        TRIALS.write_text(json.dumps(trials, indent=1))
    return trials[key] and Measurement(**trials[key])
