"""The records that flow through a run.

    data: rows -> Prompt      sampling: Prompt -> Group of Rollouts      rewards: Groups -> Scores

They hold facts, written once. Masks, advantages and metrics are derived from them and never edit them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from groupwise.errors import GroupwiseError

Message = Mapping[str, Any]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Prompt:
    source: str  # where its row came from, for messages: "train.jsonl, line 3"
    content: str | list[Message]  # as the row has it
    token_ids: tuple[int, ...]  # what sampler and trainer both see
    columns: Mapping[str, Any]  # the row's other fields, untouched


@dataclass(frozen=True, slots=True)
class Rollout:
    token_ids: tuple[int, ...]  # as sampled, the stop token included; never encoded again from `text`
    logps: tuple[float, ...]  # of each token: after temperature, before the filters
    text: str  # for rewards and people: no stop token, nothing after a stop string
    finish_reason: FinishReason
    policy_version: int  # optimizer steps taken before it was sampled

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"


@dataclass(frozen=True, slots=True)
class Group:
    prompt: Prompt
    rollouts: tuple[Rollout, ...]


@dataclass(frozen=True, slots=True)
class Scores:
    """What the reward functions said. Every list has one entry a rollout, in the order of the groups."""

    by_reward: dict[str, list[float | None]]  # None: does not apply
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from log_extra
    metrics: dict[str, float] = field(default_factory=dict)  # from log_metric

    def rows(self) -> list[tuple[float | None, ...]]:
        return list(zip(*self.by_reward.values(), strict=True))

    def beside(self, built_in: dict[str, float]) -> dict[str, float]:
        """The built-in metrics, and those that the rewards logged."""
        if taken := sorted(self.metrics.keys() & built_in.keys()):
            raise GroupwiseError(
                f"A reward calls log_metric({taken[0]!r}, ...), which is a built-in name. Use another."
            )
        return built_in | self.metrics


def find_column(row: Mapping[str, Any], name: str) -> str | None:
    """The row's own spelling of `name`: the exact one, or the only one that differs just in case or outer spaces."""
    if name in row:
        return name
    matches = [column for column in row if str(column).strip().lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None
