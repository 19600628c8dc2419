"""The formats of /v1/chat/completions and /v1/completions."""

import json
from collections.abc import Iterator, Sequence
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
    usage_of,
)
from groupwise.types import Message


class ChatCompletions:
    def call(self, body: Fields) -> Call:
        if not (messages := list(map(_message, body.take("messages", list)))):
            raise ApiError("messages is empty.", "invalid_value", "messages")
        functions = [function_of(tool, "tools").get("function") for tool in body.take("tools", list, [])]
        if isinstance(choice := body.take("tool_choice", (str, dict), "auto"), dict):
            choice = [Fields(function_of(choice, "tool_choice").get("function"), "tool_choice").take("name", str)]
        limits = filter(None, (body.count("max_tokens"), body.count("max_completion_tokens")))
        return Call(
            messages=messages,
            max_tokens=min(limits, default=None),
            schema=schema_of(body.take("response_format", dict, {}), "response_format"),
            **tool_settings(functions, choice, parallel=body.take("parallel_tool_calls", bool, True)),
            **body.common(),
        )

    def reply(self, body: Json, call: Call, answers: Sequence[Answer]) -> Json:
        return _reply("chatcmpl", "chat.completion", body, answers, [{"message": _said(each)} for each in answers])

    def events(self, body: Json, reply: Json) -> Iterator[str]:
        choices = []
        for choice in reply["choices"]:
            index, delta = choice["index"], dict(choice["message"])
            if "tool_calls" in delta:
                delta["tool_calls"] = [{"index": number, **each} for number, each in enumerate(delta["tool_calls"])]
            choices.append({"index": index, "delta": delta, "finish_reason": None})
            choices.append({"index": index, "delta": {}, "finish_reason": choice["finish_reason"]})
        return _chunks(body, reply | {"object": "chat.completion.chunk"}, choices)


class Completions:
    def call(self, body: Fields) -> Call:
        prompt = body.take("prompt", (str, list))
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if not prompt or not (isinstance(prompt, str) or all(type(token) is int for token in prompt)):
            raise ApiError(
                "prompt must be one text or one list of token ids, and not empty.", "invalid_value", "prompt"
            )
        return Call(prompt=prompt, max_tokens=body.count("max_tokens"), **body.common())

    def reply(self, body: Json, call: Call, answers: Sequence[Answer]) -> Json:
        return _reply("cmpl", "text_completion", body, answers, [{"text": each.content} for each in answers])

    def events(self, body: Json, reply: Json) -> Iterator[str]:
        return _chunks(body, reply, reply["choices"])


def _message(given: Any) -> Message:
    fields = Fields(given, "A message")
    message = {"role": fields.take("role", str), "content": text_of(given.get("content"), "messages")}
    for name, kind in (("name", str), ("tool_call_id", str), ("reasoning_content", str), ("tool_calls", list)):
        message |= {name: value} if (value := fields.take(name, kind, None)) else {}
    return message


def _said(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.content or (None if answer.tool_calls else "")}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.tool_calls:
        message["tool_calls"] = [{**each, "function": with_arguments_as_text(each)} for each in answer.tool_calls]
    return message


def with_arguments_as_text(call: Message) -> Json:
    """Returns a tool call's name and arguments, as the APIs have them."""
    function = call["function"]
    return {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}


def _reply(prefix: str, kind: str, body: Json, answers: Sequence[Answer], contents: Sequence[Json]) -> Json:
    read, written = usage_of(answers)
    return {
        "id": f"{prefix}-{uuid4().hex}",
        "object": kind,
        "created": int(time()),
        "model": body.get("model") or MODEL,
        "choices": [
            {"index": index, **content, "logprobs": None, "finish_reason": answer.finish_reason}
            for index, (answer, content) in enumerate(zip(answers, contents, strict=True))
        ],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _chunks(body: Json, reply: Json, choices: Sequence[Json]) -> Iterator[str]:
    chunks = [reply | {"choices": [choice], "usage": None} for choice in choices]
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        chunks.append(reply | {"choices": []})
    return (f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
