"""What the commands add around a `Trainer`: a folder for the run, and a saved model at its end."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from groupwise.training.trainer import Trainer


def new_folder(name: str) -> Path:
    """runs/NAME, or runs/NAME-2 and so on when that is taken."""
    folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def train_and_save(trainer: "Trainer") -> None:
    """The model is saved even if an error or Ctrl-C ends the run early."""
    try:
        trainer.train()
    finally:
        if trainer.history:
            folder = Path(trainer.config.output_dir or "", "model")
            trainer.save(folder)
            print(f"Saved the model of step {len(trainer.history)} to {folder}", flush=True)
