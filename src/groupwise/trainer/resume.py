"""Puts a newly built run where its newest checkpoint stood."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from groupwise.checkpoint.manager import CheckpointManager
from groupwise.checkpoint.resume_checks import AnotherRun, optimizer_differences, skip_ahead, weights_difference
from groupwise.data.feed import Feed
from groupwise.rollout.offline import OfflineData
from groupwise.trainer.run import Run


def seek_the_checkpoint(checkpoints: CheckpointManager, rows: Feed | OfflineData | None) -> Mapping[str, Any] | None:
    """Puts the data where the newest checkpoint stood, and returns that checkpoint's part "run"."""
    if checkpoints.resumed is None:
        return None
    saved = checkpoints.resumed.read("run")
    if rows is not None and (difference := skip_ahead(rows, checkpoints.resumed, saved)):
        raise AnotherRun.in_folder(checkpoints.path, f"on other data: {difference}")
    return saved


def resume(run: Run, saved: Mapping[str, Any]) -> None:
    """Continues from the checkpoint that the manager found, whose part "run" is `saved`."""
    assert run.checkpoints and run.checkpoints.resumed
    checkpoint, parts, folder = run.checkpoints.resumed, run.checkpointable, run.checkpoints.path
    if which := weights_difference(saved["start"], parts.start, partial(parts.has_weights_of, checkpoint)):
        raise AnotherRun.in_folder(folder, which)
    if other := optimizer_differences(checkpoint, saved, run.learner.optimizer):
        raise AnotherRun.in_folder(folder, f"of another recipe: {'; '.join(other.values())}")
    parts.start = saved["start"]  # this model may have been trained in place
    if (checkpoint.path / "reference").is_dir():  # the run may have made it after it began
        run.learner.required_reference()
    state, changed = parts.restore(checkpoint, saved)
    run.restore(state)
    run.history = [each for each in run.checkpoints.history if each["step"] < state.step or not state.unlogged]
    run.checkpoints.log_sizes = saved["log_sizes"]
    line = f"Resuming {folder} after step {state.step} of {run.config.steps}."
    line += " It has the objective that was assigned to the trainer." * bool(saved.get("objective"))
    line += f" It matches an unbroken run only to rounding, since these changed: {', '.join(changed)}." * bool(changed)
    run.progress.say([line])
    _compare_held_out(run, saved.get("held_out"))


def _compare_held_out(run: Run, saved: Mapping[str, Any] | None) -> None:
    """Starts the choice of the best checkpoint again if the held-out data has changed."""
    if saved is None or run.checkpoints is None:
        return
    if (ours := run.checkpointable.held_out) is None or ours["checksum"] == saved["checksum"]:
        run.checkpointable.held_out = saved
    else:
        run.checkpointable.held_out = {**ours, "after": len(run.history)}
        run.progress.say(["The held-out data or its settings have changed, so the best checkpoint is picked anew."])
    run.checkpoints.best_after = run.checkpointable.held_out["after"]
