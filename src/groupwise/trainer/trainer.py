"""`Trainer`: a model, prompts and rewards in, a better model out."""

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import repeat
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from weakref import ref

from groupwise.checkpoint.manager import CheckpointManager
from groupwise.checkpoint.resume_checks import AnotherRun, skip_ahead
from groupwise.checkpoint.state import Checkpointable
from groupwise.config import TrainConfig
from groupwise.engine.vllm.weight_sync import WeightSync
from groupwise.envs.tools import Toolbox
from groupwise.errors import GroupwiseError, warn
from groupwise.evaluation.evaluation import Evaluation
from groupwise.learner import reference
from groupwise.learner.learner import Learner
from groupwise.learner.optimizer import Optimizer, checked_maker
from groupwise.model.loading import ModelSource
from groupwise.model.memory import TokenBudget
from groupwise.model.saving import save_model
from groupwise.objective.objective import Objective
from groupwise.reporting.diagnosis.faults import Monitor
from groupwise.reporting.progress import Progress
from groupwise.reporting.trackers import Trackers
from groupwise.rewards.scoring import Scorer
from groupwise.rollout.backends import BuiltinBackend, VllmBackend
from groupwise.rollout.offline import OfflineData
from groupwise.rollout.online import OnlineData
from groupwise.rollout.task import Task
from groupwise.rollout.worker import RolloutWorker
from groupwise.runtime.device import pick_bf16, pick_device
from groupwise.runtime.distributed import Ranks
from groupwise.runtime.signals import uninterrupted
from groupwise.trainer import validate
from groupwise.trainer.models import largest_gap, loaded_models, server_of
from groupwise.trainer.run import Loop
from groupwise.trainer.summary import describe, resolved_recipe
from groupwise.types import Group, Metrics, Scores

Functions = Callable[..., Any] | Sequence[Callable[..., Any]]


