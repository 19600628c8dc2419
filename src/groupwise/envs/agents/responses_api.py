"""The format of /v1/responses, which has a list of items where a chat has messages."""

import json
from collections.abc import Iterable, Iterator, Sequence
from time import time
from typing import Any
from uuid import uuid4

from groupwise.envs.agents.agent import MODEL
from groupwise.envs.agents.calls import (
    Answer,
    ApiError,
    Call,
    Fields,
    Json,
    function_of,
    schema_of,
    text_of,
    tool_settings,
    unsupported,
    usage_of,
)
from groupwise.envs.agents.chat_api import with_arguments_as_text
from groupwise.errors import quoted

# What a reply repeats of its request, with the defaults.
_REPEATED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}},
    "text": {"format": {"type": "text"}},
}


class Responses:
    def __init__(self) -> None:
        self._items_by_response: dict[str, list[Any]] = {}  # up to and with each reply, for `previous_response_id`

    def call(self, body: Fields) -> Call:
        items = self._items(body.take("previous_response_id", str, None), body.take("input", (str, list), []))
        system = [{"role": "system", "content": text}] if (text := body.take("instructions", str, "")) else []
        if not (messages := system + _messages(items)):
            raise ApiError("input is empty.", "invalid_value", "input")
        functions = [function_of(tool, "tools") for tool in body.take("tools", list, [])]
        if isinstance(choice := body.take("tool_choice", (str, dict), "auto"), dict):
            choice = [Fields(function_of(choice, "tool_choice"), "tool_choice").take("name", str)]
        if "message.output_text.logprobs" in body.take("include", list, []):
            raise unsupported("include", "Including log-probs is not supported")
        body.count("n", 1)  # a response has one answer
        return Call(
            messages=messages,
            max_tokens=body.count("max_output_tokens"),
            schema=schema_of(Fields(body.take("text", dict, {}), "text").take("format", dict, {}), "text.format"),
            **tool_settings(functions, choice, parallel=body.take("parallel_tool_calls", bool, True)),
            **body.common(),
        )

    def reply(self, body: Json, call: Call, answers: Sequence[Answer]) -> Json:
        (read, written), is_cut = usage_of(answers), answers[0].finish_reason == "length"
        name, output = _new_id("resp"), list(_output(answers[0]))
        self._items_by_response[name] = self._items(body.get("previous_response_id"), body.get("input") or []) + output
        return {
            "id": name,
            "object": "response",
            "created_at": int(time()),
            "model": body.get("model") or MODEL,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": output,
            **{key: default if body.get(key) is None else body[key] for key, default in _REPEATED.items()},
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def events(self, body: Json, reply: Json) -> Iterator[str]:
        begun: Json = reply | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[tuple[str, Json]] = [(kind, {"response": begun}) for kind in ("created", "in_progress")]
        for index, item in enumerate(reply["output"]):
            events += ((kind, {"output_index": index, **data}) for kind, data in _events_of(item))
        for number, (kind, data) in enumerate([*events, (reply["status"], {"response": reply})]):
            event = {"type": f"response.{kind}", "sequence_number": number, **data}
            yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def _items(self, previous: str | None, given: str | list[Any]) -> list[Any]:
        if previous is not None and previous not in self._items_by_response:
            message = f"This episode has no response {quoted(previous)}."
            raise ApiError(message, "previous_response_not_found", "previous_response_id")
        own = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return self._items_by_response.get(previous or "", []) + own


def _messages(items: Iterable[Any]) -> list[Json]:
    """Converts items to a chat. An assistant's text and the calls after it are one message."""
    messages: list[Json] = []
    for item in items:
        match (fields := Fields(item, "An item of input")).take("type", str, "message"):
            case "message":
                messages.append({"role": fields.take("role", str), "content": text_of(item.get("content"), "input")})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                function = {name: fields.take(name, str) for name in ("name", "arguments")}
                messages[-1].setdefault("tool_calls", []).append({"id": fields.take("call_id", str), **function})
            case "function_call_output":
                result = text_of(item.get("output"), "input")
                messages.append({"role": "tool", "tool_call_id": fields.take("call_id", str), "content": result})
            case "reasoning":  # the policy's own stays among its tokens
                pass
            case other:
                raise unsupported("input", f"An item of the type {quoted(other)} is not supported")
    return messages


def _output(answer: Answer) -> Iterator[Json]:
    if answer.reasoning:
        content: list[Json] = [{"type": "reasoning_text", "text": answer.reasoning}]
        yield {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": content}
    if answer.content or not answer.tool_calls:
        content = [{"type": "output_text", "text": answer.content, "annotations": []}]
        yield {"type": "message", "id": _new_id("msg"), "role": "assistant", "status": "completed", "content": content}
    for call in answer.tool_calls:
        named = {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"], "status": "completed"}
        yield named | with_arguments_as_text(call)


def _events_of(item: Json) -> Iterator[tuple[str, Json]]:
    """Yields the kinds and data of the events that make up one item of the output."""
    empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    place: Json = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    for part in item.get("content", ()):
        place |= {"content_index": 0}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex}"
