"""Writes a multi-turn episode in the model's own chat format.

Only what tools and the environment add is tokenized. What the policy wrote is never tokenized again.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

from groupwise.data.chat.call_grammar import call_grammar
from groupwise.data.chat.call_parsers import Call, Parameters, checked
from groupwise.data.chat.messages import call_id, joined
from groupwise.data.chat.template import MAX_CHARACTERS, Chat
from groupwise.data.chat.tool_calls import call_format
from groupwise.data.chat.turns import OPENS_A_RESULT, tail_of
from groupwise.data.image_inputs import ImageEncoder
from groupwise.errors import GroupwiseError, unknown_name
from groupwise.reasoning import closing_tag_for, is_harmony, leading_reasoning, unclosed_in
from groupwise.types import Message, Prompt

_TOKENS_OF_A_TAG = 16  # enough to hold any
_CHARACTERS_A_TOKEN = 8  # twice the usual ratio
_TOKENS_AT_A_CUT = 64  # extra tokens that cutting a text in mid-word may produce


class ChatDialogue:
    """The `Dialogue` of a chat template: it opens an episode, parses each turn and tokenizes the replies."""

    def __init__(self, chat: Chat, image_encoder: ImageEncoder | None = None) -> None:
        self._chat, self._image_encoder = chat, image_encoder
        self._format = cache(partial(call_format, chat))  # probed when first needed, once for all copies
        self._check_format()

    def with_tools(self, schemas: Sequence[Mapping[str, Any]]) -> "ChatDialogue":
        """Returns this dialogue for other tools, or for none. The schemas are in OpenAI's form."""
        functions = [{key: value for key, value in each["function"].items() if value is not None} for each in schemas]
        dialogue = copy(self)
        dialogue._chat = self._chat.with_only([{"type": "function", "function": each} for each in functions])
        dialogue._check_format()
        return dialogue

    def call_grammar(self, names: Sequence[str]) -> str:
        """Returns llguidance's grammar for a turn that must call one of these tools.

        Where arguments are JSON, it covers one whole call. In other formats it covers the opening and the name.
        """
        parameters = self._parameters
        if not names:
            raise GroupwiseError("A turn cannot be made to call a tool when there is none to call. Name at least one.")
        if unknown := [name for name in names if name not in parameters]:
            raise unknown_name("tool", unknown[0], parameters)
        example, added = self._format().example, self._chat.tokenizer.added_tokens_decoder
        special_ids = {each.content: token for token, each in added.items() if each.special and each.content in example}
        return call_grammar(example, {name: parameters[name] for name in names}, special_ids)

    def opened(self, prompt: Prompt, observation: str | None) -> Prompt:
        """Returns the prompt with the environment's first observation added to it as user text."""
        if not observation:
            if not prompt.token_ids:
                raise GroupwiseError(
                    f"The model has nothing to answer: {prompt.source} has no prompt, and the environment's reset "
                    "returned no text. Give one of them, or set prompt_column."
                )
            return prompt
        messages, text = list(prompt.messages), _valid(observation)
        if messages and messages[-1]["role"] == "user":  # some templates want the roles to alternate
            text = joined(messages.pop()["content"], text)
        messages.append({"role": "user", "content": text})
        rendered = self._chat.with_tools(prompt.tools).render(prompt.source, messages, prompting=True)
        token_ids = tuple(self._chat.encode(prompt.source, rendered)["input_ids"])
        opened = replace(prompt, content=prompt.content or observation, token_ids=token_ids, messages=tuple(messages))
        if self._image_encoder is None or prompt.images is None:
            return opened
        seen = self._image_encoder.with_images(self._chat, opened)
        return replace(seen, images=prompt.images) if seen.images == prompt.images else seen  # one copy for the group

    def first(self, source: str, messages: Sequence[Message], most: int) -> list[int] | None:
        """Returns the tokens up to the turn that follows `messages`, or None if there are far more than `most`."""
        if any("tool_calls" in each for each in messages) and self._chat.ends_turns_beside_calls:
            messages = [{**each, "content": ""} if "tool_calls" in each else each for each in messages]
        text = _valid(self._chat.render(source, messages, prompting=True))
        return None if self.is_far_longer(source, text, most) else self._chat.encode(source, text)["input_ids"]

    def read(self, prompt: Prompt, before: Sequence[int], turn: Sequence[int], text: str) -> tuple[Message, bool]:
        """Parses a turn into an assistant message. Also returns whether it holds a malformed tool call."""
        plain = {"role": "assistant", "content": text}
        if not self._chat.tools:
            return plain, False
        try:
            said, calls = self._calls(prompt, before, turn, text)
        except (ValueError, TypeError, KeyError, RecursionError):
            return plain, True
        if not calls:
            return plain, False
        numbered = [{"id": call_id(number), "type": "function", "function": call} for number, call in enumerate(calls)]
        return {"role": "assistant", "content": said.strip(), "tool_calls": numbered}, False

    def between(
        self,
        prompt: Prompt,
        turn: Message,
        last_token: int,
        replies: Sequence[Message],
        stop_ids: Collection[int],
        most: int,
    ) -> list[int] | None:
        """Returns the tokens from the end of `turn` to the start of the next, or None if there are `most` or more."""
        history = prompt.messages[:-1] if prompt.messages[-1]["role"] == "assistant" else prompt.messages
        tail = tail_of(self._chat, prompt.source, [*history, turn, *replies], len(history), stop_ids, prompting=True)
        if self.is_far_longer(prompt.source, tail.text, most):
            return None
        # With its closer, after which a tokenizer may treat spaces differently than at the start of a text.
        token_ids = self._chat.encode(prompt.source, _valid(tail.text))["input_ids"]
        # One stop token stands for another, unless either is part of the result's own markup.
        is_swapped = last_token in stop_ids and {tail.closer, self._text([last_token])}.isdisjoint(OPENS_A_RESULT)
        closed = tail.closer and (is_swapped or last_token == token_ids[0])
        return None if len(token_ids) - bool(closed) >= most else token_ids[1:] if closed else token_ids

    def is_far_longer(self, source: str, text: str, tokens: int) -> bool:
        """Returns whether `text` has far more than `tokens` tokens.

        It tokenizes ever longer prefixes, so that the cost depends on `tokens` and not on the text's length.
        """
        size = _CHARACTERS_A_TOKEN * (tokens + _TOKENS_AT_A_CUT)
        while size < min(len(text), MAX_CHARACTERS):
            if len(self._chat.encode(source, _valid(text[:size]))["input_ids"]) > tokens + _TOKENS_AT_A_CUT:
                return True
            size *= 2
        return len(text) > MAX_CHARACTERS

    @property
    def _parameters(self) -> Parameters:
        return {tool["function"]["name"]: tool["function"].get("parameters") for tool in self._chat.tools}

    @property
    def _has_response_template(self) -> bool:
        return getattr(self._chat.tokenizer, "response_template", None) is not None and self._chat.writes_calls

    def _check_format(self) -> None:
        if self._chat.tools and not self._has_response_template and self._format().read is None:
            raise GroupwiseError(
                f"This model writes a tool call as {self._format().example.strip()!r:.150}, which groupwise cannot "
                "read by itself. Set tokenizer.response_template, which transformers' guide to response parsing "
                "describes."
            )

    def _calls(self, prompt: Prompt, before: Sequence[int], turn: Sequence[int], text: str) -> tuple[str, list[Call]]:
        """Returns the text before a turn's calls, with its reasoning, and the calls outside that reasoning."""
        closing = self._awaited_closing_tag(prompt, before)
        if self._has_response_template:
            with suppress(ValueError, TypeError, KeyError):  # it may trip on a hyphen in a name, or a tag in a string
                return self._by_response_template(before, turn, text, closing)
        if (read := self._format().read) is None:
            raise ValueError(text)
        return read(text, closing, self._parameters)

    def _by_response_template(
        self, before: Sequence[int], turn: Sequence[int], text: str, closing: str | None
    ) -> tuple[str, list[Call]]:
        end = 0 if is_harmony(text, closing) else leading_reasoning(text, closing)[1]
        if end is None:
            return text, []
        message = self._chat.tokenizer.parse_response(list(turn), prefix=list(before), tools=list(self._chat.tools))
        said, calls = (
            message.get("content") or "",
            [checked(each["function"]) for each in message.get("tool_calls") or ()],
        )
        return said if text[:end].strip() in said else text[:end] + said, calls

    def _awaited_closing_tag(self, prompt: Prompt, before: Sequence[int]) -> str | None:
        """Returns the tag that ends reasoning which the template or a prefilled message has left open, if any."""
        last = prompt.messages[-1] if prompt.messages and len(before) == len(prompt.token_ids) else {}
        prefill = last["content"] if last.get("role") == "assistant" and isinstance(last["content"], str) else ""
        return closing_tag_for(self._text(before[-_TOKENS_OF_A_TAG:])) or unclosed_in(prefill)

    def _text(self, token_ids: Sequence[int]) -> str:
        return self._chat.tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)


def _valid(text: str) -> str:
    """Replaces lone surrogates, which JSON or a file name can hold and which make the tokenizer raise."""
    return text.encode(errors="replace").decode()
