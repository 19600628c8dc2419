"""groupwise's own parts, joined for a `GRPOTrainer`. Its loop is advanced a step at a time, between TRL's events."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from groupwise.checkpoint.state import Checkpointable
from groupwise.compat.trl.episodes import Environments, EpisodeSetup
from groupwise.compat.trl.rollouts import TrlRolloutWorker
from groupwise.compat.trl.rows import TrainingRows, checked_dataset, held_out_rows
from groupwise.compat.trl.scoring import TrlScorer, environment_reward
from groupwise.compat.trl.settings import Shape, in_trls_words, objective_of, train_config
from groupwise.data.masking import rollout_example
from groupwise.data.pictures import PICTURE_COLUMNS
from groupwise.engine.vllm.weight_sync import WeightSync
from groupwise.envs.tools import Toolbox
from groupwise.errors import GroupwiseError
from groupwise.evaluation.evaluation import warn_of_long_prompts
from groupwise.evaluation.metrics import with_failures_scored
from groupwise.learner.batch import Batch
from groupwise.learner.learner import Learner
from groupwise.learner.optimizer import Optimizer
from groupwise.model.loading import ModelSource
from groupwise.model.memory import TokenBudget
from groupwise.objective.advantages import compute_advantages
from groupwise.reporting.diagnosis.faults import Monitor
from groupwise.reporting.progress import Progress
from groupwise.rollout.backends import BuiltinBackend, VllmBackend
from groupwise.rollout.dynamic_sampling import ScoredGroups
from groupwise.rollout.online import OnlineData
from groupwise.rollout.task import Task
from groupwise.runtime.distributed import Ranks
from groupwise.runtime.rng import random_state_kept
from groupwise.trainer.loop import Stepper
from groupwise.trainer.models import largest_gap, loaded_models, server_of
from groupwise.trainer.summary import path_line
from groupwise.trainer.validate import warn_of_a_length_bias
from groupwise.types import Group, Metrics, Prompt, Scores


class _Learner(Learner):
    def _rows_to_score(self, batch: Batch, rows: list[int]) -> list[int]:
        """A row without advantage still gets a forward pass, since TRL's entropy and clip shares count it."""
        return rows if self.has_router_loss else batch.live(rows)


