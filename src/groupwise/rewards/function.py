"""Adapts one reward function: finds its arguments from its signature, builds its calls and validates its results."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from functools import partial, wraps
from itertools import chain, groupby
from numbers import Real
from typing import Any, NamedTuple, TypeVar, cast

from groupwise.calling import own_copy
from groupwise.errors import GroupwiseError
from groupwise.rewards.calls import Call, Outcome
from groupwise.rewards.gold import worth_trying
from groupwise.types import MISSING, Prompt, Rollout, as_scalar, cells_of, find_column, find_field

Pair = tuple[Prompt, Rollout]
Factory = TypeVar("Factory", bound=Callable[..., Any])


def _messages(_: Prompt, rollout: Rollout) -> list[Any]:
    said = () if rollout.agent_failed else rollout.messages
    return own_copy(list(said)) or [{"role": "assistant", "content": rollout.text}]


def _as_in_trl(prompt: Prompt, rollout: Rollout) -> Any:
    """Returns a batch reward's completion: text for a plain prompt, and otherwise messages."""
    if rollout.result is not None:
        return rollout.text if isinstance(prompt.content, str) else [{"role": "assistant", "content": rollout.text}]
    return rollout.text if isinstance(prompt.content, str) and not rollout.messages else _messages(prompt, rollout)


def _said(_: Prompt, rollout: Rollout) -> str:
    """Returns the completion's text without tool calls, whose arguments could be mistaken for an answer."""
    last = next((each for each in reversed(rollout.messages) if each["role"] == "assistant"), {})
    return last["content"] if "tool_calls" in last and rollout.result is None else rollout.text


_PER_COMPLETION: dict[str, Callable[[Prompt, Rollout], Any]] = {
    "prompt": lambda prompt, _: own_copy(prompt.content),
    "completion": _said,
    "completion_ids": lambda _, rollout: list(rollout.token_ids),
    "completion_messages": _messages,
    "finish_reason": lambda _, rollout: rollout.finish_reason,
}
_PER_BATCH: dict[str, Callable[[Prompt, Rollout], Any]] = {
    "prompts": _PER_COMPLETION["prompt"],
    "completions": _as_in_trl,
    "completion_ids": _PER_COMPLETION["completion_ids"],
    "finish_reasons": _PER_COMPLETION["finish_reason"],
}
_PER_GROUP: dict[str, Callable[[Prompt, Rollout], Any]] = {
    "prompt": _PER_COMPLETION["prompt"],
    "completions": _said,
    "completion_ids": _PER_COMPLETION["completion_ids"],
    "completion_messages": _messages,
    "finish_reasons": _PER_COMPLETION["finish_reason"],
}
EPISODE = "episode"  # a column of this name comes first, so it is not reserved
_BATCH_EXTRAS = ("trainer_state", "log_metric", "log_extra")
# verl's compute_score names the completion solution_str, and finds its gold answer inside another column.
_VERL_COMPLETION, _VERL_GOLD, _VERL_GOLD_HOME = "solution_str", "ground_truth", "reward_model"
_VERL_GOLD_FIELD = f"{_VERL_GOLD_HOME}.{_VERL_GOLD}"
RESERVED_NAMES = frozenset({*_PER_COMPLETION, *_PER_BATCH, *_BATCH_EXTRAS})


class RewardError(GroupwiseError):
    """The error for a reward function that raised or timed out. Its own exception, if any, is the cause."""


class MadeBy(NamedTuple):
    """The built-in factory that made a reward, and the settings that were not its defaults."""

    name: str
    settings: dict[str, Any]


def factory(function: Factory) -> Factory:
    """Marks a built-in as a factory: a function that takes settings and returns a reward, which gets `made_by`."""

    @wraps(function)
    def make(*arguments: Any, **keywords: Any) -> Any:
        reward, signature = function(*arguments, **keywords), inspect.signature(function)
        given = signature.bind(*arguments, **keywords).arguments
        reward.made_by = MadeBy(
            function.__name__, {k: v for k, v in given.items() if v != signature.parameters[k].default}
        )
        return reward

    make.makes_a_reward = True  # type: ignore[attr-defined]
    return cast(Factory, make)


