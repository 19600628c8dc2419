"""One measurement of TRL's script with groupwise's import: python -m benchmarks.side_drop_in JOB RESULT."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.workloads import GROUP_SIZE, Measurement, Workload, peak_gib


def measure(workload: Workload, data: Path, steps: int, settings: dict[str, Any]) -> Measurement:
    """As long a run as on groupwise's own side, since that decides whether it compiles, stopped after `steps`."""
    started, result = perf_counter(), Measurement()
    from benchmarks.trl_script import Clock, trainer_arguments
    from groupwise import TrainConfig
    from groupwise.compat.trl import GRPOConfig, GRPOTrainer

    class Counter(Clock):
        def on_step_end(self, _args: Any, state: Any, control: Any, **_: Any) -> None:
            super().on_step_end()
            step = trainer._native.internals.trainer.history[-1]
            result.sampling_seconds.append(step["time/sampling"])
            result.sampled_tokens.append(step["completions/mean_length"] * workload.prompts * GROUP_SIZE)
            control.should_training_stop = state.global_step == steps

    with TemporaryDirectory() as folder:
        settings = settings | {"max_steps": TrainConfig.steps}
        arguments = trainer_arguments(GRPOConfig, workload, data, steps, folder, settings)
        trainer = GRPOTrainer(**arguments, callbacks=[Counter(result, started)])
        trainer.train()
    result.peak_gib = peak_gib()
    return result


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    measure(Workload(**job["workload"]), Path(job["data"]), job["steps"], job["settings"]).write(Path(sys.argv[2]))
