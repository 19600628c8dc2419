"""Wraps a user's environment, and checks that it follows the `reset`/`step` protocol of docs/agents.md."""

import inspect
import math
from collections.abc import Callable, Collection
from numbers import Real
from typing import Any, NamedTuple

from groupwise.calling import own_copy
from groupwise.errors import GroupwiseError, quoted, warn
from groupwise.event_loop import Worker
from groupwise.types import Prompt, find_column

_HOW_TO_LIST = (
    "They must be known before it is made, so give its class a list `tools` of its methods' exact names, and pass that "
    "class, or a functools.partial of it."
)


class Outcome(NamedTuple):
    """The result of an environment's `step`."""

    observation: str
    reward: float | None
    done: bool


class Environment:
    """One instance of a user's environment, whose results are checked. Create and use it only in `worker`'s jobs."""

    def __init__(self, factory: Callable[[], Any], worker: Worker, tools: Collection[str] = ()) -> None:
        self.instance, self._call = factory(), worker.call
        self.takes_steps = callable(getattr(self.instance, "step", None))
        is_hidden = not tools and bool(_methods_among(self.instance))
        if not callable(getattr(self.instance, "reset", None)) or not (self.takes_steps or tools):
            instead = f" In place of step it can offer tools. {_HOW_TO_LIST}" * hasattr(self.instance, "tools")
            raise GroupwiseError(
                f"An environment needs reset and step methods, and {self.instance!r:.60} lacks one.{instead}"
            )
        if is_hidden:
            warn(f"The environment's tools are not offered to the model. {_HOW_TO_LIST}", on_any_rank=True)

    def reset(self, prompt: Prompt, seed: int) -> str | None:
        """Calls the environment's `reset`, and returns its first observation, if any.

        `reset` gets the arguments that its signature names, out of the row's columns, `prompt` and `seed`. A column
        called `prompt` or `seed` takes precedence.
        """
        offered = own_copy({"seed": seed, "prompt": prompt.content, **prompt.columns})
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.instance.reset).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments = {str(key): value for key, value in offered.items()} | arguments
            elif (column := find_column(prompt.columns, name) or name) in offered:
                arguments[name] = offered[column]
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
                raise GroupwiseError(
                    f"The environment's reset needs {name!r}, and {prompt.source} has no such column. "
                    f"It can name {', '.join(map(str, offered))}."
                )
        observation = self._call(self.instance.reset, **arguments)
        if not isinstance(observation, str | None):
            raise GroupwiseError(f"The environment's reset must return text or None, not {observation!r:.60}.")
        return observation

    def step(self, action: str) -> Outcome:
        """Passes the model's text to the environment's `step`. A malformed result raises `ProtocolError`."""
        match result := self._call(self.instance.step, action):
            case (str() | None as observation, reward, done) if (
                _is_reward(reward) and _is_flag(done) and (observation is not None or done)
            ):
                return Outcome(
                    observation or "", None if reward is None or math.isnan(reward) else float(reward), bool(done)
                )
        raise ProtocolError(
            "The environment's step must return (observation, reward, done): text (or None, once done), a finite "
            f"number or None, and a bool. It returned {result!r:.80}."
        )

    def close(self) -> None:
        if callable(close := getattr(self.instance, "close", None)):
            self._call(close)


class ProtocolError(GroupwiseError):
    """The error for an environment that breaks the protocol. No episode could avoid it, so it ends the run."""

    culprits = ("environment",)


def listed_tools(factory: Any) -> dict[str, Callable[..., Any]]:
    """Returns, by name, the methods that an environment's class lists in `tools`, as names or as themselves."""
    kind = getattr(factory, "func", factory)
    if not isinstance(kind, type) or not (methods := _methods_among(kind)):
        return {}
    if len(methods) < len(listed := set(kind.tools)):  # type: ignore[attr-defined]
        stray = next(each for each in listed if getattr(each, "__name__", each) not in methods)
        raise GroupwiseError(f"{kind.__name__}.tools lists {quoted(stray)}, which is not one of its methods.")
    return methods


def _methods_among(owner: Any) -> dict[str, Callable[..., Any]]:
    listed = getattr(owner, "tools", None)
    names = (getattr(each, "__name__", each) for each in (listed if isinstance(listed, list | tuple) else ()))
    return {name: method for name in names if isinstance(name, str) and callable(method := getattr(owner, name, None))}


def reset_takes_column(factory: Any, column: str) -> bool:
    """Returns whether the environment's `reset` is known to have a parameter for that column."""
    return any(find_column({column: None}, each.name) for each in _reset_parameters(factory) or ())


def may_read_seed(factory: Any) -> bool:
    """Returns whether the environment's `reset` takes `seed` or `**kwargs`, or has an unknown signature."""
    parameters = _reset_parameters(factory)
    return parameters is None or any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)


def _reset_parameters(factory: Any) -> list[inspect.Parameter] | None:
    """Returns the parameters of the environment's `reset`, or None if only an instance would show them."""
    reset = getattr(getattr(factory, "func", factory), "reset", None)
    return list(inspect.signature(reset).parameters.values()) if callable(reset) else None


def _is_flag(value: Any) -> bool:
    """Returns whether the value is a bool. If any truth value counted, (observation, done, reward) would pass."""
    return isinstance(value.tolist() if hasattr(value, "tolist") else value, bool)


def _is_reward(value: Any) -> bool:
    return value is None or (isinstance(value, Real) and not math.isinf(value))
