"""An agent's call and the policy's answer, whichever API they came through, and the checks on a request's fields."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from groupwise.errors import quoted
from groupwise.types import Message

Json = dict[str, Any]

_MOST_CHOICES, _MOST_STOP_STRINGS, _LONGEST_STOP_STRING = 128, 64, 1000
_OF_A_SCHEMA = ("name", "description", "parameters", "return")
# These say nothing of what is written.
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "stream", "stream_options"),
)
# The run's own settings replace these.
_OVERRULED = ("temperature", "top_p", "top_k", "min_p", "seed", "reasoning_effort", "reasoning", "verbosity")
# These are accepted with the value at which they do nothing.
_NEUTRAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("logprobs", "echo", "background"), False),
    **{"repetition_penalty": 1, "best_of": 1, "truncation": "disabled", "modalities": ["text"]},
}


class ApiError(Exception):
    """A refused request. `body` is the error in OpenAI's shape."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


@dataclass(frozen=True, kw_only=True)
class Call:
    """One request for a turn of the policy's."""

    messages: Sequence[Message] = ()
    prompt: str | Sequence[int] = ""  # in place of messages: text or token ids to continue
    tools: Sequence[Json] = ()
    forced: Sequence[str] = ()  # the tools of which one must be called
    most_calls: int | None = None  # of tools, in the answer
    schema: Json | None = None  # that an answer without a tool call must follow
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    choices: int = 1  # how many answers are wanted
    overruled: Json = field(default_factory=dict)
    template_kwargs: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    """A turn of the policy's."""

    content: str
    reasoning: str
    tool_calls: Sequence[Message]  # each with an id, and a function's name and arguments
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    token_ids: Sequence[int]
    logps: Sequence[float]


class Api(Protocol):
    """One route's format. An instance serves one episode."""

    def call(self, body: "Fields") -> Call: ...

    def reply(self, body: Json, call: Call, answers: Sequence[Answer]) -> Json: ...

    def events(self, body: Json, reply: Json) -> Iterable[str]:
        """Yields a finished reply as the events of a stream."""


class Fields:
    """A JSON object of a request, whose fields are taken one by one. A null counts as missing."""

    def __init__(self, value: Any, name: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{name or 'The body'} must be a JSON object, not {quoted(value)}.", param=name or None)
        self._left, self._prefix = {k: v for k, v in value.items() if v is not None}, f"{name}." * bool(name)

    def take(self, name: str, kind: type | tuple[type, ...], default: Any = ...) -> Any:
        """Returns a field of that type. Without a default, it is required."""
        path, kinds = self._prefix + name, kind if isinstance(kind, tuple) else (kind,)
        if (value := self._left.pop(name, default)) is ...:
            raise ApiError(f"{path} is missing.", "missing_required_parameter", path)
        if value is not default and type(value) not in kinds:
            expected = " or ".join(each.__name__ for each in kinds)
            raise ApiError(f"{path} must be of type {expected}, not {quoted(value)}.", "invalid_type", path)
        return value

    def count(self, name: str, most: int = 1 << 31) -> int | None:
        if (value := self.take(name, int, None)) is not None and not 1 <= value <= most:
            raise ApiError(f"{name} must be from 1 to {most:,}, not {quoted(value)}.", "invalid_value", name)
        return value

    def common(self) -> Json:
        """Takes the fields that all APIs share, as arguments of `Call`, and refuses any that is then left."""
        stop = self.take("stop", (str, list), [])
        stop = [stop] if isinstance(stop, str) else stop
        if len(stop) > _MOST_STOP_STRINGS or not all(type(s) is str and len(s) <= _LONGEST_STOP_STRING for s in stop):
            limits = f"{_MOST_STOP_STRINGS} strings of up to {_LONGEST_STOP_STRING:,} characters"
            raise ApiError(f"stop takes up to {limits}.", "invalid_value", "stop")
        taken = {
            "stop": tuple(filter(None, stop)),
            "choices": self.count("n", _MOST_CHOICES) or 1,
            "overruled": {name: self._left.pop(name) for name in _OVERRULED if name in self._left},
            "template_kwargs": self.take("chat_template_kwargs", dict, {}),
        }
        for name, value in self._left.items():
            is_neutral = value in ([], {}) or (name in _NEUTRAL and value == _NEUTRAL[name])
            if name not in _WITHOUT_EFFECT and not is_neutral:
                raise unsupported(name, f"The field {quoted(name)} could change the result, and is not supported")
        return taken


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(f"{what} in training. Leave it out.", "unsupported_parameter", param[:100])


def tool_settings(functions: Iterable[Any], choice: str | Sequence[str], *, parallel: bool) -> Json:
    """Returns the arguments of `Call` about tools. `choice` is a mode, or the names of which one must be called."""
    tools: list[Json] = []
    for function in functions:
        (fields := Fields(function, "A tool")).take("name", str)
        fields.take("description", str, None), fields.take("parameters", dict, None)
        shown = {key: function[key] for key in _OF_A_SCHEMA if function.get(key) is not None}
        tools.append({"type": "function", "function": shown})
    names = [tool["function"]["name"] for tool in tools]
    if isinstance(choice, str) and choice not in ("auto", "none", "required"):
        raise ApiError(f"tool_choice cannot be {quoted(choice)}.", "invalid_value", "tool_choice")
    forced = names if choice == "required" else () if isinstance(choice, str) else choice
    if choice not in ("auto", "none") and not (forced and set(forced) <= set(names)):
        raise ApiError("tool_choice asks for a tool that is not among the tools.", "invalid_value", "tool_choice")
    return {"tools": tools, "forced": forced, "most_calls": 0 if choice == "none" else None if parallel else 1}


def function_of(tool: Any, param: str) -> Json:
    """Returns a tool or a choice of one, which must be of a function. OpenAI's own tools run on its servers."""
    if (kind := Fields(tool, param).take("type", str, "function")) != "function":
        raise unsupported(param, f"The type {quoted(kind)} in {param} is not supported")
    return tool


def schema_of(format: Mapping[str, Any], param: str) -> Json | None:
    """Returns the JSON schema that a response format asks for, or None for plain text."""
    match (fields := Fields(format, param)).take("type", str, "text"):
        case "text":
            return None
        case "json_object":
            return {"type": "object"}
        case "json_schema":
            return Fields(fields.take("json_schema", dict, format), param).take("schema", dict)
    raise ApiError(f"{param} must have the type text, json_object or json_schema.", "invalid_value", param)


def text_of(content: Any, param: str) -> str:
    """Returns a message's content as one text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError(f"The content of {param} must be text or a list of parts.", "invalid_type", param)
    texts = []
    for part in (Fields(each, f"A part of {param}") for each in content):
        if (kind := part.take("type", str)) not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported(param, f"Only text is read, so a part of the type {quoted(kind)} is not supported")
        texts.append(part.take("refusal" if kind == "refusal" else "text", str))
    return "\n".join(texts)


def usage_of(answers: Sequence[Answer]) -> tuple[int, int]:
    """Returns the tokens that were read, and those that were written."""
    return answers[0].prompt_tokens, sum(len(each.token_ids) for each in answers)
