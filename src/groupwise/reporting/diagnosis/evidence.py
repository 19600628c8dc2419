"""A run's metrics as curves, with the simple statistics that tell a change from noise."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from groupwise.types import AGENT

_OF_A_BATCH = (
    "reward",
    "reward_std",
    "completions/clipped_ratio",
    "completions/mean_length",
    "episodes/oversized_replies",
    "episodes/branching_ratio",
)
_SPREAD_OF_A_SET = re.compile(r"(eval/(?:[^/]+/)?)reward_std")
GAP, SURVIVING = "sampling/sampling_logp_difference/mean", "sampling/surviving_weight"


@dataclass(frozen=True, slots=True)
class Curve:
    """One metric's values, with the step of each."""

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, part: slice) -> "Curve":
        return Curve(self.steps[part], self.values[part])

    def between(self, first: float, last: float) -> "Curve":
        return self[np.searchsorted(self.steps, first) : np.searchsorted(self.steps, last, "right")]

    def tails(self, shortest: int) -> Iterator["Curve"]:
        """Yields suffixes of doubling length, up to the whole curve, so that both sudden and slow changes show."""
        while shortest < len(self):
            yield self[-shortest:]
            shortest *= 2
        yield self

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def error(self) -> float:
        """Returns the standard error of the mean. A trend counts as noise too, which errs towards no warning."""
        return float(self.values.std(ddof=1)) / math.sqrt(len(self)) if len(self) > 1 else math.inf

    @property
    def when(self) -> str:
        """Returns the curve's range of steps, as words for a message."""
        first, last = int(self.steps[0]), int(self.steps[-1])
        return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


