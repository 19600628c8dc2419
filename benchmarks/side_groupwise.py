"""One measurement of groupwise, with its defaults: python -m benchmarks.side_groupwise JOB RESULT."""

import json
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import groupwise as gw
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, MODEL, Measurement, Workload, hashed, peak_gib


def make_trainer(workload: Workload, data: Path, steps: int, **arguments: Any) -> "gw.Trainer":
    config = gw.TrainConfig(
        steps=steps,
        prompts_per_batch=workload.prompts,
        group_size=GROUP_SIZE,
        max_new_tokens=workload.new_tokens,
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        device="cpu",
    )
    objective = gw.Objective.preset("dapo", mask_truncated_completions=False)
    return gw.Trainer(MODEL, workload.rows(data, steps), hashed, objective=objective, config=config, **arguments)


def measure(workload: Workload, data: Path, steps: int) -> Measurement:
    started = perf_counter()
    from benchmarks.limit import Passes

    passes = Passes()
    trainer = make_trainer(workload, data, steps, callbacks=[lambda _: passes.end_step()])
    result = Measurement(start_up_seconds=perf_counter() - started)
    with passes.watching(trainer.model):
        history = trainer.train()
    result.peak_gib = peak_gib()
    for step in history:
        result.seconds.append(step["step_time"])
        result.sampling_seconds.append(step["time/sampling"])
        result.sampled_tokens.append(step["completions/mean_length"] * workload.prompts * GROUP_SIZE)
    result.limit_seconds = passes.limit_seconds(trainer.model)
    return result


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    measure(Workload(**job["workload"]), Path(job["data"]), job["steps"]).write(Path(sys.argv[2]))
