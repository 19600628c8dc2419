"""DAPO's dynamic sampling (Yu et al. 2025): a group whose rewards are all equal makes way for a new prompt's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from groupwise.objective.advantages import Advantages, compute_advantages
from groupwise.types import Group, Scores


@dataclass(frozen=True, slots=True)
class ScoredGroups:
    groups: list[Group]
    scores: Scores

    def weighed(self, reward_weights: Sequence[float] | None) -> Advantages:
        group_ids = [number for number, group in enumerate(self.groups) for _ in group.rollouts]
        return weighed_scores(self.scores, group_ids, reward_weights)

    def tied(self, reward_weights: Sequence[float] | None) -> list[bool]:
        totals = self.weighed(reward_weights).rewards.view(len(self.groups), -1)
        return [len(group[~group.isnan()].unique()) < 2 for group in totals]

    def select(self, numbers: Sequence[int]) -> "ScoredGroups":
        size = len(self.groups[0].rollouts)
        rows = [number * size + member for number in numbers for member in range(size)]
        by_reward, extras = (
            {name: [values[row] for row in rows] for name, values in columns.items()}
            for columns in (self.scores.by_reward, self.scores.extras)
        )
        scores = replace(self.scores, by_reward=by_reward, extras=extras)
        return ScoredGroups([self.groups[number] for number in numbers], scores)

    @classmethod
    def joined(cls, parts: Sequence["ScoredGroups"]) -> "ScoredGroups":
        """A reward need not log the same things in every call. A logged metric counts by its call's groups."""
        if len(parts) == 1:
            return parts[0]
        every = [part.scores for part in parts]
        by_reward = {name: [value for each in every for value in each.by_reward[name]] for name in every[0].by_reward}
        extras = {
            name: [value for each in every for value in each.extras.get(name, [None] * len(each.rows()))]
            for name in dict.fromkeys(name for each in every for name in each.extras)
        }
        metrics = {
            name: fmean(part.scores.metrics[name] for part in parts if name in part.scores.metrics for _ in part.groups)
            for name in dict.fromkeys(name for each in every for name in each.metrics)
        }
        first_error = next((each.first_error for each in every if each.first_error), None)
        return cls(
            [group for part in parts for group in part.groups],
            Scores(by_reward, extras, metrics, sum(each.failed for each in every), first_error, every[0].none_is_zero),
        )


def with_ties_replaced(
    first: ScoredGroups, draw: Callable[[int], ScoredGroups | None], rounds: int, reward_weights: Sequence[float] | None
) -> tuple[ScoredGroups, ScoredGroups]:
    """The batch to train on, and all that was sampled. `draw` gives that many new groups, while the data lasts."""
    if not rounds:
        return first, first
    parts, tied, kept = [first], first.tied(reward_weights), list(range(len(first.groups)))
    for _ in range(rounds):
        places = [place for place, number in enumerate(kept) if tied[number]]
        if not places or (more := draw(len(places))) is None:
            break
        for place, number in zip(places, range(len(tied), len(tied) + len(more.groups)), strict=False):
            kept[place] = number
        parts.append(more)
        tied += more.tied(reward_weights)
    sampled = ScoredGroups.joined(parts)
    return sampled.select(kept), sampled


def weighed_scores(scores: Scores, group_ids: Sequence[int], reward_weights: Sequence[float] | None) -> Advantages:
    """The total rewards that the update sees, and their metrics. A reward's own metrics cover only what it scored."""
    names, given = list(scores.by_reward), scores.rows()
    weighed = compute_advantages(given, group_ids, names=names, reward_weights=reward_weights)
    if (rows := scores.neutral_rows(group_ids)) == given:
        return weighed
    neutral = compute_advantages(rows, group_ids, reward_weights=reward_weights)
    return Advantages(neutral.advantages, weighed.metrics | neutral.metrics, neutral.rewards)
