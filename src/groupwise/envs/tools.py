"""Python functions as tools: builds their JSON schemas, runs the model's calls and turns the results into text."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import getattr_static
from typing import Any, NamedTuple, get_type_hints

from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

from groupwise.calling import described, name_of, own_copy
from groupwise.envs.environment import listed_tools
from groupwise.errors import GroupwiseError
from groupwise.event_loop import Worker
from groupwise.redaction import redacted
from groupwise.types import Episode, ToolOutcome


class EndEpisode(Exception):
    """An exception that a tool raises to end its episode. The argument, if any, is recorded as the tool's result."""


class ToolResult(NamedTuple):
    """The result of one tool call. `text` is what the model is shown."""

    text: str
    failed: bool = False
    ends_episode: bool = False
    outcomes: tuple[ToolOutcome, ...] = ()


class _Parameters(NamedTuple):
    """A tool's parameters: those that the model sets, those that get the episode, and the type hints of all."""

    signature: inspect.Signature
    for_the_episode: list[str]
    hints: dict[str, Any]

    @classmethod
    def of(cls, name: str, function: Callable[..., Any], takes_self: bool) -> "_Parameters":
        fixed, inner = (function.keywords, function.func) if isinstance(function, partial) else ({}, function)
        try:
            hints = get_type_hints(inner if inspect.isroutine(inner) else type(inner).__call__)
        except Exception as error:
            raise _no_schema(name, error) from error
        free = [each for each in inspect.signature(function).parameters.values() if each.name not in fixed][takes_self:]
        hidden = [each.name for each in free if hints.get(each.name) in (Episode, Episode | None)]
        return cls(inspect.Signature([each for each in free if each.name not in hidden]), hidden, hints)


class Toolbox:
    """The tools that the model may call, by name, and their JSON schemas. An environment adds those that it lists."""

    def __init__(self, tools: Callable[..., Any] | Sequence[Callable[..., Any]], environment: Any = None) -> None:
        functions: list[Any] = list(tools) if isinstance(tools, list | tuple) else [tools]
        if not all(map(callable, functions)):
            raise GroupwiseError(f"tools must be a list of functions, not {tools!r:.80}.")
        self.methods = listed_tools(environment)
        self.functions: dict[str, Callable[..., Any]] = dict(self.methods)
        for function in functions:
            if self.functions.setdefault(name := name_of(function), function) is not function:
                raise GroupwiseError(f"Two tools are named {name!r}, and the model calls them by name. Rename one.")
        owner = getattr(environment, "func", environment)
        self._parameters = {
            name: _Parameters.of(name, each, name in self.methods and inspect.isfunction(getattr_static(owner, name)))
            for name, each in self.functions.items()
        }
        self.schemas = [_schema(name, each, self._parameters[name]) for name, each in self.functions.items()]

    @property
    def names(self) -> list[str]:
        return list(self.functions)

    @property
    def takes_the_episode(self) -> bool:
        return any(each.for_the_episode for each in self._parameters.values())

    def run(self, name: str, arguments: Mapping[str, Any], worker: Worker, episode: Episode) -> ToolResult:
        """Calls the tool `name`. If the call fails, the result tells the model why, and nothing is raised."""
        if name not in self.functions:
            return failure(f"There is no tool {name!r}. There are: {', '.join(self.functions)}.")
        function = getattr(episode.environment, name) if name in self.methods else self.functions[name]
        signature, hidden, _ = self._parameters[name]
        try:
            signature.bind(**arguments)  # so that the model cannot set the episode, or what a `partial` has fixed
            result = worker.call(function, **own_copy(arguments), **dict.fromkeys(hidden, episode))
            return ToolResult(_text(result), outcomes=outcomes_of(name))
        except EndEpisode as end:
            return ToolResult(_text(end.args[0] if end.args else ""), ends_episode=True, outcomes=outcomes_of(name))
        except (Exception, SystemExit) as error:
            return failure(f"{type(error).__name__}: {redacted(str(error))}")._replace(
                outcomes=outcomes_of(name, error)
            )


def outcomes_of(tool: str, error: BaseException | None = None) -> tuple[ToolOutcome, ...]:
    """Returns a record of whether the tool worked in one call.

    It is empty after a ValueError, KeyError or TypeError, which are taken to reject the model's arguments.
    """
    if isinstance(error, ValueError | KeyError | TypeError):
        return ()
    return ((tool, None if error is None else described(error)),)


def failure(why: str) -> ToolResult:
    """Returns a failed result, which shows the model `why` as a JSON error."""
    return ToolResult(_text({"error": why}), failed=True)


def _text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _schema(name: str, function: Callable[..., Any], parameters: _Parameters) -> dict[str, Any]:
    """Builds a tool's JSON schema with transformers' `get_json_schema`, which chat templates are written for.

    That demands a complete docstring, so it is given a stand-in function that has one.
    """
    (signature, _, hints), inner = parameters, function.func if isinstance(function, partial) else function
    for each in signature.parameters.values():
        if each.annotation is each.empty or each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise GroupwiseError(
                f"Tool {name!r} needs named parameters with type hints, for its schema. Write "
                f"{each.name}: {'gw.Episode' if each.name == 'episode' else 'str'}, say."
            )
    summary, about, returned = parse_google_format_docstring(inspect.getdoc(inner) or name)
    lines = [f"    {each}: {about.get(each, each)}" for each in signature.parameters]

    def stand_in() -> None: ...

    stand_in.__name__, stand_in.__signature__ = name, signature  # type: ignore[attr-defined]
    stand_in.__doc__ = "\n".join([summary or name, "", *(["Args:", *lines] if lines else []), ""])
    stand_in.__doc__ += f"\nReturns:\n    {returned}" if returned else ""
    try:
        stand_in.__annotations__ = {key: hints[key] for key in (*signature.parameters, "return") if key in hints}
        return get_json_schema(stand_in)
    except Exception as error:
        raise _no_schema(name, error) from error


def _no_schema(name: str, error: Exception) -> GroupwiseError:
    return GroupwiseError(
        f"Tool {name!r} has type hints that make no JSON schema: {error}. Use str, int, float, bool, list or dict."
    )
