"""Splits a stored prompt or completion into the parts that the report shows: turns, tool calls and replies."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from groupwise.redaction import redacted
from groupwise.reporting.report.paths import without_folders

Part = dict[str, Any]  # its role and text, and maybe a tool's name or a turn's reward

_TAGGED_CALL = re.compile(
    r"<function=.*?</function>|(?<=<tool_call>)\s*[\w.-]+\s*(?:<arg_key>.*?</arg_value>\s*)*", re.S
)
_JSON_CALL = re.compile(r'(?:\[\s*)?\{\s*"(?:name|type|arguments|parameters)"')
_CALL_MARKER = re.compile(r"<[^<>\s]*(?:call|python_tag)[^<>\s]*>|\[TOOL_CALLS\]")


def prompt_parts(group: Mapping[str, Any]) -> list[Part]:
    prompt = group.get("prompt_messages") or group["prompt"]
    parts = [{"role": "text", "text": prompt}] if isinstance(prompt, str) else list(_parts(prompt))
    return parts + [{"role": "image", "text": without_folders(str(path))} for path in group.get("images", ())]


def completion_parts(rollout: Mapping[str, Any]) -> list[Part]:
    if "branches" in rollout:
        return list(_of_an_agent(rollout))
    if not (messages := rollout.get("messages")):
        return [{"role": "text", "text": str(rollout["completion"])}]
    count = sum(message["role"] == "assistant" for message in messages)
    rewards = [turn["reward"] for turn in rollout.get("turns", ())]
    texts = rollout.get("turn_texts") or [*[None] * (count - 1), rollout["completion"]]  # an older run has the last
    return list(_parts(messages, rewards, texts))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _of_an_agent(rollout: Mapping[str, Any]) -> Iterator[Part]:
    """Yields each branch under a heading, and then what the agent returned. Only the policy's turns are numbered."""
    branches = {each["message"]: number for number, each in enumerate(rollout["branches"], 1)}
    turns = {place: number for number, place in enumerate(rollout["turn_messages"], 1)}
    for place, message in enumerate(rollout["messages"]):
        if place in branches and len(branches) > 1:
            yield {"role": "branch", "name": f"{branches[place]} of {len(branches)}", "text": ""}
        first, *others = _parts([message], texts=[rollout["turn_texts"][turns[place] - 1]] if place in turns else ())
        yield from (first | {"turn": turns.get(place)}, *others)
    error = rollout.get("error")
    yield {"role": "failure" if error else "returned", "text": error or str(rollout["completion"])}


def _parts(
    messages: Iterable[Mapping[str, Any]], rewards: Sequence[float | None] = (), texts: Sequence[str | None] = ()
) -> Iterator[Part]:
    """Yields the parts of a chat. An episode's turns come with their `rewards`, and their `texts` as written."""
    turn_rewards, turn_texts, turn = iter(rewards), iter(texts), 0
    for message in messages:
        part, written = {"role": str(message["role"]), "text": _content(message.get("content"))}, None
        if message["role"] == "tool" and part["text"].startswith(('{"error"', "{'error'")):
            part["text"] = redacted(part["text"])  # an older run may hold a key here
        if message["role"] == "assistant" and texts:
            written = next(turn_texts, None)
            yield part | {"turn": (turn := turn + 1), "reward": next(turn_rewards, None)}
        else:
            yield part | {"name": message.get("name")}
        for call in (calls := message.get("tool_calls") or ()):
            function = call.get("function", call)
            yield {"role": "call", "name": function["name"], "text": as_text(function.get("arguments", ""))}
        if calls and written and (rest := _beside_the_calls(written.replace(part["text"], "", 1), len(calls))):
            yield {"role": "after", "text": rest}


def _beside_the_calls(text: str, calls: int) -> str:
    """Returns the text without its tool calls. A call in a format that is not known here stays as it was written."""
    text, removed = _TAGGED_CALL.subn("", text)
    start = 0
    while removed < calls and (found := _JSON_CALL.search(text, start)):
        try:
            value, stop = json.JSONDecoder().raw_decode(text, start := found.start())
        except (ValueError, RecursionError):
            start = found.end()
        else:
            text, removed = text[:start] + text[stop:], removed + (len(value) if isinstance(value, list) else 1)
    return _CALL_MARKER.sub("", text).strip()


def _content(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(each.get("text") or f"[{each.get('type')}]" for each in content)
    return "" if content is None else as_text(content)