class Trainer:
    """Trains `model` in place, from the newest checkpoint in `output_dir` if there is one.

    Every argument is checked before the weights are loaded.

    Args:
        model: a hub id, a folder, or a loaded transformers model together with `tokenizer`. Each may be a LoRA adapter.
            A loaded vision-language model takes its processor as `tokenizer`.
        data: a JSON(L), CSV, TSV, text, Excel or Parquet file, a folder or pattern of such files, a list of dicts, a
            `datasets.Dataset`, a DataFrame, any iterable of rows, a `Source`, or a list of sources to mix.
        rewards: functions that score completions. Each receives, by keyword, what it names.
        tools: functions that the model may call, sync or async, with type hints.
        environment: makes a new object with `reset` and `step` for each episode.
        conversations: in place of `data`, stored ones to learn from. Rewards then serve only `evaluate`.
        objective: an `Objective`, or the name of a preset.
        peft_config: a `LoraConfig`, or its keys, to train a new adapter.
        ref_model: what the KL penalty measures against, in place of the starting model.
        optimizer: in place of AdamW: a torch optimizer, its class, or a function from parameters to one.
        evaluate: held-out data, or the arguments of `evaluate`, for every `eval_steps` steps and the last.
        callbacks: functions that receive each step's metrics.
    """

    def __init__(
        self,
        model: Any,
        data: Any = None,
        rewards: Functions = (),
        *,
        tools: Functions = (),
        environment: Callable[[], Any] | None = None,
        conversations: Any = None,
        objective: Objective | str = "dapo",
        config: TrainConfig | None = None,
        tokenizer: Any = None,
        peft_config: Any = None,
        ref_model: Any = None,
        optimizer: Any = None,
        evaluate: Any = None,
        callbacks: Sequence[Callable[[Metrics], object]] = (),
    ) -> None:
        self.config = config = TrainConfig() if config is None else config
        if not isinstance(config, TrainConfig):
            raise GroupwiseError(f"config must be a TrainConfig, not {type(config).__name__}.")
        validate.check_callbacks(callbacks)
        toolbox, make_optimizer = Toolbox(tools), checked_maker(optimizer, config)
        scorer = Scorer(
            rewards,
            environment=environment is not None,
            on_error=config.on_reward_error,
            timeout=config.reward_timeout,
            workers=config.reward_workers,
            concurrency=config.reward_concurrency,
        )
        scorer.before_exit = lambda _: None  # until there is something to save
        validate.check_sources(data, conversations, scorer, environment, config)
        self.objective = objective = validate.fitted_objective(
            objective, config, scorer if conversations is None else None
        )
        source = ModelSource(model, tokenizer, peft_config, config.processor_kwargs)
        other = reference.checked_source(ref_model, model, source, objective, config)
        device = (config.device is None and source.device()) or pick_device(config.device)
        pick_bf16(device, config.bf16)  # refused before the weights load
        self._ranks = ranks = Ranks.joined(device)
        validate.check_ranks(ranks, source, config)
        task = Task(source, scorer, toolbox, environment, config)
        recipe = resolved_recipe(task, data, conversations, other, optimizer, objective, config)
        checkpoints = (
            CheckpointManager(config, recipe, ranks, evaluates=evaluate is not None) if config.output_dir else None
        )
        folder = Path(config.output_dir or "").expanduser().absolute()
        trackers = Trackers(config.report_to, folder, config.project, config.run_name or folder.name, recipe)
        server = server_of(source, config)
        if conversations is None:
            rows: Any = task.feed(repeat({}) if data is None else data, config, config.shuffle_dataset)
            if config.check_rewards:
                ranks.each(lambda: task.try_out(rows.first))
        else:
            rows = OfflineData(conversations, task, objective, config)
        evaluation = Evaluation.scheduled(task, config, evaluate)
        validate.warn_of_doubtful_settings(config)
        validate.warn_of_a_length_bias(objective)
        if checkpoints and checkpoints.resumed:
            saved = checkpoints.resumed.read("run")
            if difference := skip_ahead(rows, checkpoints.resumed, saved):
                raise AnotherRun.in_folder(checkpoints.path, f"on other data: {difference}")
        held_out = {"checksum": evaluation.checksum, "after": 0} if checkpoints and evaluation else None

        progress = Progress(config.steps, shown=config.progress and ranks.leads)
        shows_pictures = conversations is None and rows.shows_pictures
        parallel, frozen, start = loaded_models(
            task, other, device, ranks, objective, config, shows_pictures, progress.say
        )
        self.model, self.tokenizer = parallel.model, source.tokenizer
        self._parallel, self._source = parallel, source
        budget = TokenBudget(parallel.policy, config.token_budget, ranks.size if config.fsdp else 1)
        learner = Learner(parallel, frozen, objective, Optimizer(self.model, config, make_optimizer), config, budget)
        sampler = (
            BuiltinBackend(task, parallel, budget)
            if server is None
            else VllmBackend(task, parallel, WeightSync(server, parallel, source.tokenizer, config.output_dir))
        )
        worker = RolloutWorker(task, sampler, ranks, config)
        self._loop = Loop(
            config,
            objective,
            OnlineData(worker, rows, objective.reward_weights) if conversations is None else rows,
            learner,
            worker,
            evaluation,
            checkpoints,
            Checkpointable(
                parallel, learner, budget, config, rows, start, keeps_reference=other is None, held_out=held_out
            ),
            Monitor(recipe, largest_gap(parallel.policy, server, config) if conversations is None else None),
            trackers,
            progress,
            callbacks,
        )
        self._save_at_exit: Callable[[Trainer], object] = Trainer._save_unless_checkpointed
        scorer.before_exit = partial(_before_exit, ref(self))  # a cycle would keep the model after the trainer
        progress.say(describe(task, parallel.policy, rows, config, budget.tokens, ranks.size))
        if checkpoints and checkpoints.resumed:
            self._loop.resume(saved)

    @property
    def history(self) -> list[Metrics]:
        return self._loop.history

    def train(self) -> list[Metrics]:
        """Run the steps that are left of `config.steps`. Returns one dict of metrics for each step so far."""
        self._loop.run()
        return list(self.history)

    def evaluate(
        self,
        data: Any,
        *,
        samples: int = 1,
        threshold: float | None = None,
        success_reward: str | None = None,
        vote: Callable[[str], Hashable] | None = None,
        **sampling: Any,
    ) -> Metrics:
        """Mean rewards, pass@k and majority vote on `data`, with intervals. Training is the same with or without it.

        A completion succeeds when the reward that `success_reward` names, or else its total, reaches `threshold` (1).
        With neither given, the one built-in correctness reward decides, or else each of several gets its own figures.
        `vote` gives the answer that a completion votes for.
        `sampling` overrides the config's sampler options; `temperature=0` is greedy.
        """
        worker = self._loop.worker
        evaluation = Evaluation(
            worker.task,
            self.config,
            data,
            samples=samples,
            threshold=threshold,
            success_reward=success_reward,
            vote=vote,
            **sampling,
        )
        with self._ranks.watched(), worker.sampler.in_use():
            return self._loop.evaluate(evaluation)

    def save(self, folder: str | os.PathLike[str], *, merge: bool = False, step: int | str | None = None) -> None:
        """Write the model and its tokenizer, for `from_pretrained`. An adapter is saved alone, unless merged.

        The folder holds its old model or the new one whatever happens, and its other files are left alone.
        `step` is that of a checkpoint, or "best", to write its weights instead of the current ones.
        """
        loop = self._loop
        if step is not None and loop.checkpoints is None:
            raise GroupwiseError("step names a checkpoint, and a run without output_dir has none. Remove it.")
        chosen = None if step is None or loop.checkpoints is None else loop.checkpoints.named(step, self.history)
        weights = loop.snapshots.weights_of(chosen) if chosen else nullcontext()
        with uninterrupted(), weights, self._parallel.whole_model() as model:
            self._ranks.lead(lambda: save_model(model, self._source, Path(folder).expanduser(), merge=merge))

    def _save_unless_checkpointed(self) -> None:
        """On one rank alone, since the others' programs go their own way after the error."""
        if (
            self._ranks.size == 1
            and self._loop.position.step
            and not (self.config.output_dir and self.config.save_total_limit)
        ):
            self.save(folder := mkdtemp(prefix="groupwise-model-"))
            warn(f"The run has no checkpoints, so its model was saved to {folder}.")

    def _answer(self, data: Any, samples: int, **sampling: Any) -> tuple[list[Group], Scores]:
        worker = self._loop.worker
        with worker.sampler.in_use():
            evaluation = Evaluation(worker.task, self.config, data, samples=samples, **sampling)
            return evaluation.answers(worker, self._loop.position.step)[:2]


def _before_exit(reference: "ref[Trainer]", error: GroupwiseError) -> None:
    """Saves the run from another thread, while the main one is in a reward that nothing can interrupt."""
    if (trainer := reference()) is not None:
        trainer._loop.save_in_place_of_the_main_thread(error)
        trainer._save_at_exit(trainer)
