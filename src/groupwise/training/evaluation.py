"""Held-out scores: mean rewards and pass@k."""

from collections.abc import Sequence
from math import comb
from statistics import fmean

from groupwise.objective.advantages import compute_advantages
from groupwise.types import Group, Scores


def pass_at(k: int, *, samples: int, successes: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success (Chen et al. 2021)."""
    return 1 - comb(samples - successes, k) / comb(samples, k)


def summarise(
    groups: Sequence[Group],
    scores: Scores,
    *,
    reward_weights: Sequence[float] | None,
    threshold: float,
    success_reward: str | None,
) -> dict[str, float]:
    """An unscored completion stays out of the mean rewards, and is not a success."""
    samples = len(groups[0].rollouts)
    group_ids = [number for number in range(len(groups)) for _ in range(samples)]
    weighed = compute_advantages(scores.rows(), group_ids, names=list(scores.by_reward), reward_weights=reward_weights)
    judged = weighed.rewards.tolist() if success_reward is None else scores.by_reward[success_reward]
    # Weights such as 0.7, 0.2 and 0.1 add up to just under 1.
    succeeded = [reward is not None and reward >= threshold - 1e-9 for reward in judged]
    counts = [sum(succeeded[start : start + samples]) for start in range(0, len(succeeded), samples)]
    passes = {f"pass@{k}": fmean(pass_at(k, samples=samples, successes=n) for n in counts) for k in (1, samples)}
    return {"reward": weighed.metrics["reward"]} | passes | weighed.metrics
