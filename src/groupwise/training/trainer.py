"""`Trainer`: a model, prompts and rewards in, a better model out."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from groupwise.checks import number, whole
from groupwise.errors import GroupwiseError, unknown_name, warn
from groupwise.objective.objective import Objective
from groupwise.policy.budget import TokenBudget
from groupwise.policy.device import keep_freed_memory, pick_bf16, pick_device
from groupwise.policy.loading import ModelSource, save_model
from groupwise.reporting.lengths import length_metrics
from groupwise.reporting.progress import Progress
from groupwise.reporting.run_folder import RunFolder
from groupwise.rewards.scoring import Scorer, TrainerState
from groupwise.sampling.settings import SamplingSettings
from groupwise.training import setup
from groupwise.training.batch import Batch
from groupwise.training.config import TrainConfig
from groupwise.training.evaluation import summarise
from groupwise.training.learner import Learner
from groupwise.training.machinery import make_policy, make_sampler
from groupwise.training.resampling import Scored, with_ties_replaced
from groupwise.types import Group, Prompt, Scores

Metrics = dict[str, float]


class Trainer:
    """Trains `model` in place. Every argument is checked before the weights are loaded.

    Args:
        model: a hub id, a folder, or a loaded transformers model together with `tokenizer`.
        data: a JSON(L), CSV, TSV or Parquet file, a list of dicts, a `datasets.Dataset` or any iterable of rows.
        rewards: functions that score completions. Each receives, by keyword, what it names.
        objective: an `Objective`, or the name of a preset.
        callbacks: functions that receive each step's metrics.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        rewards: Callable[..., Any] | Sequence[Callable[..., Any]],
        *,
        objective: Objective | str = "dapo",
        config: TrainConfig | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callable[[Metrics], object]] = (),
    ) -> None:
        self.config = config = TrainConfig() if config is None else config
        if not isinstance(config, TrainConfig):
            raise GroupwiseError(f"config must be a TrainConfig, not {type(config).__name__}.")
        setup.check_callbacks(callbacks)
        self._callbacks, self._scorer = callbacks, Scorer(rewards)
        self.objective = setup.fitted_objective(objective, config, self._scorer)
        self._folder = RunFolder(Path(config.output_dir).expanduser()) if config.output_dir else None
        self._source = source = ModelSource(model, tokenizer)
        device = (config.device is None and source.device()) or pick_device(config.device)
        pick_bf16(device, config.bf16)  # refused before the weights load
        self._feed = setup.make_feed(data, source, self._scorer, config, config, config.shuffle_dataset)
        if config.check_rewards:
            setup.try_rewards(self._scorer, self._feed.first, source, config)
        setup.warn_of_doubtful_settings(config)

        self.model, self.tokenizer = source.load(device), source.tokenizer
        keep_freed_memory()
        self._progress = Progress(config.steps, shown=config.progress)
        self._policy = make_policy(self.model, config, source.context_length, self._progress.say)
        self._budget = TokenBudget(self._policy, config.token_budget)
        self._learner = Learner(self._policy, self.objective, config, self._budget)
        self._recipe = setup.resolved_recipe(source, data, self._scorer, self.objective, config)
        self._progress.say(setup.describe(source, self._policy, self._feed, config, self._budget.tokens))

        self.history: list[Metrics] = []
        self._pending: deque[tuple[Batch, list[int], Metrics, Scores]] = deque()  # the batch's remaining updates
        self._tokens = 0

    def train(self) -> list[Metrics]:
        """Run the steps that are left of `config.steps`. Returns one dict of metrics for each step so far."""
        with self._progress.running(len(self.history)):
            while len(self.history) < self.config.steps:
                started = perf_counter()
                times = {"time/sampling": 0.0, "time/rewards": 0.0} if self._pending else self._collect()
                if not self._pending:
                    warn(f"The data ran out after {len(self.history)} of {self.config.steps} steps.")
                    break
                batch, rows, about_batch, scores = self._pending[0]
                about_update = self._learner.update(batch, rows)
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
        if success_reward is not None and success_reward not in self._scorer.names:
            raise unknown_name("success_reward", success_reward, self._scorer.names)
        groups, scores = self._answer(data, whole(at_least=1)("samples", samples), **sampling)
        weights = self.objective.reward_weights
        summary = summarise(groups, scores, reward_weights=weights, threshold=threshold, success_reward=success_reward)
        return scores.beside(summary | {"prompts": len(groups)})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its tokenizer, for `from_pretrained`."""
        save_model(self.model, self.tokenizer, Path(folder).expanduser())

    def _collect(self) -> Metrics:
        """Sample, score and weigh the next rollout batch, and queue its updates. Returns the time taken."""
        config, step, weights = self.config, len(self.history), self.objective.reward_weights
        times, drawn = {"time/sampling": 0.0, "time/rewards": 0.0}, 0

        def draw(count: int) -> Scored | None:
            nonlocal drawn
            started, seed = perf_counter(), f"{config.seed}/{step}" + (f"+{drawn}" if drawn else "")
            if not (prompts := self._feed.next_batch(count, after=drawn)):
                return None
            groups = self._sample(prompts, config.group_size, config, seed)
            sampled, drawn = perf_counter(), drawn + len(prompts)
            scores = self._score(groups)
            times["time/sampling"] += sampled - started
            times["time/rewards"] += perf_counter() - sampled
            return Scored(groups, scores)

        if (first := draw(config.prompts_per_batch)) is None:
            return {}
        kept, sampled = with_ties_replaced(first, draw, config.resample_rounds, weights)
        groups, scores = kept.groups, kept.scores

        batch = Batch.of(groups, self.objective)
        if not batch.mask.any():
            warn(
                f"Every completion of a batch was cut off at max_new_tokens={config.max_new_tokens} and masked, so it "
                "teaches nothing. Raise max_new_tokens, or set the objective's mask_truncated_completions to False."
            )
        updates = batch.updates(config.steps_per_generation, config.num_iterations)[: config.steps - step]
        weighed = self._learner.prepare(batch, scores, updates)

        if self._folder:
            if step == 0:
                self._folder.start(self._recipe)
            self._folder.add_rollouts(groups, scores, weighed.advantages.tolist())
        self._tokens += sum(len(g.prompt.token_ids) + len(r.token_ids) for g in sampled.groups for r in g.rollouts)
        self._feed.consume(drawn)
        # Of all that was sampled: the kept groups alone would hide how the policy is doing.
        metrics = sampled.weighed(weights).metrics | length_metrics(sampled.groups) | self._feed.metrics
        if config.resample_rounds:
            metrics |= {"groups/replaced": drawn - len(groups), "groups/left_tied": sum(kept.tied(weights))}
        self._pending.extend((batch, rows, metrics | {"num_tokens": self._tokens}, scores) for rows in updates)
        return times

    def _answer(self, data: Any, samples: int, **sampling: Any) -> tuple[list[Group], Scores]:
        config, settings = self.config, self.config.sampling(**sampling)
        prompts = list(setup.make_feed(data, self._source, self._scorer, config, settings, shuffle=False).one_pass)
        groups = self._sample(prompts, samples, settings, seed=f"{config.seed}/evaluation")
        return groups, self._score(groups)

    def _sample(self, prompts: Sequence[Prompt], size: int, settings: SamplingSettings, seed: str) -> list[Group]:
        def attempt() -> list[Group]:
            sampler = make_sampler(self._policy, self.tokenizer, self._budget)
            return sampler.sample(prompts, size, settings, seed=seed, policy_version=len(self.history))

        return self._budget.within(attempt)

    def _score(self, groups: list[Group]) -> Scores:
        scores = self._scorer(groups, TrainerState(len(self.history), self.config.steps))
        if all(score is None for column in scores.by_reward.values() for score in column):
            warn(
                f"{', '.join(self._scorer.names)} returned None for every completion, so there is no reward to learn "
                "from or to report. Check that it returns a number, and the columns that it reads."
            )
        return scores

    def _log(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        if self._folder:
            self._folder.add_metrics(metrics)
        self._progress.step(metrics)
        for callback in self._callbacks:
            callback(dict(metrics))
