"""Metrics of completion lengths, turns and tool calls. They read the rollouts, so a loss mask cannot change them."""

from collections.abc import Sequence
from statistics import fmean

from groupwise.types import Group, rollouts_of


def length_metrics(groups: Sequence[Group]) -> dict[str, float]:
    rollouts = rollouts_of(groups)
    metrics = {"completions/clipped_ratio": fmean(rollout.truncated for rollout in rollouts)}
    for name, chosen in (("length", rollouts), ("terminated_length", [r for r in rollouts if not r.truncated])):
        lengths = [sum(stop - start for start, stop in rollout.written) for rollout in chosen] or [0]
        metrics |= {
            f"completions/mean_{name}": fmean(lengths),
            f"completions/min_{name}": min(lengths),
            f"completions/max_{name}": max(lengths),
        }
    return metrics


def episode_metrics(groups: Sequence[Group], *, tools: bool) -> dict[str, float]:
    rollouts = rollouts_of(groups)
    turns = [turn for rollout in rollouts for turn in rollout.turns]
    metrics = {"episodes/mean_turns": len(turns) / len(rollouts), "episodes/failed": sum(r.failed for r in rollouts)}
    metrics["episodes/oversized_replies"] = sum(rollout.oversized_reply is not None for rollout in rollouts)
    if not tools:
        return metrics
    calls, failures = sum(turn.tool_calls for turn in turns), sum(turn.tool_failures for turn in turns)
    return metrics | {
        "tools/call_frequency": calls / len(rollouts),
        "tools/failure_frequency": failures / max(calls, 1),
    }
