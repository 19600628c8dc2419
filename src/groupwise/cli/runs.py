"""What the commands add around a `Trainer`: a folder for the run, held-out figures and a saved model."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from groupwise.errors import GroupwiseError

if TYPE_CHECKING:
    from groupwise.training.trainer import Trainer


def run_folder(chosen: object, name: str) -> str:
    """The user's choice, or else runs/NAME, runs/NAME-2 and so on."""
    if chosen is None:
        folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
        return str(next(folder for folder in folders if not folder.exists()))
    if (model := Path(str(chosen), "model").expanduser()).exists():
        raise GroupwiseError(f"This run would overwrite {model}. Set another output_dir, or move that folder away.")
    return str(chosen)


def train_and_save(trainer: "Trainer") -> None:
    """The model is saved even if an error or Ctrl-C ends the run early."""
    try:
        trainer.train()
    finally:
        if trainer.history:
            folder = Path(trainer.config.output_dir or "", "model")
            trainer.save(folder)
            print(f"Saved the model of step {len(trainer.history)} to {folder}", flush=True)


def train_between_evaluations(trainer: "Trainer", arguments: dict[str, Any]) -> None:
    if isinstance(arguments["data"], Iterator):  # it is read twice
        arguments = arguments | {"data": list(arguments["data"])}

    def evaluate(when: str) -> None:
        result = trainer.evaluate(**arguments)
        figures = [f"{name} {value:.1%}" for name, value in result.items() if name.startswith("pass@")]
        figures.append(f"reward {result['reward']:.3f}")
        print(f"Held out, {when} training: {', '.join(figures)} ({result['prompts']} prompts)", flush=True)

    evaluate("before")
    train_and_save(trainer)
    evaluate("after")
