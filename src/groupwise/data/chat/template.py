"""Wraps a tokenizer's chat template. If the template has no tool support, tools are written as plain messages."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from groupwise.data.chat.messages import call_id, joined
from groupwise.errors import GroupwiseError, quoted
from groupwise.special_tokens import SpecialTokens
from groupwise.types import Message, shared_length

MAX_CHARACTERS = 5_000_000  # about a million tokens

PROBE_CALL = {"name": "probe_tool", "arguments": {"probe_key": "probe_value"}}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_description",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}},
    },
}
PROBE_CHAT: list[Message] = [
    {"role": "user", "content": "Go."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": call_id(0), "type": "function", "function": PROBE_CALL}],
    },
    {"role": "tool", "name": "probe_tool", "tool_call_id": call_id(0), "content": "probe_result"},
]
_EMPTY_TOOL = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
_MARK = "84620397"  # digits, which no template quotes, escapes or trims
_OPENING = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_]+\])")
_HOW_TO_CALL = 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class Chat:
    """A tokenizer's chat template and its settings. What the template supports is found by rendering probe chats."""

    tokenizer: PreTrainedTokenizerBase
    template_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] = ()  # JSON schemas
    split_special_tokens: bool = True  # a special token's text stays text, except in the assistant's messages

    @cached_property
    def special(self) -> SpecialTokens:
        return SpecialTokens(self.tokenizer, split=self.split_special_tokens)

    def with_tools(self, tools: Sequence[Mapping[str, Any]]) -> "Chat":
        """Returns this chat with a row's own tools, if there are any. The copy shares the cached probe results."""
        return self.with_only(tools) if tools else self

    def with_only(self, tools: Sequence[Mapping[str, Any]]) -> "Chat":
        """Returns this chat with these tools in place of its own, even if there are none."""
        chat = replace(self, tools=tools)
        known: tuple[str, ...] = ("special", "writes_calls", "lists_tools", "ends_turns_beside_calls")
        known += ("_wants_parts", "_wants_whole_schemas", "_dropped")
        vars(chat).update({name: getattr(self, name) for name in known})
        return chat

    def shown(self, source: str, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages as the model will see them, and raises if the template would drop one.

        The `developer` role becomes `system` if the template does not know it.
        """
        as_system = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        messages = messages if self._knows_developers else as_system
        if (place := self._first_dropped(source, messages)) is not None:
            raise GroupwiseError(
                f"{source}: the model's chat template leaves out message {place + 1}, whose role is "
                f"{quoted(messages[place]['role'])}. Use the role 'user' or 'assistant', or put its text in another."
            )
        return list(messages)

    def render(self, source: str, messages: Sequence[Message], *, prompting: bool = False) -> str:
        """Renders the messages to text, with special tokens in untrusted text escaped.

        With `prompting`, the text ends where the model continues: inside a final assistant message, or else after the
        generation prompt.
        """
        if not self.tokenizer.chat_template:
            raise GroupwiseError(
                f"{source} needs a chat template, and this tokenizer has none. Use an instruction-tuned model, "
                "or plain-text prompts without system_prompt, use_chat_template, tools and environment."
            )
        messages, tools = self.special.escaped_chat(messages), self.special.escaped(self.tools)
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages) and not self.writes_calls:
            messages = _with_calls_as_text(messages)
        if tools and not self.lists_tools:
            messages, tools = self.with_tools_as_text(messages, tools), ()
        if tools and self._wants_whole_schemas:
            tools = [{**each, "function": {**_EMPTY_TOOL, **each["function"]}} for each in tools]
        try:
            text = self._apply(messages, tools, prompting, in_parts=self._wants_parts)
            return self._without_a_second_opening(text, messages, tools) if prompting else text
        except (TemplateError, TypeError, ValueError) as error:
            raise GroupwiseError(f"{source}: the model's chat template refuses these messages: {error}") from error

    def encode(self, source: str, text: str, *, offsets: bool = False) -> Mapping[str, list]:
        """Tokenizes text without adding special tokens. `source` names the row in error messages."""
        if len(text) > MAX_CHARACTERS:
            raise GroupwiseError(
                f"{source}: the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
                "Remove the row, or check that the file has one prompt a row."
            )
        try:
            return self.special.encode(text, offsets=offsets)
        except TypeError as error:
            raise GroupwiseError(f"{source}: the text is not valid Unicode.") from error

    @cached_property
    def writes_calls(self) -> bool:
        """Returns whether the template renders tool calls and their results."""
        text = self._probe(PROBE_CHAT)
        return "probe_value" in text and "probe_result" in text

    @cached_property
    def lists_tools(self) -> bool:
        return self.writes_calls and "probe_description" in self._probe(PROBE_CHAT[:1])

    @cached_property
    def ends_turns_beside_calls(self) -> bool:
        """Returns whether text beside a call is written after the call's result, as a last word. Gemma 4's is."""
        asked, called, result = PROBE_CHAT
        return _MARK in self._probe([asked, {**called, "content": _MARK}, result]).partition("probe_result")[2]

    @cached_property
    def _wants_parts(self) -> bool:
        """Returns whether content must be a list of parts. Some vision models' templates drop plain strings."""
        plain = [{"role": "user", "content": "probe_text"}]
        return "probe_text" not in self._probe(plain) and "probe_text" in self._probe(_in_parts(plain))

    @cached_property
    def _wants_whole_schemas(self) -> bool:
        """Returns whether the template fails on a tool without `description` or `parameters`, as gpt-oss's does."""
        return self.lists_tools and not self._probe(PROBE_CHAT[:1], {"type": "function", "function": {"name": "f"}})

    @cached_property
    def _knows_developers(self) -> bool:
        """Returns whether the template mentions the `developer` role.

        Rendering cannot tell: a template that copies any role would show the model one that it has never seen.
        """
        return "developer" in str(self.tokenizer.chat_template)

    @cached_property
    def _dropped(self) -> dict[tuple, int | None]:
        return {}

    def _first_dropped(self, source: str, messages: Sequence[Message]) -> int | None:
        """Returns the index of the first message whose text the template drops, or None.

        It renders a marker in place of each text, once per sequence of roles. Text beside a tool call may be dropped.
        """
        has_text = [bool(each["content"]) and "tool_calls" not in each for each in messages]
        if (key := (bool(self.tools), *(each["role"] for each in messages), *has_text)) not in self._dropped:
            marks = {place: f"{_MARK}{place}0{_MARK}" for place, has in enumerate(has_text) if has}
            marked = [{**each, "content": marks.get(place, each["content"])} for place, each in enumerate(messages)]
            found = set(re.findall(rf"{_MARK}\d+?0{_MARK}", self.render(source, marked)))
            self._dropped[key] = next((place for place, mark in marks.items() if mark not in found), None)
        return self._dropped[key]

    def _without_a_second_opening(self, text: str, messages: Sequence[Message], tools: Sequence[Any]) -> str:
        """Removes a duplicate opening tag, such as <think>, before a prefilled assistant message.

        Qwen3's template puts an empty reasoning block before a final message, even one that opens its own.
        """
        said = messages[-1]["content"]
        if messages[-1]["role"] != "assistant" or not isinstance(said, str) or not (tag := _OPENING.match(said)):
            return text
        before = self._apply(messages[:-1], tools, False, in_parts=self._wants_parts) if messages[:-1] else ""
        start = shared_length(before, text)
        start = max(start - len(tag[1]) + 1, 0)  # the two texts may diverge inside a tag
        if text.count(tag[1], start) <= said.count(tag[1]):
            return text
        return text[: text.index(tag[1], start)] + said.lstrip()

    def _probe(self, messages: Sequence[Message], tool: Mapping[str, Any] = PROBE_TOOL) -> str:
        try:
            return self._apply(messages, [tool], prompting=True)
        except (TemplateError, TypeError, ValueError):
            return ""

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], prompting: bool, in_parts: bool = False
    ) -> str:
        started = messages[-1]["role"] == "assistant"
        return self.tokenizer.apply_chat_template(
            _in_parts(messages) if in_parts else list(messages),
            tokenize=False,
            add_generation_prompt=prompting and not started,
            continue_final_message=prompting and started,
            **({"tools": list(tools)} if tools else {}) | dict(self.template_kwargs or {}),
        )

    def with_tools_as_text(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
        """Lists the tools as text in the first message, since some templates have no system role."""
        lines = ["Tools:", *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)]
        listing, first = "\n".join(lines if self.writes_calls else [*lines, _HOW_TO_CALL]), messages[0]
        parts = (first["content"], listing) if first["role"] == "system" else (listing, first["content"])
        return [{**first, "content": joined(*parts)}, *messages[1:]]


def _in_parts(messages: Sequence[Message]) -> list[Message]:
    return [
        {**each, "content": [{"type": "text", "text": each["content"]}]} if isinstance(each["content"], str) else each
        for each in messages
    ]


def _with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Rewrites tool calls and results as plain messages in the Hermes format, which many small models have seen."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # as one message, since some templates want the roles to alternate
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in map(dict, run):
            if calls := message.pop("tool_calls", ()):
                written = (
                    f"<tool_call>{json.dumps(each['function'], ensure_ascii=False)}</tool_call>" for each in calls
                )
                message["content"] = "\n".join(filter(None, [message["content"], *written]))
            plain.append(message)
    return plain
