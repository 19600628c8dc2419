"""A run's checkpoints: which one to continue from, and which to keep."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from shutil import rmtree

from groupwise.errors import GroupwiseError, warn
from groupwise.files import remove_folder
from groupwise.training.checkpoint import Checkpoint
from groupwise.training.ranks import Ranks


class Shelf:
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks
        names = ranks.lead(lambda: [path.name for path in folder.glob("step-*")])
        self.steps = sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[1-9]\d*", name))
        self.newest_found = max(self.steps, default=0)  # whole or not
        self._damaged: list[int] = []

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self._folder / f"step-{step}", self._ranks)

    def newest_whole(self) -> Checkpoint | None:
        faults: list[str] = []
        while self.steps and (damage := self.at(self.steps[-1]).damage()):
            faults.append(f"The checkpoint {self.at(self.steps[-1]).path} is damaged: {damage}.")
            self._damaged.append(self.steps.pop())
        if faults and not self.steps:
            raise GroupwiseError(f"{' '.join(faults)} There is no other. Restore it, or remove it to start again.")
        if faults:
            warn(f"{' '.join(faults)} The run continues from step {self.steps[-1]} instead.")
        return self.at(self.steps[-1]) if self.steps else None

    def tidy(self) -> None:
        """On the first rank. Removes what a killed save left, and sets damaged checkpoints aside."""
        for leftover in list(self._folder.glob(".*-step-*")):
            rmtree(leftover)
        while self._damaged:
            path = self.at(self._damaged.pop()).path
            remove_folder(aside := path.with_name(f"damaged-{path.name}"))
            path.rename(aside)

    def add(self, step: int, parts: Mapping[str, object]) -> None:
        self.at(step).write(parts)
        self.steps.append(step)

    def keep_only(self, newest: int, best: int | None) -> None:
        for step in [step for step in self.steps[:-newest] if step != best]:
            self.steps.remove(step)
            self._ranks.lead(partial(remove_folder, self.at(step).path))


def best_step(history: Sequence[Mapping[str, float]], among: Sequence[int], metric: str, greater: bool) -> int | None:
    """Of equal ones, the earliest."""

    def merit(metrics: Mapping[str, float]) -> tuple[float, float]:
        # Where rewards are negative, no score is known to be bad enough for a failure, so the fewest come first.
        by_failures = greater and metric == "eval/reward" and metrics[metric] <= 0
        return -metrics.get("eval/failed", 0) * by_failures, metrics[metric] if greater else -metrics[metric]

    scored = [each for each in history if each["step"] in among and not math.isnan(each.get(metric, math.nan))]
    return int(max(scored, key=merit)["step"]) if scored else None
