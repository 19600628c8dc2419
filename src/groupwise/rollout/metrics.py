"""The total rewards of scored groups, and their metrics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from groupwise.objective.advantages import Advantages, compute_advantages
from groupwise.types import AGENT, Metrics, Prompt, Scores, Share, find_column

_LONGEST_NAME = 80


def total_rewards(scores: Scores, group_ids: Sequence[int]) -> Advantages:
    """Returns the totals that the update sees, and their metrics. A reward's own metrics cover only what it scored."""
    names, given = list(scores.by_reward), scores.rows()
    weighted = compute_advantages(given, group_ids, names=names, reward_weights=scores.weights)
    if None in (own := scores.by_reward.get(AGENT, ())) and not any(own):  # it gives none, and a failure gets 0
        del weighted.metrics[f"rewards/{AGENT}/mean"], weighted.metrics[f"rewards/{AGENT}/std"]
    if (rows := scores.neutral_rows(group_ids)) == given:
        return weighted
    neutral = compute_advantages(rows, group_ids, reward_weights=scores.weights)
    return Advantages(neutral.advantages, weighted.metrics | neutral.metrics, neutral.rewards)


def reward_metrics(scores: Scores, share: Share) -> Metrics:
    """Returns the metrics of all ranks' rewards, from this rank's `scores`."""
    return total_rewards(scores.of_all_ranks(share), share.group_ids).metrics


def rewards_by_source(prompts: Iterable[Prompt], totals: Iterable[float | None], share: Share) -> Metrics:
    """Returns the mean reward, on all ranks, for each source of a mix and each `data_source`.

    Each of this rank's totals comes with its prompt.
    """
    own, by_name = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for prompt, total in zip(prompts, totals, strict=False):
        column = find_column(prompt.columns, "data_source")
        for kind, name in (("sources", prompt.dataset), ("data_source", column and prompt.columns[column])):
            if total is not None and isinstance(name, str | int) and name != "":
                own[f"{kind}/{str(name).strip()[:_LONGEST_NAME]}/reward"].append(total)
    for sent in share.gather(own):
        for name, values in sent.items():
            by_name[name] += values
    return {name: fmean(values) for name, values in sorted(by_name.items())}
