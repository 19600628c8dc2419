"""One user's reward function: what it asks for, how it is called, and what it may return."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any, TypeVar

from groupwise.calling import own_copy
from groupwise.errors import GroupwiseError
from groupwise.types import Prompt, Rollout, find_column

Pair = tuple[Prompt, Rollout]
Factory = TypeVar("Factory")


def _messages(_: Prompt, rollout: Rollout) -> list[Any]:
    return own_copy(list(rollout.messages)) or [{"role": "assistant", "content": rollout.text}]


def _said(_: Prompt, rollout: Rollout) -> str:
    """Without tool calls, whose arguments would pass for an answer."""
    last = next((each for each in reversed(rollout.messages) if each["role"] == "assistant"), {})
    return last["content"] if "tool_calls" in last else rollout.text


_PER_COMPLETION: dict[str, Callable[[Prompt, Rollout], Any]] = {
    "prompt": lambda prompt, _: own_copy(prompt.content),
    "completion": _said,
    "completion_ids": lambda _, rollout: list(rollout.token_ids),
    "completion_messages": _messages,
    "finish_reason": lambda _, rollout: rollout.finish_reason,
}
_PER_BATCH: dict[str, Callable[[Prompt, Rollout], Any]] = {
    "prompts": _PER_COMPLETION["prompt"],
    "completions": lambda prompt, rollout: (
        rollout.text if isinstance(prompt.content, str) and not rollout.messages else _messages(prompt, rollout)
    ),
    "completion_ids": _PER_COMPLETION["completion_ids"],
    "finish_reasons": _PER_COMPLETION["finish_reason"],
}
_BATCH_EXTRAS = ("trainer_state", "log_metric", "log_extra")
RESERVED_NAMES = frozenset({*_PER_COMPLETION, *_PER_BATCH, *_BATCH_EXTRAS})


class RewardError(GroupwiseError):
    """A reward function raised or hung. Its own exception is the cause."""


def factory(function: Factory) -> Factory:
    """Marks a built-in that makes a reward from its settings."""
    function.makes_a_reward = True  # type: ignore[attr-defined]
    return function


def correctness(function: Factory) -> Factory:
    """Marks a built-in that gives 1 to a right answer, so that evaluation can judge success by it."""
    function.checks_correctness = True  # type: ignore[attr-defined]
    return function


class RewardFunction:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        if getattr(function, "makes_a_reward", False):
            raise GroupwiseError(f"{name} makes a reward from its settings. Pass {name}(...), not {name} itself.")
        parameters = inspect.signature(function).parameters.values()
        if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise GroupwiseError(f"Reward {name!r} is called by keyword. Remove the / from its parameters.")
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._bound = set(function.keywords) if isinstance(function, partial) else set()
        self._named = [each.name for each in named if each.name not in self._bound]
        self._required = {each.name for each in named if each.default is each.empty}
        self._takes_everything = any(each.kind is each.VAR_KEYWORD for each in parameters)

        self.per_completion = "completion" in self._named
        self._fields = _PER_COMPLETION if self.per_completion else _PER_BATCH
        self._offered = [*self._fields, *(() if self.per_completion else _BATCH_EXTRAS)]
        if misplaced := [each for each in self._named if each in RESERVED_NAMES and each not in self._offered]:
            raise GroupwiseError(
                f"Reward {name!r} names {misplaced[0]!r}, but it is called {self._convention}. "
                f"It can name {', '.join(self._offered)} and the data's columns."
            )

    def check_columns(self, prompt: Prompt) -> None:
        for name in self._named:
            if name in self._required and name not in self._offered and find_column(prompt.columns, name) is None:
                raise GroupwiseError(
                    f"Reward {self.name!r} needs {name!r}, and {prompt.source} has no such column. "
                    f"It can name {', '.join([*self._offered, *map(str, prompt.columns)])}."
                )

    @property
    def checks_correctness(self) -> bool:
        return getattr(getattr(self.function, "func", self.function), "checks_correctness", False)

    def names(self, column: str) -> bool:
        """Whether one of its parameters is that column."""
        return any(find_column({column: None}, name) for name in self._named)

    def reads(self, column: str) -> bool:
        return self._takes_everything or self.names(column)

    def calls(self, pairs: Sequence[Pair], extras: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The keyword arguments of each call that scoring `pairs` takes. They are copies, which a reward may change."""
        rows = [self._arguments(prompt, rollout) for prompt, rollout in pairs]
        if self.per_completion:
            return rows
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        return [columns | {name: value for name, value in extras.items() if self._wants(name)}]

    def scores(self, results: list[Any], expected: int) -> list[float | None]:
        """The results of `calls`, checked."""
        if not self.per_completion:
            (returned,) = results
            results = returned.tolist() if hasattr(returned, "tolist") else returned
            if not isinstance(results, list | tuple) or len(results) != expected:
                got = f"{len(results)} values" if isinstance(results, list | tuple) else f"{returned!r:.60}"
                raise GroupwiseError(
                    f"Reward {self.name!r} returned {got} for {expected} completions. It is called "
                    f"{self._convention}, and must return a list with a number or None for each."
                )
        return [self._score(result) for result in results]

    def _arguments(self, prompt: Prompt, rollout: Rollout) -> dict[str, Any]:
        arguments = {str(name): value for name, value in prompt.columns.items() if self._wants(name)}
        for name in self._named:
            if (column := find_column(prompt.columns, name)) is not None:
                arguments[name] = prompt.columns[column]
        return own_copy(arguments) | {
            name: read(prompt, rollout) for name, read in self._fields.items() if self._wants(name)
        }

    def _wants(self, name: str) -> bool:
        return name in self._named or (self._takes_everything and name not in self._bound)

    def _score(self, result: Any) -> float | None:
        value = result.item() if getattr(result, "shape", None) == () else result
        if value is None:
            return None
        if not isinstance(value, Real | Decimal) or math.isinf(value):
            raise GroupwiseError(
                f"Reward {self.name!r} returned {result!r:.60} ({type(result).__name__}) for a completion. "
                "Expected a finite number, or None for 'does not apply'."
            )
        return None if math.isnan(value) else float(value)

    @property
    def _convention(self) -> str:
        if self.per_completion:
            return "once for each completion, since it names 'completion'"
        return "once for the whole batch, since it does not name 'completion'"
