"""What a run folder's files hold, as strict JSON. docs/training.md gives the format."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from groupwise.redaction import Url
from groupwise.types import Group, Rollout, Scores


def lines(records: Iterable[Mapping[str, Any] | str]) -> str:
    """Returns the records as JSON lines. A text among them is such a line already."""
    return "".join(each if isinstance(each, str) else json.dumps(plain(each)) + "\n" for each in records)


def group_records(scores: Scores, advantages: Sequence[float]) -> Iterator[dict[str, Any]]:
    """Yields a line of rollouts.jsonl for each of the scored groups."""
    rows, weights = iter(range(len(advantages))), scores.weights
    for group in scores.groups:
        yield {
            "policy_version": min(rollout.policy_version for rollout in group.rollouts),
            "source": group.prompt.source,
            "id": group.prompt.id,
            "prompt": group.prompt.content,
            **({"prompt_messages": group.prompt.messages} if group.prompt.messages else {}),
            **({"tools": group.prompt.tools} if group.prompt.tools else {}),
            **({"images": list(map(_path, group.prompt.pictures))} if group.prompt.pictures else {}),
            "prompt_ids": group.prompt.token_ids,
            **({"reward_weights": weights} if weights else {}),
            "rollouts": [
                {
                    "completion": rollout.text,
                    "completion_ids": rollout.token_ids,
                    "logps": rollout.logps,
                    **({"policy_versions": rollout.versions} if rollout.versions else {}),
                    "finish_reason": rollout.finish_reason,
                    "rewards": {name: values[row] for name, values in scores.by_reward.items()},
                    "extras": {name: values[row] for name, values in scores.extras.items()},
                    "advantage": advantages[row],
                    **_episode(rollout),
                }
                for rollout, row in zip(group.rollouts, rows, strict=False)
            ],
        }


def held_out_records(
    groups: Sequence[Group], scores: Scores, totals: Sequence[Sequence[float]]
) -> list[dict[str, Any]]:
    """Returns the lines of eval_rollouts.jsonl, without their step and set. `totals` has a list for each group."""
    rows = iter(range(len(scores.rows())))
    return [
        {
            "id": group.prompt.id,
            "source": group.prompt.source,
            "prompt": group.prompt.content,
            **({"images": list(map(_path, group.prompt.pictures))} if group.prompt.pictures else {}),
            "reward": fmean(rewards),
            "rollouts": [
                {
                    "completion": rollout.text,
                    "finish_reason": rollout.finish_reason,
                    "reward": reward,
                    "rewards": {name: values[row] for name, values in scores.by_reward.items()},
                    **_messages(rollout),
                }
                for rollout, reward, row in zip(group.rollouts, rewards, rows, strict=False)
            ],
        }
        for group, rewards in zip(groups, totals, strict=True)
    ]


def _episode(rollout: Rollout) -> dict[str, Any]:
    turns = [{"start": turn.span[0], "stop": turn.span[1], "reward": turn.reward} for turn in rollout.turns]
    return {"turns": turns, **_messages(rollout)} if turns or rollout.result else {}


def _messages(rollout: Rollout) -> dict[str, Any]:
    texts = [turn.text for turn in rollout.turns]
    if rollout.result is not None:
        places, branches = [turn.message for turn in rollout.turns], [each._asdict() for each in rollout.branches]
        tree = {"messages": rollout.messages, "turn_texts": texts, "turn_messages": places, "branches": branches}
        return tree | ({"error": rollout.error} if rollout.error else {})
    return {"messages": rollout.messages, **({"turn_texts": texts} if any(texts) else {})} if texts else {}


def _path(picture: Any) -> str:
    return str(picture) if isinstance(picture, Path) else "<in memory>"


def plain(value: Any) -> Any:
    """Returns `value` as strict JSON has it, where there is no NaN or infinity."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes) or hasattr(value, "getpixel"):
        return _path(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    is_plain = value is None or (isinstance(value, str | int) and not isinstance(value, Url))
    return value if is_plain else str(value)
