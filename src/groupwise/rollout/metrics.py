"""The total rewards of scored groups, and their metrics."""

from collections.abc import Sequence

from groupwise.objective.advantages import Advantages, compute_advantages
from groupwise.types import Scores


def total_rewards(scores: Scores, group_ids: Sequence[int]) -> Advantages:
    """Returns the totals that the update sees, and their metrics. A reward's own metrics cover only what it scored."""
    names, given = list(scores.by_reward), scores.rows()
    weighted = compute_advantages(given, group_ids, names=names, reward_weights=scores.weights)
    if (rows := scores.neutral_rows(group_ids)) == given:
        return weighted
    neutral = compute_advantages(rows, group_ids, reward_weights=scores.weights)
    return Advantages(neutral.advantages, weighted.metrics | neutral.metrics, neutral.rewards)
