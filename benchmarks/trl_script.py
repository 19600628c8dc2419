"""A workload as a script for TRL would write it, for TRL itself and for the drop-in."""

from pathlib import Path
from time import perf_counter
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from benchmarks.agent import agent_tokenizer, search
from benchmarks.vision import vision_processor
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, LORA, TEACHER, Measurement, Workload, hashed


class Clock(TrainerCallback):
    def __init__(self, result: Measurement, started: float) -> None:
        self._result, self._started = result, started

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = perf_counter()
        self._result.start_up_seconds = self._result.start_up_seconds or self._began - self._started

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._result.seconds.append(perf_counter() - self._began)


def trainer_arguments(
    config_class: Any, workload: Workload, data: Path, steps: int, folder: str, settings: dict[str, Any]
) -> dict[str, Any]:
    """With rows for `steps` steps."""
    extras = {}
    if workload.turns > 1:
        extras = {"tools": [search], "processing_class": agent_tokenizer()}
        settings["max_tool_calling_iterations"] = workload.turns - 1
        settings["generation_kwargs"] = {"max_new_tokens": workload.new_tokens}
    if workload.lora:
        extras = {"peft_config": LoraConfig(**LORA)}
    if workload.pictures:
        extras = {"processing_class": vision_processor()}
    rows = settings.get("per_device_train_batch_size", config_class.per_device_train_batch_size)
    method = {"num_generations": GROUP_SIZE, "loss_type": "dapo", "epsilon_high": 0.28}
    data_rows, signal = workload.rows(data, steps), {"reward_funcs": hashed}
    if workload.distils:  # it has no groups, so each prompt is given as often as a group has completions
        # TRL would load the teacher in its checkpoint's bfloat16, which most processors are far slower in.
        method, signal = {"beta": 1.0, "teacher_model_init_kwargs": {"dtype": "float32"}}, {"teacher_model": TEACHER}
        data_rows = [row for row in data_rows for _ in range(GROUP_SIZE)]
    config = config_class(
        output_dir=folder,
        gradient_accumulation_steps=workload.prompts * GROUP_SIZE // rows,
        max_completion_length=workload.completion_tokens,
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=workload.bf16,
        save_strategy="no",
        disable_tqdm=True,
        **method | settings,
    )
    return {"model": workload.model, "args": config, "train_dataset": Dataset.from_list(data_rows)} | signal | extras
