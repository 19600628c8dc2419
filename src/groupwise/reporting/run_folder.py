"""The files of a run: run.json, metrics.jsonl and rollouts.jsonl. docs/training.md gives their format."""

import json
import math
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from groupwise.errors import GroupwiseError
from groupwise.types import Group, Rollout, Scores
from groupwise.version import __version__

FORMAT_VERSION = 1
_FILES = ("run.json", "metrics.jsonl", "rollouts.jsonl")


class RunFolder:
    """Nothing is written until the first batch is scored, so a run that fails to start can simply be repeated."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._refuse_a_used_folder()
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise GroupwiseError(f"output_dir {path} cannot be made: {existing} is not a folder that you can write to.")

    def start(self, recipe: Mapping[str, Any]) -> None:
        self._refuse_a_used_folder()
        self._path.mkdir(parents=True, exist_ok=True)
        versions = {"groupwise": __version__, "python": platform.python_version()}
        versions |= {package: version(package) for package in ("torch", "transformers")}
        run = {"format_version": FORMAT_VERSION, "versions": versions, "recipe": recipe}
        (self._path / "run.json").write_text(json.dumps(_plain(run), indent=2) + "\n", encoding="utf-8")

    def add_metrics(self, metrics: Mapping[str, float]) -> None:
        self._append("metrics.jsonl", [metrics])

    def add_rollouts(
        self, groups: Sequence[Group], scores: Scores, advantages: Sequence[float], weights: Sequence[float] | None
    ) -> None:
        rows = iter(range(len(advantages)))
        lines = [
            {
                "policy_version": group.rollouts[0].policy_version,
                "source": group.prompt.source,
                "prompt": group.prompt.content,
                **({"prompt_messages": group.prompt.messages} if group.prompt.messages else {}),
                **({"images": list(map(_path, group.prompt.pictures))} if group.prompt.pictures else {}),
                "prompt_ids": group.prompt.token_ids,
                **({"reward_weights": weights} if weights else {}),
                "rollouts": [
                    {
                        "completion": rollout.text,
                        "completion_ids": rollout.token_ids,
                        "logps": rollout.logps,
                        "finish_reason": rollout.finish_reason,
                        "rewards": {name: values[row] for name, values in scores.by_reward.items()},
                        "extras": {name: values[row] for name, values in scores.extras.items()},
                        "advantage": advantages[row],
                        **_episode(rollout),
                    }
                    for rollout, row in zip(group.rollouts, rows, strict=False)
                ],
            }
            for group in groups
        ]
        self._append("rollouts.jsonl", lines)

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self._path / name).open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(_plain(record)) + "\n" for record in records))

    def _refuse_a_used_folder(self) -> None:
        if holds_a_run(self._path):
            raise GroupwiseError(f"{self._path} already holds a run. Set another output_dir, or move that folder away.")


def holds_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in _FILES)


def _episode(rollout: Rollout) -> dict[str, Any]:
    turns = [{"start": turn.span[0], "stop": turn.span[1], "reward": turn.reward} for turn in rollout.turns]
    return {"turns": turns, "messages": rollout.messages} if turns else {}


def _path(picture: Any) -> str:
    return str(picture) if isinstance(picture, Path) else "<in memory>"


def _plain(value: Any) -> Any:
    """`value` as strict JSON has it, where there is no NaN or infinity."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes) or hasattr(value, "getpixel"):
        return _path(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value if value is None or isinstance(value, str | int) else str(value)