@dataclass(frozen=True, slots=True)
class Change:
    """The change from the mean of a curve's first third to that of its last, with its standard error."""

    before: float
    after: float
    error: float

    @classmethod
    def of(cls, curve: Curve) -> "Change":
        third = max(len(curve) // 3, 1)
        early, late = curve[:third], curve[-third:]
        return cls(early.mean, late.mean, math.hypot(early.error, late.error))

    @property
    def gain(self) -> float:
        return self.after - self.before

    def rose(self, errors: float) -> bool:
        """Returns whether the gain exceeds `errors` standard errors."""
        return self.gain > errors * self.error


class Evidence:
    """The metric history and settings that the diagnosis rules read. `evidence[name]` is a `Curve`.

    It keeps only what each step measured: not a repeat of its batch's figures, nor a 0 that stands for no value. If
    the recipe comes with run.json's `code_changes`, it forgets the rewards from before each.
    """

    def __init__(self, recipe: Mapping[str, Any], largest_gap: float | None) -> None:
        self.config, self.objective, self.largest_gap = recipe["config"], recipe["objective"], largest_gap
        self.step, self.stored = 0, bool(recipe.get("conversations"))
        self.first_step = 0  # the one before its first: the parent's, in a continued run
        self._code_changes = {each["step"]: each["changed"] for each in recipe.get("code_changes", ())}
        self.last_change: tuple[int, list[str]] | None = None  # the step after which code changed, and whose
        self._tokens: float | None = None
        weights = self.objective["reward_weights"] or [1] * len(recipe["rewards"])
        self.rewards = [name for name, weight in zip(recipe["rewards"], weights, strict=False) if weight]
        if recipe.get("agent") and len(self.rewards) > 1:  # it may give no reward of its own
            self.rewards = [name for name in self.rewards if name != AGENT]
        self.has_a_teacher = bool(self.objective.get("teacher_coef"))
        self.only_logs_rewards = self.objective.get("advantage_estimator") == "none"
        self._of_a_batch = [*_OF_A_BATCH, *(f"rewards/{name}/{x}" for name in self.rewards for x in ("mean", "std"))]
        if self.stored:  # its rewards and lengths are the data's, and say nothing of the policy
            self._of_a_batch = []
        self._columns: dict[str, tuple[array, array]] = defaultdict(lambda: (array("d"), array("d")))

    def add(self, metrics: Mapping[str, Any]) -> None:
        if not self.step:
            self.first_step = int(metrics["step"]) - 1
        if self.step in self._code_changes:
            self.last_change = self.step, self._code_changes[self.step]
            for name in [name for name in self._columns if name.startswith(("reward", "eval/"))]:
                del self._columns[name]
        self.step = int(metrics["step"])
        for name, value in self._measured(metrics):
            if value is not None and math.isfinite(value):
                steps, values = self._columns[name]
                steps.append(self.step)
                values.append(value)
        self._tokens = metrics.get("num_tokens")

    @property
    def steps_taken(self) -> int:
        return self.step - self.first_step

    def __getitem__(self, name: str) -> Curve:
        return Curve(*map(np.array, self._columns[name]))

    def batches(self, groups: int) -> int:
        """Returns how many batches hold `groups` groups. Groups, not completions, are the independent samples."""
        return math.ceil(groups / self.config["prompts_per_batch"])

    def is_enough(self, curve: Curve, groups: int) -> bool:
        """Returns whether the curve covers `groups` groups, or the run has ended and will bring no more evidence."""
        return len(curve) >= self.batches(groups) or (len(curve) > 0 and self.step == self.config["steps"])

    def _measured(self, metrics: Mapping[str, Any]) -> Iterator[tuple[str, float | None]]:
        config, get = self.config, metrics.get
        yield from ((name, get(name)) for name in ("nll", "teacher_divergence"))
        if self._begins_a_batch(metrics):
            yield from ((name, get(name)) for name in self._of_a_batch)
            if "reward" in metrics:
                yield "scored", _is_finite(metrics["reward"])
            if _is_finite(get("reward")):  # unscored groups count as tied, and have a warning of their own
                left = get("groups/left_tied")
                yield "tied", get("frac_reward_zero_std") if left is None else left / config["prompts_per_batch"]
        elif get("entropy"):
            yield "pg_clipfrac", get("pg_clipfrac")
        if get("entropy"):  # 0 when no token was scored
            yield from ((name, get(name)) for name in ("entropy", SURVIVING))
            if config.get("max_staleness") or not get("sampling/staleness/max"):  # a loop may replay old rollouts
                yield GAP, get(GAP)
        if (gradient := get("grad_norm", 0)) != 0:
            yield "finite", _is_finite(gradient)
            if _is_finite(gradient) and self.step > config["warmup_steps"]:
                yield "weight_change", get("weight_change")
        if "eval/reward" in metrics:
            yield from _held_out(metrics)

    def _begins_a_batch(self, metrics: Mapping[str, Any]) -> bool:
        """Returns whether the step drew a new batch. A continued run may begin one at any step, so tokens decide."""
        steps = self.config["steps_per_generation"] * self.config["num_iterations"]
        if steps > 1 and "num_tokens" in metrics:
            return bool(metrics["num_tokens"] != self._tokens)
        return bool((self.steps_taken - 1) % steps == 0)


def _held_out(metrics: Mapping[str, Any]) -> Iterator[tuple[str, float | None]]:
    """Yields an evaluation's reward, spread and size. For named sets, they give the error of the sets' mean."""
    yield "eval/reward", metrics["eval/reward"]
    prefixes = [match[1] for name in metrics if (match := _SPREAD_OF_A_SET.fullmatch(name))]
    sets = [(metrics[f"{p}reward_std"], metrics.get(f"{p}rows", metrics.get(f"{p}prompts"))) for p in prefixes]
    if sets and all(_is_finite(spread) and rows for spread, rows in sets):
        total = sum(rows for _, rows in sets)
        yield "eval/reward_std", math.sqrt(total * sum(spread**2 / rows for spread, rows in sets)) / len(sets)
        yield "eval/rows", total


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def uses_vllm(config: Mapping[str, Any]) -> bool:
    """Returns whether a stored config is that of a run that samples on vLLM."""
    return config["engine"] == "vllm" if config.get("engine") else bool(config.get("vllm_server_base_url"))
