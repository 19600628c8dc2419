"""One run on the demo's task, in a process of its own: python -m benchmarks.learning.runs NAME SEED RESULT."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from groupwise.cli import demo_task

MODEL, PEER = "HuggingFaceTB/SmolLM2-135M-Instruct", "TRL, dapo"
BATCHES, UPDATES, PROMPTS, GROUP_SIZE, NEW_TOKENS, LEARNING_RATE = 15, 2, 8, 8, 6, 1.5e-5
TRL_MICRO_BATCH = 32  # faster than 8 or 16

Curve = list[tuple[float, float]]  # for each step: seconds since the model began to load, and its batch's reward
Watch = Callable[[Any, Curve], bool] | None  # gets the model after each step, and returns whether to stop


def rows(seed: int) -> list[dict[str, Any]]:
    system = {"role": "system", "content": demo_task.SYSTEM_PROMPT}
    training, _ = demo_task.make_rows(1000, 100, seed)
    return [row | {"prompt": [system, {"role": "user", "content": row["prompt"]}]} for row in training]


def ours(preset: str, seed: int, updates: int = UPDATES, watch: Watch = None, **settings: Any) -> Curve:
    from groupwise import Objective, TrainConfig, Trainer

    def after_step(metrics: dict[str, float]) -> None:
        curve.append((perf_counter() - started, metrics["reward"]))
        if watch and watch(trainer.model, curve):
            trainer.stop()

    curve, started = Curve(), perf_counter()
    config = TrainConfig(
        steps=BATCHES * UPDATES,
        steps_per_generation=updates,
        prompts_per_batch=PROMPTS,
        group_size=GROUP_SIZE,
        max_new_tokens=NEW_TOKENS,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        seed=seed,
        device="cpu",
        **settings,
    )
    trainer = Trainer(
        MODEL,
        rows(seed),
        [demo_task.exact, demo_task.brevity],
        objective=Objective.preset(preset, mask_truncated_completions=False),
        config=config,
        callbacks=[after_step],
    )
    trainer.train()
    return curve


def theirs(seed: int, updates: int = UPDATES, watch: Watch = None) -> Curve:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        texts = [(messages[0]["content"], each) for messages, each in zip(completions, answer, strict=True)]
        scores[:] = [demo_task.exact(*pair) + demo_task.brevity(*pair) for pair in texts]
        return list(scores)

    class Clock(TrainerCallback):
        def on_step_end(self, _args: Any, _state: Any, control: Any, model: Any, **_: Any) -> None:
            curve.append((perf_counter() - started, sum(scores) / len(scores)))
            control.should_training_stop |= bool(watch and watch(model, curve))

    curve, scores, started = Curve(), list[float](), perf_counter()
    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=BATCHES * UPDATES,
            per_device_train_batch_size=TRL_MICRO_BATCH,
            gradient_accumulation_steps=PROMPTS * GROUP_SIZE // updates // TRL_MICRO_BATCH,
            generation_batch_size=PROMPTS * GROUP_SIZE,
            num_generations=GROUP_SIZE,
            max_completion_length=NEW_TOKENS,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            loss_type="dapo",
            epsilon_high=0.28,
            shuffle_dataset=False,
            seed=seed,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        GRPOTrainer(MODEL, reward, config, Dataset.from_list(rows(seed)), callbacks=[Clock()]).train()
    return curve


if __name__ == "__main__":
    name, seed, result = sys.argv[1:]
    Path(result).write_text(json.dumps(theirs(int(seed)) if name == PEER else ours(name, int(seed))))
