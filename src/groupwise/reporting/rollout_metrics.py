"""Metrics of completion lengths, turns and tool calls. They read the rollouts, so a loss mask cannot change them."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from groupwise.types import Rollout


class RolloutCounts(NamedTuple):
    """What the metrics need of a rollout, which is all that other ranks learn of it."""

    length: int  # in tokens that the policy wrote
    truncated: bool
    failed: bool
    has_oversized_reply: bool
    turns: int
    tool_calls: int
    tool_failures: int
    later_branches: int

    @classmethod
    def of(cls, rollout: Rollout) -> "RolloutCounts":
        return cls(
            sum(stop - start for start, stop in rollout.written) if rollout.branches or not rollout.result else 0,
            rollout.truncated,
            rollout.failed,
            rollout.oversized_reply is not None,
            len(rollout.turns),
            sum(turn.tool_calls for turn in rollout.turns),
            sum(turn.tool_failures for turn in rollout.turns),
            len(rollout.branches[1:]),
        )


def length_metrics(rollouts: Sequence[RolloutCounts]) -> dict[str, float]:
    metrics = {"completions/clipped_ratio": fmean(rollout.truncated for rollout in rollouts)}
    for name, chosen in (("length", rollouts), ("terminated_length", [r for r in rollouts if not r.truncated])):
        lengths = [rollout.length for rollout in chosen] or [0]
        metrics |= {
            f"completions/mean_{name}": fmean(lengths),
            f"completions/min_{name}": min(lengths),
            f"completions/max_{name}": max(lengths),
        }
    return metrics


def episode_metrics(rollouts: Sequence[RolloutCounts], *, tools: bool) -> dict[str, float]:
    metrics = {
        "episodes/mean_turns": fmean(rollout.turns for rollout in rollouts),
        "episodes/failed": sum(rollout.failed for rollout in rollouts),
        "episodes/oversized_replies": sum(rollout.has_oversized_reply for rollout in rollouts),
    }
    if not tools:
        return metrics
    calls, failures = sum(each.tool_calls for each in rollouts), sum(each.tool_failures for each in rollouts)
    return metrics | {
        "tools/call_frequency": calls / len(rollouts),
        "tools/failure_frequency": failures / max(calls, 1),
    }


def agent_metrics(rollouts: Sequence[RolloutCounts]) -> dict[str, float]:
    """Adds how often a call after an episode's first could not go on from an earlier one."""
    metrics, branching = episode_metrics(rollouts, tools=True), sum(each.later_branches for each in rollouts)
    del metrics["episodes/oversized_replies"]
    later_calls = sum(max(each.turns - 1, 0) for each in rollouts)
    return metrics | {
        "episodes/branching_calls": branching,
        "episodes/branching_ratio": branching / max(later_calls, 1),
    }
