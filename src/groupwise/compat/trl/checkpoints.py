"""`checkpoint-<step>` folders: the model for `from_pretrained`, the trainer's state, and groupwise's own checkpoint."""

import re
import warnings
from functools import partial
from pathlib import Path
from shutil import move
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from groupwise.checkpoint.format import Checkpoint
from groupwise.compat.trl import saving
from groupwise.compat.trl.native import Native
from groupwise.errors import GroupwiseError
from groupwise.files import remove_folder
from groupwise.runtime.signals import uninterrupted

_STATE, _OWN = "trainer_state.json", "groupwise"


def write(trainer: Any, native: Native, folder: Path) -> None:
    """Writes a checkpoint folder. All ranks write groupwise's state, which appears together with the model."""
    ranks, state = native.ranks, folder.with_name("_writing-state")  # the hub is not sent such names

    def add_the_rest(new: Path) -> None:
        exportable = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
        trainer.state.save_to_json(str(new / _STATE))
        if state.exists():
            move(state, new / _OWN)

    with uninterrupted():
        ranks.lead(partial(remove_folder, state))
        if not trainer.args.save_only_model:
            native.internals.write_checkpoint(Checkpoint(state, ranks))
        ranks.lead(partial(saving.save, trainer, folder, add_the_rest))


def restore(trainer: Any, native: Native, given: Any) -> TrainerState:
    """Loads a checkpoint of this run. `given` is a folder, or True for the newest in `output_dir`."""
    folder = Path(given).expanduser() if given is not True else _newest(Path(trainer.args.output_dir))
    checkpoint = Checkpoint(folder / _OWN, native.ranks)
    if not folder.is_dir():
        raise GroupwiseError(f"resume_from_checkpoint is {folder}, and there is no such folder.")
    if not checkpoint.path.is_dir():
        raise GroupwiseError(
            f"{folder} has no state to resume from: TRL wrote it, or a run with save_only_model. Pass it as the model, "
            "to go on from its weights with a new optimizer."
        )
    if damage := checkpoint.damage():
        raise GroupwiseError(f"The checkpoint {folder} is damaged: {damage}. Resume from an earlier one, by its path.")
    saved, internals = checkpoint.read("run"), native.internals
    if saved["start"]["frozen"] != native.models.start["frozen"]:
        raise GroupwiseError(
            f"{folder} is of other frozen weights, those of {saved['start']['name']!r}. Use that model."
        )
    if which := internals.weights_difference(checkpoint, saved):
        raise GroupwiseError(f"{folder} is of a run {which}. Use that model, with the same adapter settings.")
    if native.objective.beta > 0 and not (checkpoint.path / "reference").is_dir():
        raise GroupwiseError(f"{folder} is of a run with beta=0, so it has no reference. Pass it as the model instead.")
    if not trainer.args.ignore_data_skip and (difference := internals.seek_data(checkpoint, saved)):
        raise GroupwiseError(f"{folder} is of other data: {difference}. To go on with this, set ignore_data_skip.")
    other = internals.optimizer_differences(checkpoint, saved)
    if changed := [text for name, text in other.items() if name != "initial_lr"]:  # the rate follows the config
        raise GroupwiseError(
            f"{folder} is of another run: {'; '.join(changed)}. Set that back, or pass it as the model."
        )
    rates = _wind(trainer.lr_scheduler, saved["position"]["step"])
    internals.restore(checkpoint, saved)
    for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
        group["lr"] = rate  # of this config, which may have other steps or another rate
    return TrainerState.load_from_json(str(folder / _STATE))


def keep_newest(output_dir: Path, limit: int | None, best: str | None) -> None:
    """Deletes all but the newest checkpoints. The best counts towards the limit, but does not push out the newest."""
    by_age = sorted(_all_in(output_dir), key=lambda folder: ((folder / _STATE).stat().st_mtime_ns, _step(folder)))
    spare = [folder for folder in by_age[:-1] if best is None or folder != Path(best)]
    for folder in spare[: max(len(by_age) - limit, 0)] if limit and limit > 0 else ():
        remove_folder(folder)


def _newest(output_dir: Path) -> Path:
    if (newest := max(_all_in(output_dir), key=_step, default=None)) is None:
        raise GroupwiseError(f"{output_dir} has no checkpoint to resume from. Call train() without the argument.")
    return newest


def _all_in(output_dir: Path) -> list[Path]:
    folders = (file.parent for file in output_dir.glob(f"checkpoint-*/{_STATE}") if file.exists())
    return [folder for folder in folders if re.fullmatch(r"checkpoint-\d+", folder.name)]


def _step(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _wind(schedule: Any, steps: int) -> list[Any]:
    """Steps a schedule up to `steps`, which works whatever state it has, and returns its rates."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for _ in range(steps - schedule.last_epoch):
            schedule.step()
    return [group["lr"] for group in schedule.optimizer.param_groups]