class Run:
    """The models are loaded once. The rest follows the config, which a script may edit before it trains."""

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
        self.device = device_of(args)
        self.ranks = Ranks.joined(self.device)
        self._plan(args, dataset)
        warn_of_a_length_bias(self.objective, "loss_type='grpo'")
        shows_pictures = source.processor is not None
        if self.shape.prompts_per_epoch is not None:  # a stream is left unread, since it may be read only once
            first = self._feed().first
            shows_pictures &= bool(first.pictures or first.columns.keys() & PICTURE_COLUMNS)
        say = Progress(self.config.steps, shown=self.ranks.leads).say
        self.parallel, self.reference, self.start = loaded_models(
            self._task, None, self.device, self.ranks, self.objective, self.config, shows_pictures, say
        )
        say([path_line(self.parallel.policy)])
        self._budget = TokenBudget(self.parallel.policy, None, 1)

    def follow(self, args: Any, dataset: Any) -> None:
        """Before training or evaluating."""
        self._plan(args, dataset)
        task, parallel = self._task, self.parallel
        if self.objective.beta > 0 and self.reference is None:
            raise GroupwiseError("beta was 0 when the trainer was made, so it has no reference. Set it in GRPOConfig.")
        sampler: BuiltinBackend | VllmBackend = BuiltinBackend(task, parallel, self._budget)
        if self._server is not None:
            sampler = VllmBackend(
                task, parallel, WeightSync(self._server, parallel, task.source.tokenizer, self.config.output_dir)
            )
        self.worker = TrlRolloutWorker(
            task, sampler, self.ranks, self.config, self._setup, self.scorer, self._rollout_func
        )
        self.learner = self._learner(None)

    def begin(self, optimizer: torch.optim.Optimizer, schedule: Any) -> None:
        """At the first step and the first prompt."""
        self.learner = self._learner(Optimizer(self.parallel.model, self.config, lambda _: optimizer, schedule))
        self.feed = self._feed()
        batches = OnlineData(self.worker, self.feed, self.objective.reward_weights)
        self.stepper = Stepper(self.config, self.objective, batches, self.learner)
        self.snapshots = Checkpointable(
            self.parallel, self.learner, self._budget, self.config, self.feed, self.start, True
        )

    def watch(self) -> Monitor:
        """The diagnosis of a run that begins now, in TRL's names for the options."""
        rates = {
            "learning_rate": self._args.learning_rate,
            "warmup_steps": self._args.get_warmup_steps(self.config.steps),
        }
        recipe = {
            "config": asdict(self.config) | rates,
            "objective": self.objective.options,
            "rewards": self.scorer.names,
        }
        gap = largest_gap(self.parallel.policy, self._server, self.config) if self._rollout_func is None else None
        return Monitor(recipe, gap, in_trls_words)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self.ranks.watched(), self.worker.sampler.in_use():
            yield

    def evaluate(
        self, dataset: Any, step: int, after_each: Callable[[list[Group], Scores, Batch], Any]
    ) -> tuple[Metrics, Scores]:
        """A generation's worth of completions at a time. Training is the same with or without it."""
        config, worker, size = self.config, self.worker, self._args.num_generations_eval or self.config.group_size
        rows = held_out_rows(checked_dataset("eval_dataset", dataset), self._args)
        parts, losses, too_long = list[ScoredGroups](), [], list[Prompt]()
        prompts = self._task.feed(rows, config, False).one_pass(too_long)
        with random_state_kept(self.device):
            while some := list(islice(prompts, max(config.prompts_per_batch * config.group_size // size, 1))):
                groups = worker.sample(some, size, config, f"{config.seed}/evaluation+{len(parts)}", step)
                scores = worker.score(groups, step)
                examples = [
                    rollout_example(group.prompt.token_ids, rollout, None, (), group.prompt.images)
                    for group in groups
                    for rollout in group.rollouts
                ]
                group_ids = [row // size for row in range(len(examples))]
                batch = Batch.of(examples, group_ids, self.objective, whole=self.learner.has_router_loss)
                losses += [self.learner.assess(batch, scores)] * len(groups)
                without_pixels = [replace(group, prompt=replace(group.prompt, images=None)) for group in groups]
                parts.append(ScoredGroups(without_pixels, scores))
                after_each(groups, scores, batch)
        every = ScoredGroups.joined(parts)
        metrics = {name: fmean(each[name] for each in losses) for name in losses[0]}
        metrics |= every.weighed(self.objective.reward_weights).metrics | worker.metrics(every.groups, every.scores)
        if too_long:
            warn_of_long_prompts(too_long)
            scores, failed = with_failures_scored(every.scores, len(too_long) * size, self.objective.reward_weights)
            group_ids, names = [row // size for row in range(len(failed))], list(scores.by_reward)
            weights = self.objective.reward_weights
            metrics |= compute_advantages(scores.rows(), group_ids, names=names, reward_weights=weights).metrics
        return metrics, every.scores

    def _plan(self, args: Any, dataset: Any) -> None:
        environments, source = self.environments, self.source
        if dataset is None:
            if not environments.given or None not in environments.toolboxes or args.max_steps <= 0:
                raise GroupwiseError("Give train_dataset. Only a single environment_factory with max_steps needs none.")
            dataset = [{}] * (args.generation_batch_size // args.num_generations)
        self._args, self._dataset = args, checked_dataset("train_dataset", dataset)
        custom = self._rollout_func is not None
        self.shape = Shape.of(args, dataset)
        self.config = config = train_config(args, self.shape, episodic=environments.episodic and not custom)
        self.objective = objective_of(args, self._functions, len(environments.rewarding))
        self._task = task = Task(source, self.scorer, Toolbox([]), None, config)
        self._setup = EpisodeSetup.of(environments, task.encode, args.max_tool_calling_iterations, unread=custom)
        task.encode = self._setup.encode  # type: ignore[assignment]
        if environments.episodic and not custom:
            task.agent = self._setup.agent(config.prompts_per_batch * config.group_size, source.context_length)
        self._server = server_of(source, config)

    def _feed(self) -> Any:
        return self._task.feed(
            TrainingRows(self._dataset, self._args, self.shape.generation_prompts), self.config, None
        )

    def _learner(self, optimizer: Any) -> Learner:
        reference = self.reference if self.objective.beta > 0 else None
        return _Learner(self.parallel, reference, self.objective, optimizer, self.config, self._budget)


def device_of(args: Any) -> torch.device:
    return torch.device("cpu") if args.device.type == "cpu" else args.device
