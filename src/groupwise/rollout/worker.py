"""Sampling and scoring, for training and evaluation alike. Each rank samples some groups, and keeps them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from groupwise.config import TrainConfig
from groupwise.data.checksums import tokens_checksum
from groupwise.engine.sampling_params import SamplingParams
from groupwise.errors import GroupwiseError, warn
from groupwise.reporting.rollout_metrics import RolloutCounts, agent_metrics, episode_metrics, length_metrics
from groupwise.rewards.scoring import TrainerState
from groupwise.rollout.backends import BuiltinBackend, VllmBackend
from groupwise.rollout.metrics import rewards_by_source
from groupwise.rollout.sampler import Job, OnFinished, Sampler
from groupwise.rollout.task import Task
from groupwise.runtime.distributed import STUCK_SECONDS, Ranks
from groupwise.types import Group, Prompt, Scores, Share, rollouts_of

_SPARE_SECONDS = 30  # beyond a call's own time limit, before its rank counts as stuck
_CALLS = count(1)  # of all trainers, since a batch may mix their groups


@dataclass(frozen=True)
class Assignment:
    """This rank's prompts among some that are to be sampled. `step` is the number of optimizer steps so far."""

    prompts: Sequence[Prompt]
    places: Sequence[int]  # of those, among the prompts of all ranks
    total: int
    size: int
    settings: SamplingParams
    seed: str
    step: int
    on_finished: OnFinished | None = None

    def job(self, sampler: Sampler) -> Job:
        return sampler.job(self.prompts, self.size, self.settings, self.seed, self.step, self.places, self.on_finished)

    def sample(self, sampler: Sampler) -> list[Group]:
        return sampler.finish(self.job(sampler))

    def numbered(self, groups: Sequence[Group]) -> list[Group]:
        """Returns the sampled groups, with their order among all. Every rank must call it."""
        call = next(_CALLS)
        return [
            Group(replace(group.prompt, order=(call, place)), group.rollouts)
            for place, group in zip(self.places, groups, strict=True)
        ]


@dataclass(frozen=True)
class RolloutWorker:
    """Samples and scores this rank's groups. The other ranks learn only their scores and counts."""

    task: Task
    backend: BuiltinBackend | VllmBackend
    ranks: Ranks
    config: TrainConfig

    def assign(
        self,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingParams,
        seed: str,
        step: int,
        start_rewards: bool,
        share: Share | None = None,
    ) -> Assignment:
        """Shares out prompts that every rank has read. With `share`, they are this rank's own already.

        With `start_rewards`, rewards that can will begin on each rollout as it ends.
        """
        if share is None:
            check_ranks_agree("prompts", (prompt.token_ids for prompt in prompts), self.ranks)
            costs = [len(prompt.token_ids) + size * settings.max_new_tokens for prompt in prompts]
            share = Share(range(len(prompts)), self.ranks.deal(costs))
            prompts = share.own(prompts)
        start = partial(self.task.start_rewards, TrainerState(step, self.config.steps))
        is_useful = start_rewards and self.task.scorer.can_start_early
        return Assignment(prompts, share.places, share.total, size, settings, seed, step, start if is_useful else None)

    def sample(self, assignment: Assignment) -> list[Group]:
        return self.sampled_by(assignment.sample, assignment, assignment.step)

    def sampled_by(self, work: Callable[[Sampler], list[Group]], assignment: Assignment, step: int) -> list[Group]:
        """Runs `work` on every rank's sampler, with the weights of `step`, and returns this rank's groups."""
        longest = max(STUCK_SECONDS, assignment.settings.episode_timeout, self.config.vllm_server_timeout)
        groups: list[Group] = []
        with self.ranks.limited(longest + _SPARE_SECONDS, "in sampling"):
            self.backend.each(step, lambda sampler: groups.extend(work(sampler)))
        return assignment.numbered(groups)

    def score(self, groups: Sequence[Group], step: int, weights: Sequence[float] | None) -> Scores:
        """Runs the rewards on this rank's groups. `weights` are those of the rewards, for the totals."""
        scorer, config = self.task.scorer, self.config
        own = Scores({name: [] for name in scorer.names})

        def score_own() -> tuple[Scores, bool] | None:
            """Returns, for the other ranks, the scores without their rows, and whether all are None for no reason."""
            nonlocal own
            if not groups:
                return None
            own = self.task.score(groups, TrainerState(step, config.steps))
            failures = own.failed or any(rollout.failed for rollout in rollouts_of(groups))
            is_silent = not failures and all(score is None for column in own.by_reward.values() for score in column)
            return replace(own.select([], ()), group_count=len(groups)), is_silent

        longest = scorer.timeout or STUCK_SECONDS
        with self.ranks.limited(longest + _SPARE_SECONDS, "in a reward that reward_timeout has not ended"):
            parts, silent = zip(*filter(None, self.ranks.each(score_own)), strict=True)
        scorer.drop_started_before(step - config.max_staleness * config.steps_per_generation * config.num_iterations)
        if all(silent) and scorer.has_an_agent and not scorer.rewards:
            warn("Nothing gives a reward. Give the Trainer rewards, or have the agent return {'reward': ...}.")
        elif all(silent):
            warn(
                f"{', '.join(own.by_reward)} returned None for every completion, so there is no reward to learn "
                "from or to report. Check that it returns a number, and the columns that it reads."
            )
        of_all = Scores.joined(parts)
        extras = {name: own.extras.get(name, [None] * len(own.rows())) for name in of_all.extras}
        return replace(of_all, by_reward=own.by_reward, extras=extras, groups=groups, weights=weights)

    def metrics(self, scores: Scores, share: Share) -> dict[str, float]:
        """Returns the metrics of all ranks' lengths, sources, episodes and failed rewards, for the scored groups."""
        groups, episodes = scores.groups, self.task.episodes
        rollouts = share.joined(list(map(RolloutCounts.of, rollouts_of(groups))))
        metrics = length_metrics(rollouts)
        metrics |= rewards_by_source((group.prompt for group in groups for _ in group.rollouts), scores.totals, share)
        if episodes is not None:
            metrics |= episode_metrics(rollouts, tools=bool(episodes.toolbox.names))
        if self.task.agent is not None:
            metrics |= agent_metrics(rollouts)
        return metrics | ({"rewards/failed": scores.failed} if self.config.on_reward_error != "stop" else {})


def check_ranks_agree(name: str, sequences: Iterable[tuple[int, ...]], ranks: Ranks) -> None:
    """Raises unless every rank has read the same tokens, of which each is about to take its share."""
    if ranks.size > 1 and len(set(ranks.gather(tokens_checksum(sequences)))) > 1:
        raise GroupwiseError(
            f"The ranks have read different {name}. Give every rank the same data in the same order, with a fixed "
            "seed if it is generated: groupwise shares it out."
        )
