"""Runs all reward functions on some groups."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from threading import Thread
from traceback import extract_tb
from typing import Any

from groupwise.errors import GroupwiseError
from groupwise.rewards.function import RESERVED_NAMES, RewardError, RewardFunction
from groupwise.types import Group, Prompt, Scores


@dataclass(frozen=True, slots=True)
class TrainerState:
    global_step: int
    max_steps: int


class Scorer:
    def __init__(self, rewards: Callable[..., Any] | Sequence[Callable[..., Any]]) -> None:
        functions: list[Any] = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        if not functions or not all(map(callable, functions)):
            raise GroupwiseError(f"rewards must be a function or a list of at least one, not {rewards!r:.80}.")
        self.names: list[str] = []
        for function in functions:
            name = stem = _name(function)
            copies = 1
            while name in self.names:  # two lambdas must not share a metric
                copies += 1
                name = f"{stem}_{copies}"
            self.names.append(name)
        self._rewards = [RewardFunction(function, name) for function, name in zip(functions, self.names, strict=True)]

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
            columns[column] = list(values)

        extras = {
            "trainer_state": state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: logged[name].append(float(value)),
        }
        # Plain functions run here, on the caller's thread, where signals work. Async ones then run together.
        results = [[_call(reward, arguments) for arguments in reward.calls(pairs, extras)] for reward in self._rewards]
        if any(inspect.isawaitable(result) for row in results for result in row):
            results = asyncio.run_coroutine_threadsafe(self._awaited(results), _event_loop()).result()
        by_reward = {
            reward.name: reward.scores(row, len(pairs)) for reward, row in zip(self._rewards, results, strict=True)
        }
        return Scores(by_reward, columns, {name: fmean(values) for name, values in logged.items()})

    async def _awaited(self, results: list[list[Any]]) -> list[list[Any]]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    [group.create_task(_finish(reward, result)) for result in row]
                    for reward, row in zip(self._rewards, results, strict=True)
                ]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__
        return [[task.result() for task in row] for row in tasks]


def _call(reward: RewardFunction, arguments: dict[str, Any]) -> Any:
    try:
        return reward.function(**arguments)
    except Exception as error:
        raise _failure(reward, error) from error


async def _finish(reward: RewardFunction, result: Awaitable[Any] | Any) -> Any:
    try:
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        raise _failure(reward, error) from error


def _failure(reward: RewardFunction, error: Exception) -> RewardError:
    frame = extract_tb(error.__traceback__)[:2][-1]  # the function's own line, under our call
    return RewardError(
        f"Reward {reward.name!r} raised {type(error).__name__}: {error} ({Path(frame.filename).name}, line "
        f"{frame.lineno}). It must score any text that a model can write, or return None."
    )


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, since async clients bind to theirs; on its own thread, since a notebook has one."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="groupwise-rewards", daemon=True).start()
    return loop


def _name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")
