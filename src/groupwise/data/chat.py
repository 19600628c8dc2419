"""A tokenizer's chat template, with tools spelled out in plain messages where it has no words for them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from groupwise.data.messages import call_id, joined
from groupwise.errors import GroupwiseError
from groupwise.types import Message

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
_HOW_TO_CALL = 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class Chat:
    tokenizer: PreTrainedTokenizerBase
    template_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] = ()  # their schemas

    def render(self, source: str, messages: Sequence[Message], *, prompting: bool = False) -> str:
        """`prompting` ends the text where the model goes on: in a last assistant message, or else in a new one."""
        if not self.tokenizer.chat_template:
            raise GroupwiseError(
                f"{source} needs a chat template, and this tokenizer has none. Use an instruction-tuned model, "
                "or plain-text prompts without system_prompt, use_chat_template, tools and environment."
            )
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages) and not self.writes_calls:
            messages = _with_calls_as_text(messages)
        tools = self.tools
        if tools and not self._lists_tools:
            messages, tools = self._with_tools_as_text(messages), ()
        try:
            return self._apply(_in_parts(messages) if self._wants_parts else messages, tools, prompting)
        except (TemplateError, TypeError, ValueError) as error:
            raise GroupwiseError(f"{source}: the model's chat template refuses these messages: {error}") from error

    def encode(self, source: str, text: str, **options: Any) -> Mapping[str, list]:
        if len(text) > MAX_CHARACTERS:
            raise GroupwiseError(
                f"{source}: the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
                "Remove the row, or check that the file has one prompt a row."
            )
        try:
            return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)
        except TypeError as error:
            raise GroupwiseError(f"{source}: the text is not valid Unicode.") from error

    @cached_property
    def writes_calls(self) -> bool:
        text = self._probe(PROBE_CHAT)
        return "probe_value" in text and "probe_result" in text

    @cached_property
    def _lists_tools(self) -> bool:
        return self.writes_calls and "probe_description" in self._probe(PROBE_CHAT[:1])

    @cached_property
    def _wants_parts(self) -> bool:
        """Some vision models' templates drop content that is plain text."""
        plain = [{"role": "user", "content": "probe_text"}]
        return "probe_text" not in self._probe(plain) and "probe_text" in self._probe(_in_parts(plain))

    def _probe(self, messages: Sequence[Message]) -> str:
        try:
            return self._apply(messages, [PROBE_TOOL], prompting=True)
        except (TemplateError, TypeError, ValueError):
            return ""

    def _apply(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], prompting: bool) -> str:
        started = messages[-1]["role"] == "assistant"
        return self.tokenizer.apply_chat_template(
            list(messages),
            tokenize=False,
            add_generation_prompt=prompting and not started,
            continue_final_message=prompting and started,
            **({"tools": list(tools)} if tools else {}) | dict(self.template_kwargs or {}),
        )

    def _with_tools_as_text(self, messages: Sequence[Message]) -> list[Message]:
        """In the first message, since some templates have no system role."""
        lines = ["Tools:", *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in self.tools)]
        listing, first = "\n".join(lines if self.writes_calls else [*lines, _HOW_TO_CALL]), messages[0]
        parts = (first["content"], listing) if first["role"] == "system" else (listing, first["content"])
        return [{**first, "content": joined(*parts)}, *messages[1:]]


def _in_parts(messages: Sequence[Message]) -> list[Message]:
    return [
        {**each, "content": [{"type": "text", "text": each["content"]}]} if isinstance(each["content"], str) else each
        for each in messages
    ]


def _with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """In the Hermes format, which many small models have seen."""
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
