"""Length metrics. They read the rollouts, never a mask, so masking a completion cannot change them."""

from collections.abc import Sequence
from statistics import fmean

from groupwise.types import Group


def length_metrics(groups: Sequence[Group]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    metrics = {"completions/clipped_ratio": fmean(rollout.truncated for rollout in rollouts)}
    for name, chosen in (("length", rollouts), ("terminated_length", [r for r in rollouts if not r.truncated])):
        lengths = [len(rollout.token_ids) for rollout in chosen] or [0]
        metrics |= {
            f"completions/mean_{name}": fmean(lengths),
            f"completions/min_{name}": min(lengths),
            f"completions/max_{name}": max(lengths),
        }
    return metrics
