"""Builds the groupwise trainer behind a `GRPOTrainer`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from groupwise.compat.trl.episodes import Environments, EpisodeSetup
from groupwise.compat.trl.rollouts import TrlRolloutWorker
from groupwise.compat.trl.rows import TrainingRows, checked_dataset
from groupwise.compat.trl.scoring import TrlScorer, environment_reward
from groupwise.compat.trl.settings import Shape, in_trls_words, objective_of, train_config
from groupwise.data.pictures import PICTURE_COLUMNS
from groupwise.envs.tools import Toolbox
from groupwise.errors import GroupwiseError
from groupwise.model.loading import ModelSource
from groupwise.reporting.diagnosis.faults import Monitor
from groupwise.reporting.progress import Progress
from groupwise.rollout.task import Task
from groupwise.runtime.distributed import Ranks
from groupwise.trainer.internal import Internals, Overrides, path_line, sampler_line, warn_of_a_length_bias


class Native:
    """Holds the groupwise trainer. The models load once, and the rest is built again from the `GRPOConfig` for each
    training or evaluation, since a script may edit that."""

    def __init__(
        self,
        source: ModelSource,
        rewards: list[tuple[str, Callable[..., Any]]],
        environments: Environments,
        rollout_func: Callable[[list[Any]], Any] | None,
        state: Callable[[], Any],
        args: Any,
        dataset: Any,
    ) -> None:
        self.source, self.environments, self._rollout_func = source, environments, rollout_func
        self._functions = len(rewards)
        self.scorer = TrlScorer(
            [*rewards, *map(environment_reward, environments.rewarding)], state, environments.samples
        )
        if not self.scorer.names:
            raise GroupwiseError("There is no reward. Give reward_funcs, or an environment with a get_reward method.")
        self.read(args, dataset)
        warn_of_a_length_bias(self.objective, "loss_type='grpo'")
        shows_pictures = source.processor is not None
        if self.shape.prompts_per_epoch is not None:  # a stream is left unread, since it may be read only once
            first = self._task.feed(self._rows(), self.config, None).first
            shows_pictures &= bool(first.pictures or first.columns.keys() & PICTURE_COLUMNS)
        self._say = Progress(self.config.steps, shown=Ranks.joined(device_of(args)).leads).say
        self.internals = self._built(None, None, shows_pictures=shows_pictures)
        self.models, self.ranks = self.internals.models, self.internals.ranks
        policy = self.models.parallel.policy
        self._say([path_line(policy), sampler_line(self.config, policy, self.models.limits)])

    def read(self, args: Any, dataset: Any) -> None:
        """Translates the config as it is now, for the next `build`."""
        environments, source = self.environments, self.source
        if dataset is None:
            if not environments.given or None not in environments.toolboxes or args.max_steps <= 0:
                raise GroupwiseError("Give train_dataset. Only a single environment_factory with max_steps needs none.")
            dataset = [{}] * (args.generation_batch_size // args.num_generations)
        self._args, self._dataset = args, checked_dataset("train_dataset", dataset)
        custom = self._rollout_func is not None
        self.shape = Shape.of(args, dataset)
        config = train_config(args, self.shape, episodic=environments.episodic and not custom, samples=not custom)
        if not source.is_loaded and source.config.dtype != torch.bfloat16:  # TRL would load it without rounding
            config = replace(config, dtype="float32")
        self.config = config
        self.objective = objective_of(args, self._functions, len(environments.rewarding))
        self._task = task = Task(source, self.scorer, Toolbox([]), None, config)
        self._setup = EpisodeSetup.of(environments, task.encode, args.max_tool_calling_iterations, unread=custom)
        task.encode = self._setup.encode  # type: ignore[assignment]
        if environments.episodic and not custom:
            task.episodes = self._setup.episode_config(
                config.prompts_per_batch * config.group_size, source.context_length
            )

    def build(self, optimizer: torch.optim.Optimizer | None = None, schedule: Any = None) -> None:
        """Makes a new trainer on the same models, at step 0. Without an optimizer, it can only evaluate."""
        if self.objective.beta > 0 and self.models.reference is None:
            raise GroupwiseError("beta was 0 when the trainer was made, so it has no reference. Set it in GRPOConfig.")
        rows = None if optimizer is None else self._rows()
        self.internals = self._built(rows, optimizer, models=self.models, schedule=schedule)

    def _built(self, rows: TrainingRows | None, optimizer: Any, **more: Any) -> Internals:
        overrides = Overrides(
            device=device_of(self._args),
            worker=partial(TrlRolloutWorker, setup=self._setup, scorer=self.scorer, rollout_func=self._rollout_func),
            monitor=self._monitor,
            measures_every_row=True,  # TRL's entropy and clip shares count rows without advantage too
            say=self._say,
            server_folder=self._args.output_dir,
            **more,
        )
        return Internals.built(
            self._task, self.objective, self.config, data=rows, optimizer=optimizer, overrides=overrides
        )

    def _rows(self) -> TrainingRows:
        return TrainingRows(self._dataset, self._args, self.shape.generation_prompts)

    def _monitor(self, recipe: Mapping[str, Any], largest_gap: float | None) -> Monitor:
        """Returns a diagnosis that speaks in TRL's names for the options."""
        args = self._args
        rates = {"learning_rate": args.learning_rate, "warmup_steps": args.get_warmup_steps(self.config.steps)}
        gap = largest_gap if self._rollout_func is None else None
        return Monitor({**recipe, "config": recipe["config"] | rates}, gap, in_trls_words)


def device_of(args: Any) -> torch.device:
    return torch.device("cpu") if args.device.type == "cpu" else args.device
