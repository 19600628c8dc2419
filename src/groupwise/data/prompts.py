"""Turns a row into a `Prompt`. Its text or chat is rendered and tokenized once, for sampler and trainer alike."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from groupwise.data import pictures
from groupwise.data.chat.messages import as_chat, normalized_messages, tools_in, with_system_column
from groupwise.data.chat.template import Chat
from groupwise.data.checksums import digest
from groupwise.data.image_inputs import ImageEncoder
from groupwise.data.prompt_template import columns_in, filled
from groupwise.errors import GroupwiseError, quoted
from groupwise.special_tokens import Authored
from groupwise.types import MISSING, Message, Prompt, find_column, find_field

_NEEDS_VISION = "Reading one takes a vision-language model, with its processor as the tokenizer."


@dataclass(frozen=True)
class PromptEncoder:
    """The tokenizer and prompt settings with which rows become prompts. Call it with a row."""

    tokenizer: PreTrainedTokenizerBase
    prompt_column: str = "prompt"
    system_prompt: str | None = None
    use_chat_template: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    prompt_template: str | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    prompt_optional: bool = False  # an environment or agent may supply the prompt
    image_encoder: ImageEncoder | None = None  # for a vision-language model
    is_read: Callable[[str], bool] = frozenset().__contains__  # whether a reward or environment names a column
    split_special_tokens: bool = True
    reads_tools: bool = True  # whether a row's `tools` column is listed in its prompt

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.chat_template_kwargs, self.tools, self.split_special_tokens)

    @property
    def columns(self) -> list[str]:
        """Returns the columns that every row must have."""
        if self.prompt_template is not None:
            return columns_in(self.prompt_template)
        return [] if self.prompt_optional else [self.prompt_column]

    @property
    def fields(self) -> list[str]:
        """Returns the columns that the prompt is built from, even where they are optional."""
        return self.columns or [self.prompt_column]

    def checksums(self, *, is_chat: bool) -> dict[str, str]:
        """Returns checksums of the tokenizer and the chat template.

        The prompts' own tokens are not used, since a template may write today's date.
        """
        sums = {"tokenizer": digest([len(self.tokenizer), self.tokenizer.encode(string.printable)])}
        return sums | ({"chat template": digest(self.tokenizer.chat_template)} if is_chat else {})

    def with_special_tokens_kept(self) -> "PromptEncoder":
        return replace(self, split_special_tokens=False)

    def pictures_of(self, source: str, row: Mapping[str, Any], folder: Path = Path()) -> list[Any]:
        """Checks a row's messages, tools and pictures, and returns the pictures. Nothing is tokenized or decoded."""
        content, listed = self.content(source, row)[1], self.listed_pictures(source, row)
        self.tools_of(source, row, content)
        messages = [] if self.is_plain(content) else self.messages(source, content)
        shown = self.with_pictures(source, messages, listed, folder)[1]
        for picture in shown:
            pictures.check_header(source, picture)
        return shown

    def __call__(self, source: str, row: Mapping[str, Any], folder: Path = Path()) -> Prompt:
        """Encodes a row. Its pictures are looked for in `folder` and checked; `with_images` then processes them."""
        column, content = self.content(source, row)
        columns, listed = {name: row[name] for name in row if name != column}, self.listed_pictures(source, row)
        tools = self.tools_of(source, row, content)
        if not content and not listed:
            return Prompt(source, content, (), columns, tuple(self.messages(source, [])), tools=tools)
        messages = [] if self.is_plain(content) and not tools else self.messages(source, content)
        messages, shown = self.with_pictures(source, messages, listed, folder)
        for picture in shown:
            pictures.opened(source, picture)
        if isinstance(content, str) and not messages:
            token_ids = self.plain(source, content)
        else:
            chat = self.chat.with_tools(tools)
            messages = chat.shown(source, messages)
            token_ids = chat.encode(source, chat.render(source, messages, prompting=True))["input_ids"]
        if not token_ids:
            raise GroupwiseError(f"{source}: the tokenizer makes no tokens of this prompt. Is it the model's own?")
        prompt = Prompt(source, content, tuple(token_ids), columns, tuple(messages), tuple(shown), tools=tools)
        if self.image_encoder is not None:
            self.image_encoder.check_marks(self.chat, prompt)
        return prompt

    def row_of(self, prompt: Prompt) -> dict[str, Any]:
        """Returns a prompt's columns together with the one that it was read from."""
        return ({self.prompt_column: prompt.content} if prompt.content else {}) | dict(prompt.columns)

    def with_images(self, prompt: Prompt) -> Prompt:
        return self.image_encoder.with_images(self.chat, prompt) if self.image_encoder and prompt.pictures else prompt

    def with_pictures(
        self, source: str, messages: list[Message], listed: Sequence[Any], folder: Path
    ) -> tuple[list[Message], list[Any]]:
        """Returns the messages with a part for each picture, and the pictures, located but not opened."""
        if not listed and not pictures.in_parts(messages):
            return messages, []
        if self.image_encoder is None:
            raise GroupwiseError(f"{source} has a picture. {_NEEDS_VISION}")
        messages = pictures.with_marks_as_parts(messages, self._picture_marks) if listed else messages
        messages, shown = pictures.placed(source, messages, listed)
        return messages, [pictures.located(source, picture, folder) for picture in shown]

    def tools_of(self, source: str, row: Mapping[str, Any], content: Any) -> tuple[Mapping[str, Any], ...]:
        """Returns the tool schemas that a row lists, unless its prompt is plain text that already names them."""
        if not self.reads_tools or "tools" in self.columns or not (tools := tools_in(source, row)):
            return ()
        names = [tool["function"]["name"] for tool in tools]
        if self.is_plain(content) and all(re.search(rf"[\"']{re.escape(name)}[\"']", content) for name in names):
            return ()
        if "tools" in (self.chat_template_kwargs or {}):
            raise GroupwiseError(f"chat_template_kwargs has 'tools', which would hide those of {source}. Remove it.")
        known = [tool["function"]["name"] for tool in self.tools]
        if known and (unknown := [name for name in names if name not in known]):
            raise GroupwiseError(
                f"{source} lists the tool {quoted(unknown[0])}, which the trainer cannot run. It has: "
                f"{', '.join(known)}. Add that tool, or rename the column 'tools'."
            )
        return tools

    def listed_pictures(self, source: str, row: Mapping[str, Any]) -> list[Any]:
        self.refuse_unseen_pictures(source, row)
        return pictures.in_columns(source, row) if self.image_encoder else []

    def refuse_unseen_pictures(self, source: str, row: Mapping[str, Any]) -> None:
        """Refuses a picture that neither the model nor a reward would get."""
        for column in pictures.unseen_columns(row, by_a_vision_model=self.image_encoder is not None):
            if column not in self.columns and not self.is_read(column):
                fix = "Name the column 'image'." if self.image_encoder else _NEEDS_VISION
                raise GroupwiseError(
                    f"{source} has a picture in {column!r}, which the model would not be shown. {fix} If only a reward "
                    "needs it, name that column among the reward's parameters. Otherwise remove it."
                )

    def content(self, source: str, row: Mapping[str, Any]) -> tuple[str | None, str | list[Message]]:
        """Returns the name of the row's prompt column, if it has one, and the prompt's text or messages."""
        column = find_column(row, self.prompt_column)
        if self.prompt_template is not None:
            content = filled(self.prompt_template, source, row, self.chat.special.escaped)
        elif (content := find_field(row, self.prompt_column)) is MISSING:
            if self.prompt_optional:
                return None, ""
            raise GroupwiseError(
                f"{source} has no column {self.prompt_column!r}. It has: {', '.join(map(str, row)) or 'none'}. "
                "Set prompt_column to the one that holds the prompt."
            )
        if not (read := content.strip() and content if isinstance(content, str) else as_chat(content)):
            raise GroupwiseError(
                f"{source}: {column or self.prompt_column!r} must be text that is not empty, or a list of messages "
                f"with a role and content each, not {quoted(content)}."
            )
        if isinstance(read, list) and "from" in content[0]:
            return column, _asked_in(read, row)
        return column, read

    def is_plain(self, content: str | Sequence[Message]) -> bool:
        """Returns whether a prompt is tokenized without the chat template.

        A vision model's never is: its rows are chats whether they have a picture or not.
        """
        return isinstance(content, str) and not (self.use_chat_template or self.system_prompt or self.image_encoder)

    def plain(self, source: str, text: str) -> list[int]:
        if self.chat_template_kwargs:
            raise GroupwiseError(
                f"chat_template_kwargs has no effect on the plain text of {source}. Set use_chat_template."
            )
        return self.with_bos(source, text)

    def with_bos(self, source: str, text: str) -> list[int]:
        # Only the tokenizer's BOS is wanted: an EOS would end the prompt, and the text may bring its own BOS.
        token_ids, bos = self.chat.encode(source, text)["input_ids"], self.tokenizer.bos_token_id
        return [bos, *token_ids] if self._adds_bos and token_ids[:1] != [bos] else token_ids

    def messages(self, source: str, content: str | Sequence[Message]) -> list[Message]:
        """Returns the content as normalised messages, after the system prompt if one is set."""
        messages = normalized_messages(
            source, [{"role": "user", "content": content}] if isinstance(content, str) else content
        )
        if self.system_prompt is None:
            return messages
        if messages and messages[0]["role"] == "system":
            raise GroupwiseError(f"{source} has a system message of its own. Remove that, or system_prompt.")
        return [{"role": "system", "content": Authored(self.system_prompt)}, *messages]

    @cached_property
    def _picture_marks(self) -> list[str]:
        return self.image_encoder.marks(self.chat) if self.image_encoder else []

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]


def _asked_in(conversation: list[Message], row: Mapping[str, Any]) -> list[Message]:
    """Returns the prompt of a ShareGPT row. A final assistant message is a whole answer, not a prefill, so it goes."""
    is_answered = len(conversation) > 1 and conversation[-1]["role"] == "assistant"
    return with_system_column(conversation[:-1] if is_answered else conversation, row)
