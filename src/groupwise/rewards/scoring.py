"""Runs all reward functions on some groups."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from groupwise.calling import PROGRESS, described, name_of, on_the_event_loop, own_copy
from groupwise.errors import GroupwiseError, warn
from groupwise.rewards.function import RESERVED_NAMES, RewardError, RewardFunction
from groupwise.rewards.limits import Overdue, call_within
from groupwise.types import ENVIRONMENT, Group, Prompt, Rollout, Scores

_CANCELLING_SECONDS = 5


@dataclass(frozen=True, slots=True)
class TrainerState:
    global_step: int
    max_steps: int


class _Failed(NamedTuple):
    how: str


class Scorer:
    def __init__(
        self,
        rewards: Callable[..., Any] | Sequence[Callable[..., Any]],
        *,
        environment: bool = False,
        on_error: str = "stop",
        timeout: float | None = None,
    ) -> None:
        functions: list[Any] = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        if not all(map(callable, functions)):
            raise GroupwiseError(f"rewards must be a function or a list of functions, not {rewards!r:.80}.")
        self._environment, self._on_error, self.timeout = environment, on_error, timeout
        self._rewards: list[RewardFunction] = []
        for function in functions:
            name = stem = name_of(function)
            copies = 1
            while name in self.names:  # two lambdas must not share a metric
                copies += 1
                name = f"{stem}_{copies}"
            self._rewards.append(RewardFunction(function, name))

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self._rewards] + [ENVIRONMENT] * self._environment

    @property
    def correctness_names(self) -> list[str]:
        """Of the built-in rewards that check an answer."""
        return [reward.name for reward in self._rewards if reward.checks_correctness]

    def names_column(self, column: str) -> bool:
        return any(reward.names(column) for reward in self._rewards)

    def reads(self, column: str) -> bool:
        """Whether a reward or the environment may get that column."""
        return self._environment or any(reward.reads(column) for reward in self._rewards)

    def check_columns(self, prompt: Prompt) -> None:
        if hidden := sorted(RESERVED_NAMES.intersection(prompt.columns)):
            raise GroupwiseError(
                f"{prompt.source} has a column {hidden[0]!r}, which hides the reward argument of that name. Rename it."
            )
        for reward in self._rewards:
            reward.check_columns(prompt)

    def __call__(self, groups: Sequence[Group], state: TrainerState) -> Scores:
        pairs = [(group.prompt, rollout) for group in groups for rollout in group.rollouts]
        logged: defaultdict[str, list[float]] = defaultdict(list)
        columns: dict[str, list[Any]] = {}

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != len(pairs):
                raise ValueError(f"log_extra got {len(values)} values for {len(pairs)} completions")
            columns[column] = own_copy(list(values))

        extras = {
            "trainer_state": state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: logged[name].append(float(value)),
        }
        # Plain functions run here, on the caller's thread, where signals work. Async ones then run together.
        results = [[self._call(reward, each) for each in reward.calls(pairs, extras)] for reward in self._rewards]
        if any(inspect.isawaitable(result) for row in results for result in row):
            awaiting = on_the_event_loop(self._awaited(results))
            try:
                results = awaiting.result(self.timeout and self.timeout + _CANCELLING_SECONDS)
            except TimeoutError:  # nothing async can run any more, so no policy lets the run go on
                raise RewardError(
                    f"An async reward blocked the event loop past reward_timeout={self.timeout:g} seconds. Await its "
                    "slow call, or make it a plain function."
                ) from None
            finally:
                awaiting.cancel()
        by_reward, failed = self._checked(results, [rollout for _, rollout in pairs])
        first_error = next((each.how for row in results for each in row if isinstance(each, _Failed)), None)
        return Scores(by_reward, columns, {name: fmean(values) for name, values in logged.items()}, failed, first_error)

    def _checked(self, results: list[list[Any]], rollouts: list[Rollout]) -> tuple[dict[str, list[float | None]], int]:
        """A rollout with a failure loses all its scores: the rest of its sum would pass for a low reward."""
        by_reward: dict[str, list[float | None]] = {}
        failed: set[int] = set()
        for reward, returned in zip(self._rewards, results, strict=True):
            failures = {row: result for row, result in enumerate(returned) if isinstance(result, _Failed)}
            if failures:
                warn(
                    f"{next(iter(failures.values())).how}. Such completions are left unscored, and rewards/failed "
                    "counts them.",
                    on_any_rank=True,
                )
                failed.update(failures if reward.per_completion else range(len(rollouts)))
                blank = None if reward.per_completion else [None] * len(rollouts)
                returned = [blank if row in failures else result for row, result in enumerate(returned)]
            by_reward[reward.name] = reward.scores(returned, len(rollouts))
        if self._environment:
            by_reward[ENVIRONMENT] = [rollout.environment_reward for rollout in rollouts]
        for row in failed | {row for row, rollout in enumerate(rollouts) if rollout.failed}:
            for scores in by_reward.values():
                scores[row] = None
        return by_reward, len(failed)

    def _call(self, reward: RewardFunction, arguments: dict[str, Any]) -> Any:
        try:
            return call_within(self.timeout, partial(reward.function, **arguments))
        except (Exception, Overdue, SystemExit) as error:
            return self._failed(reward, error)
        finally:
            PROGRESS.made()

    async def _awaited(self, results: list[list[Any]]) -> list[list[Any]]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    [group.create_task(self._finish(reward, result)) for result in row]
                    for reward, row in zip(self._rewards, results, strict=True)
                ]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__
        return [[task.result() for task in row] for row in tasks]

    async def _finish(self, reward: RewardFunction, result: Any) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            return self._failed(reward, Overdue() if limit.expired() else error)

    def _failed(self, reward: RewardFunction, error: BaseException) -> _Failed:
        if isinstance(error, Overdue):
            how, fix = f"did not return within reward_timeout={self.timeout:g} seconds", "Raise that"
        else:
            how, fix = f"raised {described(error)}", "It must score any text that a model can write, or return None"
        if self._on_error == "stop":
            raise RewardError(
                f"Reward {reward.name!r} {how}. {fix}. To go on without such scores, set on_reward_error to 'unscored'."
            ) from error
        return _Failed(f"Reward {reward.name!r} {how}")
