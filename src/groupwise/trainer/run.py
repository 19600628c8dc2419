"""The loop: take a step, and log it. Between any two of its changes, the run can be saved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from groupwise.checkpoint.manager import CheckpointManager
from groupwise.checkpoint.resume_checks import AnotherRun, optimizer_differences, weights_difference
from groupwise.checkpoint.state import Checkpointable
from groupwise.errors import CannotWrite, Diverged, FolderTaken, GroupwiseError
from groupwise.evaluation.evaluation import Evaluation
from groupwise.learner.batch import Batch
from groupwise.reporting.diagnosis.faults import Monitor
from groupwise.reporting.progress import Progress
from groupwise.reporting.records import group_records
from groupwise.reporting.trackers import Trackers
from groupwise.rollout.worker import RolloutWorker
from groupwise.runtime.rng import random_state, random_state_kept, set_random_state
from groupwise.runtime.signals import Abandoned, held_back
from groupwise.trainer.loop import Stepper
from groupwise.types import Collected, Metrics


@dataclass
class Loop(Stepper):
    worker: RolloutWorker
    evaluation: Evaluation | None
    checkpoints: CheckpointManager | None
    snapshots: Checkpointable
    watch: Monitor
    trackers: Trackers
    progress: Progress
    callbacks: Sequence[Callable[[Metrics], object]]
    history: list[Metrics] = field(default_factory=list)
    _is_running: bool = field(default=False, init=False)

    def run(self) -> None:
        position = self.position
        with ExitStack() as closing, self._kept_safe(), self.progress.running(position.step - bool(position.unlogged)):
            if self.trackers.names and len(self.history) < self.config.steps:
                self.worker.ranks.lead(partial(self.trackers.open, len(self.history), closing))
            self._log()
            while position.step < self.config.steps and self.advance(self._record):
                self._log()
            self.stalls.check()

    def resume(self, saved: Mapping[str, Any]) -> None:
        """`saved` is the part "run" of the checkpoint that the checkpoints found."""
        assert self.checkpoints and self.checkpoints.resumed
        checkpoint, snapshots = self.checkpoints.resumed, self.snapshots
        if which := weights_difference(saved["start"], snapshots.start, partial(snapshots.has_weights_of, checkpoint)):
            raise AnotherRun.in_folder(self.checkpoints.path, which)
        if other := optimizer_differences(checkpoint, saved, self.learner.optimizer):
            raise AnotherRun.in_folder(self.checkpoints.path, f"of another recipe: {'; '.join(other.values())}")
        snapshots.start = saved["start"]  # this model may have been trained in place
        self.position, changed = snapshots.restore(checkpoint, saved)
        step, done = self.position.step, self.position.unlogged is None
        self.history = [each for each in self.checkpoints.history if each["step"] < step or done]
        self.checkpoints.log_sizes = saved["log_sizes"]
        note = f" It matches an unbroken run only to rounding, since these changed: {', '.join(changed)}."
        self.progress.say(
            [f"Resuming {self.checkpoints.path} after step {step} of {self.config.steps}." + note * bool(changed)]
        )
        self._compare_held_out(saved.get("held_out"))

    def evaluate(self, evaluation: Evaluation) -> Metrics:
        with random_state_kept(self.device):
            return evaluation.measure(self.worker, self.position.step, self.objective.reward_weights)[1]

    def is_whole_after(self, error: BaseException) -> bool:
        """Whether the run is in one piece, and every rank will take part in saving it."""
        hopeless = isinstance(error, Abandoned | Diverged | FolderTaken) or self.learner.half_updated
        return not hopeless and self.worker.ranks.all_have(error)

    def save_in_place_of_the_main_thread(self, error: GroupwiseError) -> None:
        """The other ranks get `error`, and take part in the checkpoint as after any other."""

        def fail() -> None:
            raise error

        with suppress(GroupwiseError):
            self.worker.ranks.each(fail)
        if self._is_running and self._save():
            self._say_saved()

    def _say_saved(self) -> None:
        self.progress.say([f"Step {self.position.step} has a checkpoint. The same command continues from it."])

    def _compare_held_out(self, saved: Mapping[str, Any] | None) -> None:
        """Figures from other held-out data cannot pick the best checkpoint."""
        if saved is None or self.checkpoints is None:
            return
        if (ours := self.snapshots.held_out) is None or ours["checksum"] == saved["checksum"]:
            self.snapshots.held_out = saved
        else:
            self.snapshots.held_out = {**ours, "after": len(self.history)}
            self.progress.say(
                ["The held-out data or its settings have changed, so the best checkpoint is picked anew."]
            )
        self.checkpoints.best_after = self.snapshots.held_out["after"]

    def _record(self, collected: Collected, batch: Batch) -> None:
        if self.checkpoints:
            weights = self.objective.reward_weights
            advantages = batch.advantages.view(len(batch.rows), -1)[:, 0].tolist()
            self.checkpoints.add(
                "rollouts.jsonl", group_records(collected.groups, collected.scores, advantages, weights)
            )

    def _log(self) -> None:
        position, config, ranks = self.position, self.config, self.worker.ranks
        if (metrics := position.unlogged) is None:
            return
        if self.evaluation and (
            position.step == config.steps or position.step % (config.eval_steps or config.steps) == 0
        ):
            metrics = metrics | {f"eval/{name}": value for name, value in self.evaluate(self.evaluation).items()}
        self.history.append(metrics)
        position.unlogged = None
        if self.checkpoints:
            self.checkpoints.add("metrics.jsonl", [metrics])
        self.progress.step(metrics)
        self.watch.check(self.history)
        try:
            ranks.each(partial(self._call_back, metrics))
        finally:
            position.random = random_state(self.device)
        if self.checkpoints and self.checkpoints.is_due(position.step, self.history):
            self._save()

    def _call_back(self, metrics: Metrics) -> None:
        self.trackers.log(metrics)
        for callback in self.callbacks:
            callback(dict(metrics))

    @contextmanager
    def _kept_safe(self) -> Iterator[None]:
        """However the block ends, a checkpoint follows if one can."""
        ranks, checkpoints, position = self.worker.ranks, self.checkpoints, self.position
        with (
            ranks.watched(),
            held_back(sigterm_too=bool(checkpoints)),
            checkpoints.holding() if checkpoints else nullcontext(),
        ):
            if position.random is not None:
                set_random_state(position.random, self.device)
            position.random = random_state(self.device)
            try:
                self._is_running = True
                with self.worker.sampler.in_use(), self.worker.task.scorer.in_use(), self.batches.in_use():
                    yield
            except BaseException as error:
                if self.is_whole_after(error) and not isinstance(error, CannotWrite) and self._save():
                    self._say_saved()
                raise
            finally:
                self._is_running = False
            self._save()
            position.random = None

    def _save(self) -> bool:
        parts = partial(self.snapshots.parts, self.position)
        return self.checkpoints is not None and self.checkpoints.save(self.position.step, self.history, parts)
