"""`groupwise demo`: a real model learns a small task, with held-out answers before and after."""

from pathlib import Path
from statistics import fmean

from groupwise.cli import demo_task
from groupwise.cli.runs import run_folder, started
from groupwise.cli.train import train_and_save
from groupwise.config import TrainConfig
from groupwise.objective.objective import Objective
from groupwise.redaction import printable
from groupwise.trainer.trainer import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 30
HELD_OUT = 100
SHOWN = 5


def run_demo(steps: int | None, seed: int, output_dir: Path | None) -> None:
    config = TrainConfig(
        steps=STEPS if steps is None else steps,
        max_new_tokens=6,
        learning_rate=1.5e-5,
        lr_scheduler_type="constant",
        system_prompt=demo_task.SYSTEM_PROMPT,
        shuffle_dataset=False,  # the rows are random already, and take the questions in turn
        seed=seed,
        save_total_limit=0,
        output_dir=run_folder(output_dir, "demo"),
    )
    training, held_out = demo_task.make_rows(1000, HELD_OUT, seed)
    # At first nearly every completion runs into the limit, so masking those would leave nothing to learn from.
    objective = Objective.preset("dapo", mask_truncated_completions=False)
    rewards = [demo_task.exact, demo_task.brevity]
    arguments = {"model": MODEL, "data": training, "rewards": rewards, "objective": objective, "config": config}

    with started(arguments, "demo" if output_dir is None else None) as trainer:
        before = _show_answers(trainer, held_out, "before")
        train_and_save(trainer)
    after = _show_answers(trainer, held_out, "after")
    print(f"Exact answers to {len(held_out)} prompts that were never trained on: {before:.0%} -> {after:.0%}.")
    print("Much of what this task teaches is to answer with one word and stop.")


def _show_answers(trainer: Trainer, rows: list[dict[str, str]], when: str) -> float:
    groups = trainer.sample(rows, group_size=1, temperature=0)
    correct = [bool(score) for score in trainer.score(groups).by_reward["exact"]]
    print(f"\nHeld-out accuracy {when} training: {fmean(correct):.0%}")
    for group, right in zip(groups[:SHOWN], correct, strict=False):
        print(f"  {group.prompt.content}\n    {'right' if right else 'wrong'}: {printable(group.rollouts[0].text)}")
    print(flush=True)
    return fmean(correct)
