"""One call of a reward function and what comes of it, in a form that can pass between processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from groupwise.calling import own_copy


@dataclass
class Outcome:
    """What a call returned and logged. `size` is its number of completions."""

    size: int
    result: Any = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: Any) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != self.size:
            raise ValueError(f"log_extra got {len(values)} values for {self.size} completions")
        self.extras[column] = own_copy(list(values))


class Failure(NamedTuple):
    how: str | None  # as in "raised KeyError". None if it ran past its time limit
    cause: BaseException | None = None


@dataclass(frozen=True)
class Call:
    name: str  # the reward's
    rows: Sequence[int]  # the completions that it scores
    arguments: dict[str, Any]
    loggers: Sequence[str] = ()  # which of log_metric and log_extra it gets

    def made(self, function: Callable[..., Any]) -> Outcome:
        """The result of an async function is still to be awaited."""
        outcome = Outcome(len(self.rows))
        outcome.result = function(**self.arguments, **{name: getattr(outcome, name) for name in self.loggers})
        return outcome
