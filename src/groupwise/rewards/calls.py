"""Records of one call to a reward function and of its result. They can be pickled, to pass between processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from groupwise.calling import own_copy


@dataclass
class Outcome:
    """The result of a reward call, and what it logged. `size` is its number of completions."""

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
    """A reward call that raised, crashed its worker or timed out."""

    how: str | None  # as in "raised KeyError". None if it ran past its time limit
    cause: BaseException | None = None


@dataclass(frozen=True)
class Call:
    """The arguments of one call to a reward function."""

    name: str  # the reward's
    rows: Sequence[int]  # the completions that it scores
    arguments: dict[str, Any]
    loggers: Sequence[str] = ()  # which of log_metric and log_extra it gets

    def made(self, function: Callable[..., Any]) -> Outcome:
        """Calls `function` with these arguments. An async function's result is left for the caller to await."""
        outcome = Outcome(len(self.rows))
        outcome.result = function(**self.arguments, **{name: getattr(outcome, name) for name in self.loggers})
        return outcome
