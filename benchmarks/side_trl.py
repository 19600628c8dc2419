"""One measurement of TRL. Runs in the peer's environment: python -m benchmarks.side_trl JOB RESULT."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from benchmarks.agent import agent_tokenizer, search
from benchmarks.vision import vision_processor
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, LORA, Measurement, Workload, hashed, peak_gib


def measure(workload: Workload, data: Path, steps: int, settings: dict[str, Any]) -> Measurement:
    started, result = perf_counter(), Measurement()
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = perf_counter()
            result.start_up_seconds = result.start_up_seconds or self.began - started

        def on_step_end(self, *_: Any, **__: Any) -> None:
            result.seconds.append(perf_counter() - self.began)

    class Timed(GRPOTrainer):
        def _generate(self, prompts: list[Any]) -> Any:
            began = perf_counter()
            result.sampled_tokens.append(0)
            generated = super()._generate(prompts)
            result.sampling_seconds.append(perf_counter() - began)
            return generated

        def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
            generated = super()._generate_single_turn(*arguments, **keywords)
            result.sampled_tokens[-1] += sum(map(len, generated[0]))
            return generated

    extras = {}
    if workload.turns > 1:
        extras = {"tools": [search], "processing_class": agent_tokenizer()}
        settings["max_tool_calling_iterations"] = workload.turns - 1
        settings["generation_kwargs"] = {"max_new_tokens": workload.new_tokens}
    if workload.lora:
        extras = {"peft_config": LoraConfig(**LORA)}
    if workload.pictures:
        extras = {"processing_class": vision_processor()}
    rows = settings.get("per_device_train_batch_size", GRPOConfig.per_device_train_batch_size)
    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=steps,
            gradient_accumulation_steps=workload.prompts * GROUP_SIZE // rows,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.completion_tokens,
            learning_rate=LEARNING_RATE,
            loss_type="dapo",
            epsilon_high=0.28,
            shuffle_dataset=False,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        dataset = Dataset.from_list(workload.rows(data, steps))
        Timed(workload.model, hashed, config, dataset, callbacks=[Clock()], **extras).train()
    result.peak_gib = peak_gib()
    return result


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    measure(Workload(**job["workload"]), Path(job["data"]), job["steps"], job["settings"]).write(Path(sys.argv[2]))
