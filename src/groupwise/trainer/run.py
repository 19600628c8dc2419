"""`Run`: a trainer's parts and state, and what happens between its steps: logging, evaluation and checkpoints.

Whatever is drawn from the data counts only once it is committed, together with the step or the held batch that uses
it. So after an error or a signal the run can be rewound and saved, and goes on as if it had not been interrupted.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from groupwise.calling import described
from groupwise.checkpoint.manager import CheckpointManager
from groupwise.checkpoint.pending import Pending
from groupwise.checkpoint.state import Checkpointable, Drawn, TrainState
from groupwise.config import TrainConfig
from groupwise.engine.builtin import EngineStats
from groupwise.engine.sampling_params import SamplingParams
from groupwise.errors import CannotWrite, Diverged, FolderTaken, GroupwiseError, warn
from groupwise.evaluation.evaluation import Evaluation
from groupwise.evaluation.metrics import HeldOut
from groupwise.learner.batch import Batch
from groupwise.learner.learner import Learner
from groupwise.reporting.diagnosis.faults import Monitor
from groupwise.reporting.progress import Progress
from groupwise.reporting.records import group_records
from groupwise.reporting.trackers import Trackers
from groupwise.rollout.offline import OfflineData
from groupwise.rollout.online import OnlineData
from groupwise.rollout.task import Task
from groupwise.rollout.worker import RolloutWorker
from groupwise.runtime.device import peak_memory
from groupwise.runtime.distributed import Ranks
from groupwise.runtime.rng import random_state, random_state_kept, set_random_state
from groupwise.runtime.signals import Abandoned, held_back, is_abandoned
from groupwise.trainer.held_out import ScheduledEvaluations
from groupwise.trainer.models import Models
from groupwise.trainer.stalls import StallGuard, check_first_batch
from groupwise.trainer.step import IN_EVERY_ROW, StepTimer, step_row, with_logged
from groupwise.trainer.user_loop import Body, can_save_after_leaving
from groupwise.types import Collected, Group, Metrics, Prompt, Share, rollouts_of

_MOST_UNCOMMITTED_BATCHES = 16  # outside a run, where a program may only sample


@dataclass
class Run:
    config: TrainConfig
    task: Task
    ranks: Ranks
    models: Models
    worker: RolloutWorker
    data: OnlineData | OfflineData | None
    learner: Learner
    evaluations: ScheduledEvaluations
    checkpoints: CheckpointManager | None
    checkpointable: Checkpointable
    monitor: Monitor
    trackers: Trackers
    progress: Progress
    callbacks: Sequence[Callable[[Metrics], object]]
    first_step: int  # that of the parent's checkpoint, in a run that continues another

    state: TrainState = field(default_factory=TrainState, init=False)
    history: list[Metrics] = field(default_factory=list, init=False)
    stalls: StallGuard = field(default_factory=StallGuard, init=False)
    drawn: Drawn = field(default=Drawn(), init=False)  # the state's counts, and what is not committed yet
    body: Body | None = field(default=None, init=False)  # while that of a user's loop runs
    is_running: bool = field(default=False, init=False)  # within train() or steps()
    is_stopping: bool = field(default=False, init=False)
    _ending: str | None = field(default=None, init=False)  # why the loop ends before `steps`, other than by stop()
    _timer: StepTimer | None = field(default=None, init=False)
    has_run: bool = field(default=False, init=False)
    _built_in_names: set[str] = field(default_factory=lambda: set(IN_EVERY_ROW), init=False)
    # What `Trainer.log` was given, for the step that is not logged yet and for the one to come.
    _logged_last: Metrics = field(default_factory=dict, init=False)
    _logged_next: Metrics = field(default_factory=dict, init=False)

    @property
    def last_logged(self) -> int:
        return int(self.history[-1]["step"]) if self.history else self.first_step

    # Within a step

    @contextmanager
    def working(self, call: str, arguments: object = None, *, begins_step: bool = True) -> Iterator[StepTimer]:
        """Surrounds a public call, which all ranks must make together and with equal `arguments`."""
        timer = self._timer or StepTimer()
        if begins_step:
            self._timer = timer
        with self.ranks.watched(), self.body.calling() if self.body else nullcontext():
            self.ranks.check_same_call(call, arguments)
            yield timer

    def has_data(self) -> bool:
        """Returns False, with a warning, once a stream has run out."""
        if not isinstance(self.data, OnlineData) or self.data.has_prompts():
            return True
        warn(f"The data ran out after {self.state.step} of {self.config.steps} steps.")
        self._ending = "data_ran_out"
        return False

    @property
    def has_uncommitted_data(self) -> bool:
        return self.data is not None and self.data.uncommitted > 0

    def sample_data(
        self, count: int, size: int, params: SamplingParams, start_rewards: bool, places: Sequence[int] | None = None
    ) -> list[Group] | None:
        """Samples the data's next prompts. Returns this rank's groups, or None if the data has run out."""
        assert isinstance(self.data, OnlineData)
        config, step, before = self.config, self.state.step, self.drawn.prompts
        if not self.is_running and self.data.uncommitted >= _MOST_UNCOMMITTED_BATCHES * config.prompts_per_batch:
            self.commit()
        seed = f"{config.seed}/{step}" + f"+{before}" * bool(before)
        with self._sampling(size, params) as timer:
            groups = self.data.sample(count, size, params, seed, step, start_rewards, self.is_running, places)
        if groups is None:
            return None
        if not (step or before):
            check_first_batch(rollouts_of(groups), self.ranks)
        self.drawn = replace(self.drawn, prompts=before + self.ranks.sum(len(groups)))
        return self._counted(groups, params, timer)

    def sample_prompts(
        self, prompts: Sequence[Prompt], size: int, params: SamplingParams, start_rewards: bool, share: Share | None
    ) -> list[Group]:
        """Samples groups for a user's own prompts, with seeds that leave the draws for the data as they are."""
        step, calls = self.state.step, self.drawn.calls_with_rows
        seed = f"{self.config.seed}/{step}/rows+{calls}"
        with self._sampling(size, params) as timer:
            groups = self.worker.sample(self.worker.assign(prompts, size, params, seed, step, start_rewards, share))
        self.drawn = replace(self.drawn, calls_with_rows=calls + 1)
        return self._counted(groups, params, timer)

    def prepare(self, collect: Callable[[], Collected], arguments: object = None) -> Batch:
        """Makes a batch of what `collect` returns on each rank. `arguments` must be equal on all."""
        with self.working("prepare", arguments):
            with self.ranks.failing_together():
                collected = collect()
            batch = self.learner.prepare(collected)
            if not collected.is_sampled:
                self._count_tokens(sum(len(each.token_ids) for each in collected.examples))
                if not self.ranks.sum(int(batch.mask.any())):  # the diagnosis covers sampled ones
                    warn(
                        "Every completion of a batch was cut off when it was sampled and masked, so it teaches "
                        "nothing. Set the objective's mask_truncated_completions to False."
                    )
            elif self.is_running and isinstance(self.data, OnlineData):
                self.data.prefetch(self.state.step)
        return batch

    def hold(self, pending: Pending) -> None:
        """Makes a batch a part of the run's state, so that a checkpoint can be written between its updates."""
        self.state.pending = pending
        self.keep_random_state()
        self.commit([pending.batch])

    def optim_step(self) -> Metrics:
        """Commits what was drawn, updates the weights, and returns the step's row of metrics."""
        state, calls = self.state, list(self.learner.calls)
        batches = list(dict.fromkeys(call.batch for call in calls))
        with self.working("optim_step") as timer, nullcontext() if self.is_running else self._holding_the_folder():
            if self.checkpoints and self.body is None:  # a user's loop does both between two passes
                with timer.paused():
                    self.checkpoints.wait_for_live_tensors()
                    self.checkpoints.poll()
            if self.body is not None:
                self.body.begin_step(len(calls))
            self.log_last_step(evaluates=False, with_later_values=False)
            self.commit(batches)
            update = self.learner.optim_step(state.step + 1)
            self.stalls.add_update(self.ranks.sum(sum(len(call.rows) for call in calls)), update.get("grad_norm", 0))
            state.step += 1
            state.drawn = self.drawn = Drawn(self.drawn.tokens)
            if state.pending is not None and state.pending.batch in batches:
                del state.pending.updates[0]
                state.pending = state.pending if state.pending.updates else None
            place = (self.data.metrics if self.data else {}) | {"num_tokens": state.drawn.tokens}
            rows = [call.batch.rows[row] for call in calls for row in call.rows]
            peak = max(self.ranks.gather(peak_memory(self.learner.device)))
            cost = timer.metrics(self.ranks.sum(sum(len(row.prompt) + len(row.completion) for row in rows)), peak)
            self._timer, state.unlogged = None, step_row(state.step, batches, place | update | cost)
            self._built_in_names.update(state.unlogged)
            self._logged_last, self._logged_next = self._logged_next, {}
            row = with_logged(state.unlogged, [self._logged_last])
            if not self.is_running:
                state.random = None
                self.log_last_step(evaluates=True)
        return row

    def log(self, values: Metrics) -> None:
        """Adds to the last step's metrics until work on the next begins, and then to the next one's."""
        for name in values.keys() & (self._built_in_names | {*["reward"] * bool(self.task.scorer.names)}):
            raise GroupwiseError(f"log({name}=...) uses the name of a built-in metric. Use another.")
        is_for_the_last = self.state.unlogged is not None and self._timer is None
        (self._logged_last if is_for_the_last else self._logged_next).update(values)

    def commit(self, batches: Sequence[Batch] = ()) -> None:
        """Moves the data on past what was drawn, and writes the rollouts of new `batches` to the run folder."""
        self.state.drawn = self.drawn
        if self.data is not None:
            self.data.commit()
        for batch in batches:
            if batch.is_recorded or batch.collected is None:
                continue
            batch.is_recorded = True
            self.stalls.add_batch(batch.collected, batch, has_a_teacher=self.learner.teacher is not None)
            if self.checkpoints:
                scores, advantages = batch.collected.scores, batch.advantages
                records = group_records(scores, (advantages[:, 0] if advantages.ndim > 1 else advantages).tolist())
                self.checkpoints.add_from_all("rollouts.jsonl", records, self.ranks.share_of_groups(scores.groups))

    def rewind(self) -> None:
        """Undoes all since the last commit: the draws, and any gradients."""
        self.drawn, self._timer = self.state.drawn, None
        self.learner.drop_gradients()
        if self.data is not None:
            self.data.rewind()

    def keep_random_state(self) -> None:
        self.state.random = random_state(self.learner.device)

    @contextmanager
    def _sampling(self, size: int, params: SamplingParams) -> Iterator[StepTimer]:
        backend = self.worker.backend
        with self.working("sample", (size, params)) as timer, timer.timing("time/sampling"), backend.in_use():
            backend.stats = EngineStats()
            yield timer
            timer.engine += backend.stats

    def _counted(self, groups: Sequence[Group], params: SamplingParams, timer: StepTimer) -> list[Group]:
        """Counts the groups' tokens, and records in them the tokenizer and temperature that they came from."""
        self._count_tokens(sum(len(g.prompt.token_ids) + len(r.token_ids) for g in groups for r in g.rollouts))
        written = sum(end - start for each in rollouts_of(groups) for start, end in each.written)
        timer.sampled_tokens += self.ranks.sum(written)
        return [
            Group(
                replace(group.prompt, vocabulary=self.task.vocabulary_checksum),
                tuple(replace(rollout, temperature=params.temperature) for rollout in group.rollouts),
            )
            for group in groups
        ]

    def _count_tokens(self, tokens: int) -> None:
        """Adds every rank's `tokens` to the run's."""
        self.drawn = replace(self.drawn, tokens=self.drawn.tokens + self.ranks.sum(tokens))

    # Between steps

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a training loop. However the block ends, a checkpoint follows if one can."""
        if self.is_running:
            raise GroupwiseError("This trainer is in train() or steps() already. Let that loop end first.")
        if self.learner.calls:
            warn("Gradients were left by forward_backward without an optim_step. The run begins without them.")
        state = self.state
        with ExitStack() as trackers, self.ranks.watched(), held_back(sigterm_too=bool(self.checkpoints)):  # noqa: SIM117
            with self._holding_the_folder():
                self.rewind()
                if state.random is not None:
                    set_random_state(state.random, self.learner.device)
                self.keep_random_state()
                self.is_running, self.has_run, self.is_stopping, self._ending = True, True, False, None
                try:
                    with self.in_use(), self.progress.running(state.step - bool(state.unlogged)):
                        if self.trackers.names and self.last_logged < self.config.steps:
                            self.ranks.lead(partial(self.trackers.open, self.last_logged, trackers))
                        if state.step == self.first_step:
                            self._evaluate_if_lacking()
                        self.after_steps()
                        yield
                        self._evaluate_if_lacking()
                except BaseException as error:
                    self.save_after(error)
                    self._say_verdict()
                    raise
                finally:
                    self.is_running, self.body = False, None
                    self.rewind()
                self._save()
                state.random = None
                self._record_end("finished" if state.step >= self.config.steps else self._ending or "stopped")
                self._say_verdict()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the server and its weights, the reward workers and the prefetched groups from one call to the next."""
        with (
            self.worker.backend.running(),
            self.worker.backend.in_use(),
            self.task.scorer.in_use(),
            self.task.in_use(),
            self.data.in_use() if self.data else nullcontext(),
        ):
            yield

    def goes_on(self) -> bool:
        """Returns whether to take more steps. Raises a signal that has been waiting, or that the run has stalled."""
        self.stalls.check()
        if any(self.ranks.each(lambda: self.is_stopping)) or self.state.step >= self.config.steps:
            return False
        if self.evaluations.stop_early(self.history, self.first_step):
            self._ending, patience = "early_stopping", self.config.early_stopping_patience
            self.progress.say(
                [f"Stopping early, after step {self.state.step}: {patience} evaluations brought no gain."]
            )
        return self._ending is None

    def after_steps(self) -> None:
        """Logs the last step, and evaluates and saves if either has come due since this was last called."""
        since, has_stepped = self.state.checked_step, self.state.unlogged is not None
        self.commit()
        self.keep_random_state()
        try:
            self.log_last_step(evaluates=True)
        finally:
            self.keep_random_state()  # a callback may have drawn from it
        if self.checkpoints:
            self.checkpoints.poll()
            if has_stepped and self.checkpoints.is_due(since, self.state.step, self.history):
                self._save(in_background=self.state.step < self.config.steps)
        if has_stepped and not self.learner.calls:
            self._timer = None

    def log_last_step(self, *, evaluates: bool, with_later_values: bool = True) -> None:
        """Adds the last step's row to the history, the run folder and the trackers, and calls the callbacks."""
        state = self.state
        if state.unlogged is None:
            return
        if with_later_values:
            self._logged_last, self._logged_next = self._logged_last | self._logged_next, {}
        logged, self._logged_last = self._logged_last, {}
        metrics = state.unlogged = with_logged(state.unlogged, self.ranks.gather(logged))
        if evaluates:
            if self.evaluations.is_due(state.checked_step, state.step):
                metrics = metrics | self.evaluations.run(self._evaluate_for_the_folder, state.step)
            state.checked_step = state.step
        self.history.append(metrics)
        state.unlogged = None
        if self.checkpoints:
            self.checkpoints.add_step(metrics)
        self.progress.step(metrics)
        self.monitor.check(self.history)
        self.ranks.each(partial(self._call_back, metrics))

    def evaluate(self, evaluation: Evaluation, *, collects_records: bool = False) -> tuple[HeldOut, Metrics]:
        """Runs an evaluation, and leaves the random generators as they were."""
        with (
            self.working("evaluate", begins_step=False),
            self.worker.backend.in_use(),
            self.task.scorer.in_use(),
            self.task.in_use(),
            random_state_kept(self.learner.device),
        ):
            weights = self.learner.objective.reward_weights
            return evaluation.measure(self.worker, self.state.step, weights, collects_records=collects_records)

    def _evaluate_for_the_folder(self, evaluation: Evaluation) -> tuple[HeldOut, Metrics]:
        return self.evaluate(evaluation, collects_records=self.checkpoints is not None)

    def _evaluate_if_lacking(self) -> None:
        """Evaluates before the first step, or after a last one that came early."""
        step = self.state.step
        if not self.evaluations.lack(step):
            return
        figures = self.evaluations.run(self._evaluate_for_the_folder, step, is_baseline=step == self.first_step)
        self.progress.held_out(step, figures["eval/reward"])
        self.ranks.each(partial(self.trackers.log, {"step": step} | figures))
        if self._ending and self.history and "eval/reward" not in self.history[-1]:  # after stop(), the run may go on
            self.history[-1] = self.history[-1] | figures
            if self.checkpoints:
                self.checkpoints.replace_last_step(self.history[-1])

    def _say_verdict(self) -> None:
        if self.history:
            self.progress.say([f"Verdict: {self.monitor.verdict(self.history, self.evaluations.records)}"])

    def _call_back(self, metrics: Metrics) -> None:
        self.trackers.log(metrics)
        for callback in self.callbacks:
            callback(dict(metrics))

    # Checkpoints

    def restore(self, state: TrainState) -> None:
        self.state, self.drawn = state, state.drawn

    def is_whole_after(self, error: BaseException) -> bool:
        """Returns whether the run is in one piece, and every rank will take part in saving it."""
        hopeless = isinstance(error, Abandoned | Diverged | FolderTaken) or self.learner.half_updated
        return not hopeless and self.ranks.all_have(error)

    def save_after(self, error: BaseException) -> None:
        """Writes a checkpoint, if the error has left a run that can go on exactly, or else finishes one under way."""
        self._record_error(self.body.error if self.body and isinstance(error, GeneratorExit) else error)
        can_save = can_save_after_leaving(self, self.body) if self.body else self.is_whole_after(error)
        if can_save and not isinstance(error, CannotWrite):
            self.rewind()
            if self._save():
                self.progress.say([f"Step {self.state.step} has a checkpoint. The same command continues from it."])
        elif self.checkpoints and self.ranks.all_have(error) and not is_abandoned():
            with suppress(CannotWrite):  # the error that ends the run matters more
                self.checkpoints.wait()

    def _record_error(self, error: BaseException | None) -> None:
        """Records how the run ended. Without an error, a user's loop was left, and nothing says why."""
        if not isinstance(error, Exception):
            return self._record_end("stopped" if error is None or isinstance(error, GeneratorExit) else "interrupted")
        message = str(error) if isinstance(error, GroupwiseError) else described(error)
        return self._record_end("error", error=message, culprits=getattr(error, "culprits", ()))

    def _record_end(self, reason: str, **details: Any) -> None:
        if self.checkpoints:
            self.checkpoints.record_end({"step": self.state.step, "reason": reason, **details})

    def _holding_the_folder(self) -> AbstractContextManager[None]:
        return self.checkpoints.holding() if self.checkpoints else nullcontext()

    def _save(self, *, in_background: bool = False) -> bool:
        if self.checkpoints is None:
            return False
        writer = partial(self.checkpointable.writer, self.state)
        return self.checkpoints.save(self.state.step, self.history, writer, in_background=in_background)
