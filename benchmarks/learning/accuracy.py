"""Time to 90% held-out accuracy on the demo's task, beside TRL: python -m benchmarks.learning.accuracy.

Both sides have the demo's settings. The clock starts when the model begins to load, and stands still while a step's
weights are evaluated, which groupwise does for both.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from benchmarks.learning import runs
from benchmarks.processes import KEEP_HEAP, ROOT, processor
from groupwise.cli import demo_task

SIDES, GOAL = ("groupwise", "groupwise, bf16", "TRL"), 0.9
_WORTH_EVALUATING = 0.5  # of a batch's mean reward, which is 2 if all is right


class Watcher:
    """Evaluates a run's steps until one reaches the goal."""

    def __init__(self) -> None:
        self.result: dict[str, Any] = {"accuracy": 0.0}
        self._evaluator, self._paused = None, 0.0

    def __call__(self, model: Any, curve: runs.Curve) -> bool:
        from groupwise import TrainConfig, Trainer

        (seconds, reward), began = curve[-1], perf_counter()
        self.result |= {"steps": len(curve), "seconds": seconds - self._paused}
        if reward >= _WORTH_EVALUATING:
            config = TrainConfig(max_new_tokens=runs.NEW_TOKENS, system_prompt=demo_task.SYSTEM_PROMPT, progress=False)
            self._evaluator = self._evaluator or Trainer(runs.MODEL, rewards=demo_task.exact, config=config)
            self._evaluator.model.load_state_dict(model.state_dict())
            self.result["accuracy"] = self._evaluator.evaluate(demo_task.held_out_rows(), temperature=0)["pass@1"]
        self._paused += perf_counter() - began
        return self.result["accuracy"] >= GOAL


def main(
    results: Path = ROOT / "runs/accuracy",
    side: Annotated[list[str] | None, typer.Option(help=f"Some of: {'; '.join(SIDES)}.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    one_seed: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train each side on each seed, each in a process of its own. Runs that RESULTS holds are not repeated."""
    results.mkdir(parents=True, exist_ok=True)
    if one_seed is not None and side:
        return _run(side[0], one_seed, results)
    print(processor(), "", "| Seed | Trainer | Steps | Seconds | Accuracy |", "|---" * 5 + "|", sep="\n")
    for seed in range(seeds):
        for name in side or SIDES:
            if not (file := _file(name, seed, results)).exists():
                words = ["--results", results.absolute(), "--side", name, "--one-seed", str(seed)]
                environment = os.environ | (KEEP_HEAP if name == "TRL" else {})
                command = [sys.executable, "-m", __spec__.name, *words]
                subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr, check=True)
            run = json.loads(file.read_text())
            print(f"| {seed} | {name} | {run['steps']} | {run['seconds']:.0f} | {run['accuracy']:.0%} |", flush=True)


def _run(side: str, seed: int, results: Path) -> None:
    watcher = Watcher()
    if side == "TRL":
        runs.theirs(seed, 1, watcher)
    else:
        runs.ours("dapo", seed, 1, watcher, bf16=side.endswith("bf16"))
    _file(side, seed, results).write_text(json.dumps(watcher.result))


def _file(side: str, seed: int, results: Path) -> Path:
    return results / f"{side}, seed {seed}.json"


if __name__ == "__main__":
    typer.run(main)
