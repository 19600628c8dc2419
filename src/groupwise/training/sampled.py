"""Batches that the policy writes and the rewards score."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from groupwise.data.feed import Feed
from groupwise.data.masking import rollout_example, spans_in_prompt
from groupwise.errors import GroupwiseError, warn
from groupwise.policy.budget import TokenBudget
from groupwise.policy.policies import Policy
from groupwise.reporting.lengths import episode_metrics, length_metrics
from groupwise.rewards.scoring import TrainerState
from groupwise.sampling.settings import SamplingSettings
from groupwise.training.batch import Collected
from groupwise.training.config import TrainConfig
from groupwise.training.machinery import make_sampler
from groupwise.training.resampling import ScoredGroups, with_ties_replaced
from groupwise.training.task import Task
from groupwise.types import Example, Group, Prompt, Scores


@dataclass(frozen=True)
class Player:
    """For training and evaluation alike. `step` is the number of optimizer steps so far."""

    task: Task
    policy: Policy
    budget: TokenBudget
    config: TrainConfig

    def sample(
        self, prompts: Sequence[Prompt], size: int, settings: SamplingSettings, seed: str, step: int
    ) -> list[Group]:
        def attempt() -> list[Group]:
            sampler = make_sampler(self.policy, self.task.source.tokenizer, self.budget, self.task.agent)
            return sampler.sample(prompts, size, settings, seed=seed, policy_version=step)

        return self.budget.within(attempt)

    def score(self, groups: list[Group], step: int) -> Scores:
        scores = self.task.scorer(groups, TrainerState(step, self.config.steps))
        failures = scores.failed or any(rollout.failed for group in groups for rollout in group.rollouts)
        if not failures and all(score is None for column in scores.by_reward.values() for score in column):
            warn(
                f"{', '.join(scores.by_reward)} returned None for every completion, so there is no reward to learn "
                "from or to report. Check that it returns a number, and the columns that it reads."
            )
        return scores

    def metrics(self, groups: Sequence[Group], scores: Scores) -> dict[str, float]:
        metrics, agent = length_metrics(groups), self.task.agent
        if agent is not None:
            metrics |= episode_metrics(groups, tools=bool(agent.toolbox.names))
        return metrics | ({"rewards/failed": scores.failed} if self.config.on_reward_error == "unscored" else {})


@dataclass(frozen=True)
class SampledBatches:
    player: Player
    feed: Feed
    reward_weights: Sequence[float] | None

    def collect(self, step: int) -> Collected | None:
        """The same batch again until its `consume` is called. None once the data has run out."""
        player, config, weights = self.player, self.player.config, self.reward_weights
        times, drawn = {"time/sampling": 0.0, "time/rewards": 0.0}, 0

        def draw(count: int) -> ScoredGroups | None:
            nonlocal drawn
            started, seed = perf_counter(), f"{config.seed}/{step}" + (f"+{drawn}" if drawn else "")
            if not (prompts := self.feed.next_batch(count, after=drawn)):
                return None
            groups = player.sample(prompts, config.group_size, config, seed, step)
            sampled, drawn = perf_counter(), drawn + len(prompts)
            scores = player.score(groups, step)
            times["time/sampling"] += sampled - started
            times["time/rewards"] += perf_counter() - sampled
            return ScoredGroups(groups, scores)

        if (first := draw(config.prompts_per_batch)) is None:
            return None
        if step == 0 and all(each.finish_reason == "error" for group in first.groups for each in group.rollouts):
            raise GroupwiseError(
                "The environment's step raised in every episode of the first batch; the warning above says why. It "
                "must answer any text that a model can write."
            )
        kept, sampled = with_ties_replaced(first, draw, config.resample_rounds, weights)

        def consume() -> dict[str, float]:
            self.feed.consume(drawn)
            # Of all that was sampled: the kept groups alone would hide how the policy is doing.
            metrics = sampled.weighed(weights).metrics | player.metrics(sampled.groups, sampled.scores)
            if config.resample_rounds:
                metrics |= {"groups/replaced": drawn - len(kept.groups), "groups/left_tied": sum(kept.tied(weights))}
            return metrics | self.feed.metrics

        return Collected(
            examples=[example for group in kept.groups for example in self._examples(group)],
            group_ids=[number for number, group in enumerate(kept.groups) for _ in group.rollouts],
            scores=kept.scores,
            tokens=sum(len(g.prompt.token_ids) + len(r.token_ids) for g in sampled.groups for r in g.rollouts),
            consume=consume,
            groups=kept.groups,
            times=times,
        )

    def _examples(self, group: Group) -> list[Example]:
        strategy = self.player.config.masking_strategy
        in_prompt = spans_in_prompt(self.player.task.encode.chat, group.prompt) if strategy == "rlhf" else []
        prompt = group.prompt
        return [rollout_example(prompt.token_ids, each, strategy, in_prompt, prompt.images) for each in group.rollouts]
