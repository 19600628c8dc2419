"""What the trainer needs of an agent, a Python function as one, and how its result is read."""

import inspect
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import is_dataclass
from functools import partial
from numbers import Number, Real
from typing import Any, NamedTuple

from groupwise.calling import name_of, own_copy
from groupwise.envs.json_values import as_json
from groupwise.errors import GroupwiseError, quoted
from groupwise.event_loop import Worker
from groupwise.rewards.function import RESERVED_NAMES
from groupwise.types import AgentResult, Prompt, as_scalar, find_column

MODEL = "groupwise"  # without a slash, before which frameworks expect a provider

_ACCESS = ("base_url", "api_key")
_FRAMEWORKS = ("openai", "agents", "langchain", "langgraph", "smolagents")  # whose objects hold more than an answer


class Start(NamedTuple):
    """What an agent is given for one episode."""

    base_url: str
    api_key: str
    prompt: Prompt
    row: dict[str, Any]
    seed: int  # the same within a group


class Running(NamedTuple):
    """An agent in one episode."""

    result: Future
    stop: Callable[[], Future | None]  # ends it, and returns what to wait for until nothing is left of it


class Agent(ABC):
    """Plays episodes through the endpoint, many at a time."""

    name: str

    @property
    @abstractmethod
    def definition(self) -> Any:
        """The code and settings that decide what it does."""

    @abstractmethod
    def start(self, start: Start) -> Running:
        """Starts an episode, without waiting."""

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds its episodes. Blocks may overlap."""
        return nullcontext()

    def names(self, column: str) -> bool:
        """Returns whether it has a parameter for this column."""
        return False

    def reads(self, column: str) -> bool:
        """Returns whether it may be given this column."""
        return True

    def check_row(self, prompt: Prompt, row: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuses a row that it could not be given."""


class FunctionAgent(Agent):
    """A function, plain or async, that gets the arguments which it names. Each episode calls it on its own thread."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, name_of(function)
        fixed = function.keywords if isinstance(function, partial) else {}
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._fixed, self._named = set(fixed), {each.name: each for each in named if each.name not in fixed}
        self._takes_everything = any(each.kind is each.VAR_KEYWORD for each in parameters)
        if isinstance(function, type) or not all(map(self._wants, _ACCESS)):
            raise GroupwiseError(
                f"The agent {self.name} must be a function with the parameters base_url and api_key, which it gives to "
                "its client. Each episode has a key of its own."
            )

    @property
    def definition(self) -> Any:
        return self.function

    def start(self, start: Start) -> Running:
        ours = {"base_url": start.base_url, "api_key": start.api_key, "model": MODEL}  # no column may replace these
        offered = {"seed": start.seed} | _row_with_prompt(start.prompt, start.row)
        offered |= {name: start.row[column] for name in self._named if (column := find_column(start.row, name))}
        arguments = own_copy({name: value for name, value in (offered | ours).items() if self._wants(name)})
        result = (worker := Worker()).submit(partial(worker.call, self.function, **arguments))
        worker.retire()
        return Running(result, worker.cancel)

    def names(self, column: str) -> bool:
        return any(find_column({column: None}, name) for name in self._named)

    def reads(self, column: str) -> bool:
        return self._takes_everything or self.names(column)

    def check_row(self, prompt: Prompt, row: Mapping[str, Any]) -> None:
        offered = dict.fromkeys((*_ACCESS, "model", "seed")) | _row_with_prompt(prompt, row)
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and find_column(offered, name) is None:
                raise GroupwiseError(
                    f"The agent {self.name} needs {name!r}, and {prompt.source} has no such column. "
                    f"It can name {', '.join(offered)}."
                )

    def _wants(self, name: str) -> bool:
        return name in self._named or (self._takes_everything and name not in self._fixed)


def read_result(returned: Any, row: Mapping[str, Any]) -> tuple[str, AgentResult]:
    """Returns the completion in what an agent returned, and the rest of it. Raises ValueError if it is malformed."""
    if not isinstance(returned, Mapping):
        return _text(returned), AgentResult()
    columns = {str(name): value for name, value in returned.items() if name not in ("completion", "reward")}
    for name, value in columns.items():
        column = find_column(row, name)
        if column is not None and str(value) == str(row[column]):  # it only passes the column on
            continue
        if column is not None or name in RESERVED_NAMES:  # as when "answer" would replace the gold answer
            raise ValueError(
                f"the key {quoted(name)}, which would hide the rewards' argument of that name. Its answer goes under "
                "'completion', and other keys need names of their own"
            )
    reward = as_scalar(returned.get("reward"))
    if reward is not None and (not isinstance(reward, Real) or math.isinf(reward)):
        raise ValueError(f"the reward {quoted(reward)}, which must be a finite number or None")
    completion = returned if len(columns) == len(returned) else returned.get("completion")
    own = {name: value for name, value in columns.items() if find_column(row, name) is None}
    return _text(completion), AgentResult(None if reward is None or math.isnan(reward) else float(reward), own)


def _row_with_prompt(prompt: Prompt, row: Mapping[str, Any]) -> dict[str, Any]:
    return ({"prompt": prompt.content} if prompt.content else {}) | {str(name): cell for name, cell in row.items()}


def _text(value: Any) -> str:
    """Returns an answer as text. It refuses what is more likely a mistake, since the rewards would score its repr."""
    if (value := as_scalar(value)) is None or isinstance(value, str | Number):
        return "" if value is None else str(value)
    is_a_reply = type(value).__module__.partition(".")[0].startswith(_FRAMEWORKS)
    with suppress(TypeError):
        if isinstance(value, Mapping | list):
            return json.dumps(value, ensure_ascii=False)
        if not is_a_reply and (is_dataclass(value) or hasattr(value, "model_dump")):
            return json.dumps(as_json(value), ensure_ascii=False)
    raise ValueError(
        f"{quoted(value)}, which is no answer. Return its text, a number, plain JSON, or a dict with 'completion'"
    )
