"""`Trainer`: a model, prompts and rewards in, a better model out."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from time import perf_counter
from typing import Any

from groupwise.checks import number, whole
from groupwise.errors import GroupwiseError, unknown_name, warn
from groupwise.objective.objective import Objective
from groupwise.policy.adapters import unwrapped
from groupwise.policy.budget import TokenBudget
from groupwise.policy.device import keep_freed_memory, pick_bf16, pick_device
from groupwise.policy.loading import ModelSource, check_trainable
from groupwise.policy.policies import Policy
from groupwise.policy.saving import save_model
from groupwise.reporting.progress import Progress
from groupwise.reporting.run_folder import RunFolder
from groupwise.rewards.scoring import Scorer
from groupwise.sampling.tools import Toolbox
from groupwise.training import reference, setup
from groupwise.training.batch import Batch
from groupwise.training.config import TrainConfig
from groupwise.training.description import describe, resolved_recipe
from groupwise.training.evaluation import summarise
from groupwise.training.learner import Learner
from groupwise.training.machinery import checked_policy, sped_up_policy
from groupwise.training.sampled import Player, SampledBatches
from groupwise.training.stored import StoredBatches
from groupwise.training.task import Task
from groupwise.types import Group, Scores

Functions = Callable[..., Any] | Sequence[Callable[..., Any]]
Metrics = dict[str, float]


class Trainer:
    """Trains `model` in place. Every argument is checked before the weights are loaded.

    Args:
        model: a hub id, a folder, or a loaded transformers model together with `tokenizer`. Each may be a LoRA adapter.
            A loaded vision-language model takes its processor as `tokenizer`.
        data: a JSON(L), CSV, TSV or Parquet file, a list of dicts, a `datasets.Dataset`, any iterable of rows,
            a `Source`, or a list of sources to mix.
        rewards: functions that score completions. Each receives, by keyword, what it names.
        tools: functions that the model may call, sync or async, with type hints.
        environment: makes a new object with `reset` and `step` for each episode.
        conversations: in place of `data`, stored ones to learn from. Rewards then serve only `evaluate`.
        objective: an `Objective`, or the name of a preset.
        peft_config: a `LoraConfig`, or its keys, to train a new adapter.
        ref_model: what the KL penalty measures against, in place of the starting model.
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
        callbacks: Sequence[Callable[[Metrics], object]] = (),
    ) -> None:
        self.config = config = TrainConfig() if config is None else config
        if not isinstance(config, TrainConfig):
            raise GroupwiseError(f"config must be a TrainConfig, not {type(config).__name__}.")
        setup.check_callbacks(callbacks)
        self._callbacks, toolbox = callbacks, Toolbox(tools)
        scorer = Scorer(
            rewards, environment=environment is not None, on_error=config.on_reward_error, timeout=config.reward_timeout
        )
        setup.check_sources(data, conversations, scorer, environment, config)
        self.objective = setup.fitted_objective(objective, config, scorer if conversations is None else None)
        self._folder = RunFolder(Path(config.output_dir).expanduser()) if config.output_dir else None
        source = ModelSource(model, tokenizer, peft_config, config.processor_kwargs)
        other = reference.checked_source(ref_model, model, source, self.objective, config)
        device = (config.device is None and source.device()) or pick_device(config.device)
        pick_bf16(device, config.bf16)  # refused before the weights load
        task = Task(source, scorer, toolbox, environment, config)
        if conversations is None:
            feed = task.feed(repeat({}) if data is None else data, config, config.shuffle_dataset)
            if config.check_rewards:
                task.try_out(feed.first)
        else:
            stored = StoredBatches(conversations, task, self.objective, config)
        setup.warn_of_doubtful_settings(config)

        self.model, self.tokenizer = source.load(device, config.seed), source.tokenizer
        check_trainable(self.model)
        keep_freed_memory()
        self._progress = Progress(config.steps, shown=config.progress)
        self._saved_beside = source.processor or source.tokenizer
        shows_pictures = conversations is None and feed.shows_pictures
        policy = checked_policy(unwrapped(self.model), task, shows_pictures)
        self._policy = sped_up_policy(policy, config, source.context_length, self._progress.say)
        if other is not None:
            frozen: Policy | None = checked_policy(unwrapped(other.load(device)), task, shows_pictures=True)
        else:
            frozen = reference.frozen_copy(self._policy) if self.objective.beta > 0 else None
        self._budget = TokenBudget(self._policy, config.token_budget)
        self._learner = Learner(self._policy, frozen, self.objective, config, self._budget)
        self._player = Player(task, self._policy, self._budget, config)
        self._batches = (
            SampledBatches(self._player, feed, self.objective.reward_weights) if conversations is None else stored
        )
        self._recipe = resolved_recipe(task, data, conversations, other, self.objective, config)
        self._progress.say(
            describe(task, self._policy, feed if conversations is None else stored, config, self._budget.tokens)
        )

        self.history: list[Metrics] = []
        self._pending: deque[tuple[Batch, list[int], Metrics, Scores]] = deque()  # the batch's remaining updates
        self._tokens = 0

    def train(self) -> list[Metrics]:
        """Run the steps that are left of `config.steps`. Returns one dict of metrics for each step so far."""
        with self._progress.running(len(self.history)):
            while len(self.history) < self.config.steps:
                started = perf_counter()
                times = {"time/sampling": 0.0, "time/rewards": 0.0} | ({} if self._pending else self._collect())
                if not self._pending:
                    warn(f"The data ran out after {len(self.history)} of {self.config.steps} steps.")
                    break
                batch, rows, about_batch, scores = self._pending[0]
                about_update = self._learner.update(batch, rows)
                if not scores.by_reward:
                    about_update["nll"] = float(-batch.old_logps[rows][batch.mask[rows]].mean())
                self._pending.popleft()
                elapsed = perf_counter() - started
                times |= {"time/update": elapsed - sum(times.values()), "step_time": elapsed}
                self._log(scores.beside({"step": len(self.history) + 1} | about_batch | about_update | times))
        return list(self.history)

    def evaluate(
        self,
        data: Any,
        *,
        samples: int = 1,
        threshold: float = 1.0,
        success_reward: str | None = None,
        **sampling: Any,
    ) -> Metrics:
        """Mean rewards, `pass@1` and `pass@<samples>` on `data`. Training is the same with or without it.

        A completion succeeds when its total reward, or the one that `success_reward` names, reaches `threshold`.
        `sampling` overrides the config's sampler options; `temperature=0` is greedy.
        """
        threshold = number()("threshold", threshold)
        if not (names := self._player.task.scorer.names):
            raise GroupwiseError("evaluate needs rewards or an environment. Give them to the Trainer too.")
        if success_reward is not None and success_reward not in names:
            raise unknown_name("success_reward", success_reward, names)
        groups, scores = self._answer(data, whole(at_least=1)("samples", samples), **sampling)
        weights = self.objective.reward_weights
        summary = summarise(groups, scores, reward_weights=weights, threshold=threshold, success_reward=success_reward)
        return scores.beside(summary | self._player.metrics(groups, scores) | {"prompts": len(groups)})

    def save(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Write the model and its tokenizer, for `from_pretrained`. An adapter is saved alone, unless merged."""
        save_model(self.model, self._saved_beside, Path(folder).expanduser(), merge=merge)

    def _collect(self) -> Metrics:
        """Get and weigh the next batch, and queue its updates. Returns the time that sampling and scoring took."""
        config, step = self.config, len(self.history)
        if (collected := self._batches.collect(step)) is None:
            return {}
        whole, scores = self._learner.has_router_loss, collected.scores
        batch = Batch.of(collected.examples, collected.group_ids, self.objective, whole=whole)
        if not batch.mask.any():
            limits = f"max_new_tokens={config.max_new_tokens}" + " or max_turn_tokens" * bool(config.max_turn_tokens)
            when, fix = (f"at {limits}", "Raise that, or set") if collected.groups else ("when it was sampled", "Set")
            warn(
                f"Every completion of a batch was cut off {when} and masked, so it teaches nothing. {fix} the "
                "objective's mask_truncated_completions to False."
            )
        updates = batch.updates(config.steps_per_generation, config.num_iterations)[: config.steps - step]
        self._learner.prepare(batch, scores, updates)

        if self._folder and step == 0:
            self._folder.start(self._recipe)
        if self._folder and collected.groups:
            advantages = batch.advantages.view(len(batch.rows), -1)[:, 0].tolist()
            self._folder.add_rollouts(collected.groups, scores, advantages, self.objective.reward_weights)
        self._tokens += collected.tokens
        metrics = collected.consume() | {"num_tokens": self._tokens}
        self._pending.extend((batch, rows, metrics, scores) for rows in updates)
        return collected.times

    def _answer(self, data: Any, samples: int, **sampling: Any) -> tuple[list[Group], Scores]:
        player, settings, step = self._player, self.config.sampling(**sampling), len(self.history)
        prompts = player.task.feed(data, settings, shuffle=False).one_pass
        at_once = self.config.prompts_per_batch if player.task.encode.sight else None  # pixels are large
        groups: list[Group] = []
        while part := list(islice(prompts, at_once)):
            seed = f"{self.config.seed}/evaluation" + (f"+{len(groups)}" if groups else "")
            sampled = player.sample(part, samples, settings, seed, step)
            groups += (replace(group, prompt=replace(group.prompt, images=None)) for group in sampled)
        return groups, player.score(groups, step)

    def _log(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        if self._folder:
            self._folder.add_metrics(metrics)
        self._progress.step(metrics)
        for callback in self._callbacks:
            callback(dict(metrics))
