"""A row becomes a prompt: its text or chat is rendered and tokenized once, for sampler and trainer alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from groupwise.data.chat import Chat
from groupwise.data.messages import is_chat, tidied
from groupwise.data.template import columns_in, filled
from groupwise.errors import GroupwiseError
from groupwise.types import Message, Prompt, find_column


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: PreTrainedTokenizerBase
    prompt_column: str = "prompt"
    system_prompt: str | None = None
    use_chat_template: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    prompt_template: str | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    prompt_optional: bool = False  # an environment may give it

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.chat_template_kwargs, self.tools)

    @property
    def columns(self) -> list[str]:
        """Those that a row must have."""
        if self.prompt_template is not None:
            return columns_in(self.prompt_template)
        return [] if self.prompt_optional else [self.prompt_column]

    def __call__(self, source: str, row: Mapping[str, Any]) -> Prompt:
        column, content = self.content(source, row)
        columns = {name: row[name] for name in row if name != column}
        if not content:
            return Prompt(source, content, (), columns, tuple(self.messages(source, [])))
        messages = [] if self.is_plain(content) else self.messages(source, content)
        if isinstance(content, str) and not messages:
            token_ids = self.plain(source, content)
        else:
            token_ids = self.chat.encode(source, self.chat.render(source, messages, prompting=True))["input_ids"]
        if not token_ids:
            raise GroupwiseError(f"{source}: the tokenizer makes no tokens of this prompt. Is it the model's own?")
        return Prompt(source, content, tuple(token_ids), columns, tuple(messages))

    def content(self, source: str, row: Mapping[str, Any]) -> tuple[str | None, str | list[Message]]:
        """The prompt, and the column that it takes the place of."""
        column = find_column(row, self.prompt_column)
        if self.prompt_template is not None:
            content = filled(self.prompt_template, source, row)
        elif column is not None:
            content = row[column]
        elif self.prompt_optional:
            return None, ""
        else:
            raise GroupwiseError(
                f"{source} has no column {self.prompt_column!r}. It has: {', '.join(map(str, row)) or 'none'}. "
                "Set prompt_column to the one that holds the prompt."
            )
        if not (content.strip() if isinstance(content, str) else is_chat(content)):
            raise GroupwiseError(
                f"{source}: {column or self.prompt_column!r} must be text that is not empty, or a list of messages "
                f"with a role and content each, not {content!r:.80}."
            )
        return column, content

    def is_plain(self, content: str | Sequence[Message]) -> bool:
        return isinstance(content, str) and not self.use_chat_template and self.system_prompt is None

    def plain(self, source: str, text: str) -> list[int]:
        if self.chat_template_kwargs:
            raise GroupwiseError(
                f"chat_template_kwargs has no effect on the plain text of {source}. Set use_chat_template."
            )
        # Only the tokenizer's BOS is wanted: an EOS would end the prompt, and the text may bring its own BOS.
        token_ids, bos = self.chat.encode(source, text)["input_ids"], self.tokenizer.bos_token_id
        return [bos, *token_ids] if self._adds_bos and token_ids[:1] != [bos] else token_ids

    def messages(self, source: str, content: str | Sequence[Message]) -> list[Message]:
        """With the system prompt."""
        messages = tidied(source, [{"role": "user", "content": content}] if isinstance(content, str) else content)
        if self.system_prompt is None:
            return messages
        if messages and messages[0]["role"] == "system":
            raise GroupwiseError(f"{source} has a system message of its own. Remove that, or system_prompt.")
        return [{"role": "system", "content": self.system_prompt}, *messages]

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
