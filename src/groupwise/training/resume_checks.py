"""Refuses a checkpoint of another run, by what a recipe cannot show: the data, the weights and the optimizer.

Each check comes before anything is restored. A checksum that an older checkpoint lacks counts as equal.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from groupwise.data.feed import Feed
from groupwise.errors import FolderTaken, GroupwiseError
from groupwise.training.checkpoint import Checkpoint
from groupwise.training.format_1 import migrate_place
from groupwise.training.optimizer import Optimizer, settings_of
from groupwise.training.stored import StoredBatches

# No optimizer changes these as it goes, so they can be read from the state of a checkpoint that lists no settings.
_FIXED_SETTINGS = ("initial_lr", "betas", "eps", "weight_decay", "momentum", "nesterov", "dampening", "amsgrad")


Data = Feed | StoredBatches


class AnotherRun(GroupwiseError):
    """Not a FolderTaken, on which the command would try the next folder with data that has been read."""

    @classmethod
    def in_folder(cls, folder: Path, which: str) -> "AnotherRun":
        return cls(str(FolderTaken(folder, which)))


def skip_ahead(data: Data, checkpoint: Checkpoint, run: Mapping[str, Any]) -> str | None:
    """Puts the data where the checkpoint stood, and says how it differs, if it does. Nothing is sampled."""
    saved = run["data"]
    if checkpoint.format_version == 1:
        is_the_same = migrate_place(data, run, checkpoint.path.parents[1])
    else:
        data.seek(saved)
        is_the_same = data.position == saved
    if not is_the_same and (size := data.position["size"]) != saved["size"]:
        return f"the number of prompts is {saved['size'] or 'a stream'} there and {size or 'a stream'} here"
    if not is_the_same:
        return "the tokens of its prompts, or their order, differ from this run's"
    theirs, ours = run["data_checksums"] if checkpoint.format_version > 1 else {}, data.checksums
    changed = [name for name, value in theirs.items() if ours.get(name, value) != value]
    return f"this run's differs in its {' and '.join(changed)}" if changed else None


def weights_difference(saved: Mapping[str, Any], ours: Mapping[str, Any], is_latest: Callable[[], bool]) -> str | None:
    """The model must have the run's first weights, or those of the checkpoint if it has been trained in place."""
    if "checksum" in saved:
        is_first = saved["checksum"] == ours["checksum"]
    else:  # an older checkpoint has only a sample, which covers the weights that are drawn anew at each start
        is_first = saved["trained"] == ours["trained"] or (ours["partly_random"] and saved["name"] == ours["name"])
    if saved["frozen"] != ours["frozen"] or not (is_first or is_latest()):
        return (
            f"that started from other weights, those of {saved['name']!r}, and this model has neither those nor the "
            "run's latest. If your program draws any weights at random, it must use the same seed"
        )
    if saved.get("ref_model", ours.get("ref_model")) != ours.get("ref_model"):
        return "whose ref_model has other weights than this one"
    return None


def optimizer_differences(checkpoint: Checkpoint, run: Mapping[str, Any], optimizer: Optimizer) -> dict[str, str]:
    """By the setting's name. Restoring the optimizer would silently put the checkpoint's settings back."""
    saved = run.get("optimizer")
    if saved is None:
        stored = settings_of(checkpoint.read("optimizer", key="groups"))
        saved = {name: stored[name] for name in _FIXED_SETTINGS if name in stored}
    ours = {"class": optimizer.kind, **optimizer.settings}
    return {
        name: f"the optimizer's {name.removeprefix('initial_')} is {value!r:.60} there and {ours[name]!r:.60} here"
        for name, value in saved.items()
        if ours.get(name, value) != value
    }
