"""One measurement of groupwise, with its defaults: python -m benchmarks.side_groupwise JOB RESULT."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import groupwise as gw
from benchmarks.agent import agent_tokenizer, search, searcher
from benchmarks.vision import vision_processor
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, LORA, TEACHER, Measurement, Workload, hashed, peak_gib


def make_trainer(
    workload: Workload, data: Path, steps: int, callback: Any, *, real_reward: bool = False, **settings: Any
) -> "gw.Trainer":
    """A run of the default length, which decides whether some models compile, cut short by its data."""
    from groupwise.rewards import final_number

    warnings.filterwarnings("ignore", "The data ran out")
    extras = {}
    if workload.turns > 1:
        extras = {"tools": [search], "tokenizer": agent_tokenizer()}
        settings |= {"max_turns": workload.turns, "max_turn_tokens": workload.new_tokens}
    if settings.pop("endpoint", False):
        from groupwise.envs.tools import Toolbox

        extras["agent"] = partial(searcher, tools=Toolbox(extras.pop("tools")).schemas, turns=workload.turns)
    if workload.lora:
        extras = {"peft_config": LORA}
    if workload.pictures:
        extras = {"tokenizer": vision_processor()}
    config = gw.TrainConfig(
        prompts_per_batch=workload.prompts,
        group_size=GROUP_SIZE,
        max_new_tokens=workload.completion_tokens,
        learning_rate=LEARNING_RATE,
        device="cpu",
        bf16=workload.bf16,
        **settings,
    )
    objective = gw.Objective.preset("dapo", mask_truncated_completions=False)
    rows, reward = iter(workload.rows(data, steps)), final_number if real_reward else hashed
    if workload.distils:
        objective, reward, extras = gw.Objective.preset("distill", teacher_loss="reverse_kl"), (), {"teacher": TEACHER}
    return gw.Trainer(workload.model, rows, reward, objective=objective, config=config, callbacks=[callback], **extras)


def measure(workload: Workload, data: Path, steps: int, settings: dict[str, Any]) -> Measurement:
    started = perf_counter()
    with_limit, only_start = settings.pop("with_limit", False), settings.pop("only_start", False)
    trainer = make_trainer(workload, data, steps, lambda _: passes.end_step(), **settings)
    result = Measurement(start_up_seconds=perf_counter() - started)
    if only_start:
        return result
    from benchmarks.limit import Passes  # only now, so that start-up has all of groupwise's imports and none of these

    with (passes := Passes()).watching():
        history = trainer.train()
    result.peak_gib = peak_gib()
    for step in history:
        result.seconds.append(step["step_time"])
        result.sampling_seconds.append(step["time/sampling"])
        result.sampled_tokens.append(step["completions/mean_length"] * workload.prompts * GROUP_SIZE)
        result.skipped_shares.append(step["frac_rows_skipped"])
    if with_limit:
        result.weights_limit_seconds, attention = passes.limit_seconds(trainer.model)
        result.limit_seconds = [sum(parts) for parts in zip(result.weights_limit_seconds, attention, strict=True)]
    return result


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    measure(Workload(**job["workload"]), Path(job["data"]), job["steps"], job["settings"]).write(Path(sys.argv[2]))
