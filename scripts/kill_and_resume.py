"""Kills a real run with SIGKILL at random moments, and checks each rerun: python -m scripts.kill_and_resume."""

import signal
from dataclasses import dataclass
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import Annotated

import typer

from tests.processes import command, exit_codes, started, wait_until
from tests.runs import kept_steps, logged, write_project


@dataclass(frozen=True)
class Kill:
    after_step: int  # of the newest checkpoint
    in_a_save: bool
    same_result: bool


def kills(project: Path, count: int, seed: int = 0) -> list[Kill]:
    """Each ends a run of its own. Every other one waits from its random moment until a save is under way."""
    straight, chance = project / "straight", Random(seed)
    run = started(command, project, "train", "recipe.yaml", "--output_dir", straight)
    wait_until(straight.exists)
    began = monotonic()
    assert exit_codes([run]) == [0], (project / "output.txt").read_text()
    seconds, done = monotonic() - began, []
    while len(done) < count:
        folder = project / f"run-{chance.getrandbits(32)}"
        if _killed(project, folder, chance.uniform(0, seconds), wait_for_a_save=len(done) % 2 == 0):
            state = max(kept_steps(folder), default=0), _is_saving(folder)
            finished = exit_codes([started(command, project, "train", "recipe.yaml", "--output_dir", folder)]) == [0]
            done.append(Kill(*state, same_result=finished and _result(folder) == _result(straight)))
    return done


def _killed(project: Path, folder: Path, seconds: float, wait_for_a_save: bool) -> bool:
    """False if the run had ended by then."""
    run = started(command, project, "train", "recipe.yaml", "--output_dir", folder)
    wait_until(folder.exists)
    sleep(seconds)
    wait_until(lambda: not wait_for_a_save or _is_saving(folder) or not run.is_alive())
    run.kill()
    return exit_codes([run]) == [-signal.SIGKILL]


def _is_saving(folder: Path) -> bool:
    places = [place for place in (folder, folder / "checkpoints") if place.exists()]
    return any(
        path.name.startswith((".writing-", ".removing-", "_writing")) for place in places for path in place.iterdir()
    )


def _result(folder: Path) -> object:
    """The logs hold each step once, if they equal those of the straight run."""
    return (folder / "model/adapter_model.safetensors").read_bytes(), logged(folder), _is_saving(folder)


def main(count: Annotated[int, typer.Option(min=1)] = 50, seed: int = 0) -> None:
    """The run has LoRA, KL, adaptive entropy, dynamic sampling and reused batches, and saves after every step."""
    with TemporaryDirectory() as project:
        done = kills(write_project(Path(project)), count, seed)
    same, steps = sum(kill.same_result for kill in done), sorted({kill.after_step for kill in done})
    print(f"{count} kills, {sum(kill.in_a_save for kill in done)} in a save, with the newest checkpoint at {steps}.")
    print(f"{same} reruns ended on the same weights, metrics and rollouts.")
    raise typer.Exit(same != count)


if __name__ == "__main__":
    typer.run(main)
