"""Writes a multi-turn episode in the model's own chat format.

Only what tools and the environment add is tokenized. What the policy wrote is never tokenized again.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from groupwise.data.chat.messages import call_id, joined
from groupwise.data.chat.template import MAX_CHARACTERS, Chat
from groupwise.data.chat.tool_calls import Call, call_reader, checked
from groupwise.data.chat.turns import tail_of
from groupwise.data.image_inputs import ImageEncoder
from groupwise.errors import GroupwiseError
from groupwise.types import Message, Prompt

_CHARACTERS_A_TOKEN = 8  # twice the usual ratio
_TOKENS_AT_A_CUT = 64  # extra tokens that cutting a text in mid-word may produce


class ChatDialogue:
    """The `Dialogue` of a chat template: it opens an episode, parses each turn and tokenizes the replies."""

    def __init__(self, chat: Chat, image_encoder: ImageEncoder | None = None) -> None:
        self._chat, self._image_encoder = chat, image_encoder
        parses_itself = (
            getattr(chat.tokenizer, "response_template", None) is not None and chat.tools and chat.writes_calls
        )
        self._reader = call_reader(chat) if chat.tools and not parses_itself else None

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

    def read(self, prompt: Prompt, before: Sequence[int], turn: Sequence[int], text: str) -> tuple[Message, bool]:
        """Parses a turn into an assistant message. Also returns whether it holds a malformed tool call."""
        plain = {"role": "assistant", "content": text}
        if not self._chat.tools:
            return plain, False
        try:
            said, calls = self._calls(before, turn, text)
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
        if self._is_far_longer(prompt.source, tail.text, most):
            return None
        # With its closer, after which a tokenizer may treat spaces differently than at the start of a text.
        token_ids = self._chat.encode(prompt.source, _valid(tail.text))["input_ids"]
        closed = tail.closer and (last_token in stop_ids or last_token == token_ids[0])
        return None if len(token_ids) - bool(closed) >= most else token_ids[1:] if closed else token_ids

    def _is_far_longer(self, source: str, text: str, tokens: int) -> bool:
        """Returns whether `text` has far more than `tokens` tokens.

        It tokenizes ever longer prefixes, so that the cost depends on `tokens` and not on the text's length.
        """
        size = _CHARACTERS_A_TOKEN * (tokens + _TOKENS_AT_A_CUT)
        while size < min(len(text), MAX_CHARACTERS):
            if len(self._chat.encode(source, _valid(text[:size]))["input_ids"]) > tokens + _TOKENS_AT_A_CUT:
                return True
            size *= 2
        return len(text) > MAX_CHARACTERS

    def _calls(self, before: Sequence[int], turn: Sequence[int], text: str) -> tuple[str, list[Call]]:
        tools = list(self._chat.tools)
        if self._reader is None:
            message = self._chat.tokenizer.parse_response(list(turn), prefix=list(before), tools=tools)
            return message.get("content") or "", [checked(call["function"]) for call in message.get("tool_calls") or ()]
        # A tool call inside the model's reasoning is not executed.
        thought, closing, rest = text.rpartition("</think>")
        said, calls = self._reader(rest.partition("<think>")[0], tools)
        return thought + closing + said, calls


def _valid(text: str) -> str:
    """Replaces lone surrogates, which JSON or a file name can hold and which make the tokenizer raise."""
    return text.encode(errors="replace").decode()
