"""DAPO's dynamic sampling (Yu et al. 2025): a group whose rewards are all equal makes way for a new prompt's."""

from collections.abc import Callable

from groupwise.rollout.metrics import total_rewards
from groupwise.types import Group, Metrics, Scores, group_ids_of


def with_ties_replaced(
    first: Scores, draw: Callable[[int], Scores | None], rounds: int
) -> tuple[list[Group], Scores, Metrics]:
    """Returns the groups to train on, the scores of all that was sampled, and the counts to log.

    `draw` samples and scores that many new groups, while the data lasts.
    """
    parts, tied, kept = [first], _tied(first), list(range(len(first.groups)))
    for _ in range(rounds):
        places = [place for place, number in enumerate(kept) if tied[number]]
        if not places or (more := draw(len(places))) is None:
            break
        for place, number in zip(places, range(len(tied), len(tied) + len(more.groups)), strict=False):
            kept[place] = number
        parts.append(more)
        tied += _tied(more)
    sampled = Scores.joined(parts)
    counts: Metrics = {"groups/replaced": len(tied) - len(kept), "groups/left_tied": sum(tied[n] for n in kept)}
    return [sampled.groups[number] for number in kept], sampled, counts


def _tied(scores: Scores) -> list[bool]:
    totals = total_rewards(scores, group_ids_of(scores.groups)).rewards
    groups = totals.split([len(group.rollouts) for group in scores.groups])
    return [len(group[~group.isnan()].unique()) < 2 for group in groups]