def correctness(check_row: Callable[..., object] = lambda **_: None) -> Callable[[Factory], Factory]:
    """Marks a built-in that gives 1 to a right answer, so that evaluation can judge success by it.

    `check_row` gets each row's `answer` and `choices` at the start, and refuses a gold answer that cannot be read.
    """

    def marked(function: Factory) -> Factory:
        function.check_row = check_row  # type: ignore[attr-defined]
        return function

    return marked


class RewardFunction:
    """A reward function and its calling convention: once per completion, per group, or per batch as in TRL."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        if getattr(function, "makes_a_reward", False):
            raise GroupwiseError(f"{name} makes a reward from its settings. Pass {name}(...), not {name} itself.")
        parameters = inspect.signature(function).parameters.values()
        if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise GroupwiseError(f"Reward {name!r} is called by keyword. Remove the / from its parameters.")
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._bound = function.keywords if isinstance(function, partial) else {}
        self._named = [each.name for each in named if each.name not in self._bound]
        self._required = {each.name for each in named if each.default is each.empty}
        self._takes_everything = any(each.kind is each.VAR_KEYWORD for each in parameters)

        self._is_verls = _VERL_COMPLETION in self._named and not {"completion", "completions"} & set(self._named)
        self.per_completion = "completion" in self._named or self._is_verls
        self.per_group = not self.per_completion and {"prompt", "completions"} <= set(self._named)
        self._fields = dict(_PER_COMPLETION if self.per_completion else _PER_GROUP if self.per_group else _PER_BATCH)
        self._fields |= {_VERL_COMPLETION: _said} if self._is_verls else {}
        if "think_prefilled" in self._named:
            self._fields["think_prefilled"] = lambda prompt, _: prompt.think_prefilled
        self._offered = [*self._fields, *(["log_metric"] if self.per_completion else _BATCH_EXTRAS)]
        if misplaced := [each for each in self._named if each in RESERVED_NAMES and each not in self._offered]:
            raise GroupwiseError(
                f"Reward {name!r} names {misplaced[0]!r}, but it is called {self._convention}. "
                f"It can name {', '.join(self._offered)} and the data's columns."
            )

    @property
    def checks_correctness(self) -> bool:
        return hasattr(self._inner, "check_row")

    @property
    def concurrency(self) -> int | None:
        """Returns the function's own limit on concurrent async calls, or None."""
        return getattr(self._inner, "concurrency", None)

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self._inner, type(self._inner).__call__)))

    @property
    def names_the_step(self) -> bool:
        return not self.per_completion and self._wants("trainer_state")

    @property
    def names_the_episode(self) -> bool:
        return EPISODE in self._named

    @property
    def can_run_in_a_worker(self) -> bool:
        return not self.is_async and not getattr(self._inner, "holds_a_model", False)

    def names(self, column: str) -> bool:
        """Returns whether the function has a parameter for this column."""
        names = [*self._named, *[_VERL_GOLD_HOME] * bool(self._verls_gold)]
        return any(find_column({column: None}, name) for name in names)

    def reads(self, column: str) -> bool:
        """Returns whether the function may read this column, by name or through **kwargs."""
        return self._takes_everything or self.names(column) or (self.checks_correctness and column == "choices")

    def check_columns(self, prompt: Prompt, others: Collection[str] = (), but: str = "") -> None:
        """Refuses a row that lacks a column which the function needs, and that is not among the `others` it gets."""
        if (name := self._lacking(prompt, others)) is not None:
            raise GroupwiseError(
                f"Reward {self.name!r} needs {name!r}, and {prompt.source} has no such column{but}. "
                f"It can name {', '.join([*self._offered, *map(str, prompt.columns), *others])}."
            )

    def can_be_tried(self, prompt: Prompt, rollout: Rollout) -> bool:
        """Returns False if it may read an episode's state or the keys that an agent returns."""
        if rollout.result is not None:
            return not self._takes_everything and self._lacking(prompt, ()) is None
        return not (rollout.episode and self.names_the_episode and EPISODE not in self._columns(prompt))

    def _can_score(self, prompt: Prompt, rollout: Rollout, returned: Collection[str]) -> bool:
        """Returns False for a failed agent's episode if it names a key that only the others have `returned`."""
        if rollout.agent_failed and any(name in returned for name in self._named):
            return False
        if rollout.result is None or self._lacking(prompt, rollout.result.columns) is None:
            return True
        if not rollout.failed:
            self.check_columns(prompt, rollout.result.columns, ", nor did the agent return that key")
        return False

    def check_answers(self, rows: Sequence[Mapping[str, Any]], label: Callable[[int], str]) -> None:
        """Refuses a gold answer that a built-in cannot read. The rows have the same columns."""
        if not self.checks_correctness:
            return

        def cells(name: str, *fields: str) -> list[Any]:
            field = next((each for each in (name, *fields) if find_field(rows[0], each) is not MISSING), None)
            return [self._bound.get(name)] * len(rows) if name in self._bound or not field else cells_of(rows, field)

        answers, choices = cells("answer", _VERL_GOLD_FIELD), cells("choices")
        for place in worth_trying(answers) if set(map(type, choices)) == {type(None)} else range(len(rows)):
            try:
                if answers[place] is MISSING:
                    raise GroupwiseError(f"It has no {_VERL_GOLD_FIELD}. Add one, or remove the row.")
                self._inner.check_row(answer=answers[place], choices=choices[place])
            except GroupwiseError as error:
                raise GroupwiseError(f"{label(place)}, for the reward {self.name!r}: {error}") from error

    def calls(self, pairs: Sequence[Pair], state: Any, rows: Sequence[int] | None = None) -> list[Call]:
        """Builds the calls that score these `rows` of `pairs`.

        The arguments are copies, so a reward may change them.
        """
        rows = range(len(pairs)) if rows is None else rows
        failing = {id(pairs[row][0]): set[str]() for row in rows if pairs[row][1].agent_failed}
        for prompt, rollout in pairs if failing else ():
            failing.get(id(prompt), set()).update(rollout.result.columns if rollout.result else ())
        if not (rows := [row for row in rows if self._can_score(*pairs[row], failing.get(id(pairs[row][0]), ()))]):
            return []
        arguments = [self._arguments(*pairs[row]) for row in rows]
        if self.per_completion:
            loggers = ["log_metric"] * ("log_metric" in self._named)
            return [Call(self.name, [row], each, loggers) for row, each in zip(rows, arguments, strict=True)]
        if not self.per_group:
            return [self._batch_call(rows, arguments, state)]
        by_row, calls = dict(zip(rows, arguments, strict=True)), []
        for own in ([*group] for _, group in groupby(rows, lambda row: id(pairs[row][0]))):
            once = {"prompt", "think_prefilled", *self._columns(pairs[own[0]][0])}  # the row's own values
            calls.append(self._batch_call(own, [by_row[row] for row in own], state, once))
        return calls

    def scores(self, outcome: Outcome) -> list[float | None]:
        """Validates a call's result and returns its scores.

        A dict's keys other than `score` are logged to `outcome`.
        """
        returned = outcome.result
        results = [returned] if self.per_completion else _as_list(returned)
        if not isinstance(results, list | tuple) or len(results) != outcome.size:
            got = f"{len(results)} values" if isinstance(results, list | tuple) else f"{returned!r:.60}"
            raise GroupwiseError(
                f"Reward {self.name!r} returned {got} for {outcome.size} completions. It is called "
                f"{self._convention}, and must return a list with a number or None for each."
            ).caused_by(f"reward {self.name}")
        records = [each if isinstance(each, Mapping) and "score" in each else {"score": each} for each in results]
        for key in dict.fromkeys(key for record in records for key in record if key != "score"):
            values = [as_scalar(record.get(key)) for record in records]
            outcome.extras[f"{self.name}/{key}"] = own_copy(values)
            outcome.metrics += [
                (f"rewards/{self.name}/{key}", float(v)) for v in values if isinstance(v, Real) and v == v
            ]
        return [self._score(record["score"]) for record in records]

    def _lacking(self, prompt: Prompt, others: Collection[str]) -> str | None:
        known = {*self._offered, *self._columns(prompt), *others}
        return next((name for name in self._named if name in self._required and name not in known), None)

    def _batch_call(
        self, rows: Sequence[int], arguments: Sequence[Mapping[str, Any]], state: Any, once: Collection[str] = ()
    ) -> Call:
        columns = {name: [each.get(name) for each in arguments] for name in dict.fromkeys(chain(*arguments))}
        columns |= {name: each for name, each in arguments[0].items() if name in once}
        columns |= {"trainer_state": state} if self._wants("trainer_state") else {}
        return Call(self.name, rows, columns, list(filter(self._wants, ("log_metric", "log_extra"))))

    def _arguments(self, prompt: Prompt, rollout: Rollout) -> dict[str, Any]:
        fields = {name: read(prompt, rollout) for name, read in self._fields.items() if self._wants(name)}
        returned = {k: v for k, v in rollout.result.columns.items() if self._wants(k)} if rollout.result else {}
        episode = {EPISODE: rollout.episode} if rollout.episode and self.names_the_episode else {}
        return episode | own_copy(returned | self._columns(prompt)) | fields

    def _columns(self, prompt: Prompt) -> dict[str, Any]:
        columns = {str(name): value for name, value in prompt.columns.items() if self._wants(name)}
        for name in self._named:
            if (column := find_column(prompt.columns, name)) is not None:
                columns[name] = prompt.columns[column]
        if self._verls_gold and (gold := find_field(prompt.columns, _VERL_GOLD_FIELD)) is not MISSING:
            columns.setdefault(self._verls_gold, gold)
        if self._is_verls and "extra_info" in self._named:
            columns.setdefault("extra_info", {})
        return columns

    @property
    def _verls_gold(self) -> str | None:
        """Returns the name of the parameter that takes the gold answer of a row in verl's layout, or None."""
        names = (_VERL_GOLD, *["answer"] * self.checks_correctness)
        return next((name for name in names if name in self._named), None)

    @property
    def _inner(self) -> Any:
        return self.function.func if isinstance(self.function, partial) else self.function

    def _wants(self, name: str) -> bool:
        return name in self._named or (self._takes_everything and name not in self._bound)

    def _score(self, result: Any) -> float | None:
        value = as_scalar(result)
        if value is None:
            return None
        if not isinstance(value, Real | Decimal) or math.isinf(value):
            raise GroupwiseError(
                f"Reward {self.name!r} returned {result!r:.60} ({type(result).__name__}) for a completion. "
                "Expected a finite number, None for 'does not apply', or a dict with one of these as its 'score'."
            ).caused_by(f"reward {self.name}")
        return None if math.isnan(value) else float(value)

    @property
    def _convention(self) -> str:
        if self.per_completion:
            return "once for each completion, since it names 'completion'"
        if self.per_group:
            return "once for each group, since it names 'prompt' and 'completions'"
        return "once for the whole batch, since it does not name 'completion'"


def _as_list(returned: Any) -> Any:
    """Converts a batch result to a list with one entry per completion. A dict of lists becomes a list of dicts."""
    if isinstance(returned, Mapping) and isinstance(scores := _as_list(returned.get("score")), list | tuple):
        columns = {key: _as_list(values) for key, values in returned.items()}
        lists = {
            k: v if isinstance(v, list | tuple) and len(v) == len(scores) else [v] * len(scores)
            for k, v in columns.items()
        }
        return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    return returned.tolist() if hasattr(returned, "tolist") else returned
