"""A row becomes a prompt: its text or chat is rendered and tokenized once, for sampler and trainer alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from groupwise.data.template import columns_in, filled
from groupwise.errors import GroupwiseError
from groupwise.types import Message, Prompt, find_column

_MAX_CHARACTERS = 5_000_000  # about a million tokens


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: PreTrainedTokenizerBase
    prompt_column: str = "prompt"
    system_prompt: str | None = None
    use_chat_template: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    prompt_template: str | None = None

    @property
    def columns(self) -> list[str]:
        """Those that a prompt is made from."""
        return [self.prompt_column] if self.prompt_template is None else columns_in(self.prompt_template)

    def __call__(self, source: str, row: Mapping[str, Any]) -> Prompt:
        if self.prompt_template is not None:
            row = {
                **row,
                find_column(row, self.prompt_column) or self.prompt_column: filled(self.prompt_template, source, row),
            }
        column = find_column(row, self.prompt_column)
        if column is None:
            raise GroupwiseError(
                f"{source} has no column {self.prompt_column!r}. It has: {', '.join(map(str, row)) or 'none'}. "
                "Set prompt_column to the one that holds the prompt."
            )
        content = row[column]
        if not (content.strip() if isinstance(content, str) else _is_chat(content)):
            raise GroupwiseError(
                f"{source}: {column!r} must be text that is not empty, or a list of messages with a role and "
                f"content each, not {content!r:.80}."
            )
        token_ids = self._plain(source, content) if self.is_plain(content) else self._chat(source, content)
        if not token_ids:
            raise GroupwiseError(f"{source}: the tokenizer makes no tokens of this prompt. Is it the model's own?")
        return Prompt(source, content, tuple(token_ids), {name: row[name] for name in row if name != column})

    def is_plain(self, content: str | Sequence[Message]) -> bool:
        return isinstance(content, str) and not self.use_chat_template and self.system_prompt is None

    def _plain(self, source: str, text: str) -> list[int]:
        if self.chat_template_kwargs:
            raise GroupwiseError(
                f"chat_template_kwargs has no effect on the plain text of {source}. Set use_chat_template."
            )
        # Only the tokenizer's BOS is wanted: an EOS would end the prompt, and the text may bring its own BOS.
        token_ids, bos = self._encode(source, text), self.tokenizer.bos_token_id
        return [bos, *token_ids] if self._adds_bos and token_ids[:1] != [bos] else token_ids

    def _chat(self, source: str, content: str | Sequence[Message]) -> list[int]:
        if not self.tokenizer.chat_template:
            raise GroupwiseError(
                f"{source} needs a chat template, and this tokenizer has none. Use an instruction-tuned model, "
                "or plain-text prompts without system_prompt and use_chat_template."
            )
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
        if self.system_prompt is not None:
            if messages[0]["role"] == "system":
                raise GroupwiseError(f"{source} has a system message of its own. Remove that, or system_prompt.")
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        started = messages[-1]["role"] == "assistant"
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not started,
                continue_final_message=started,
                **self.chat_template_kwargs or {},
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise GroupwiseError(f"{source}: the model's chat template refuses these messages: {error}") from error
        return self._encode(source, text)

    def _encode(self, source: str, text: str) -> list[int]:
        if len(text) > _MAX_CHARACTERS:
            raise GroupwiseError(
                f"{source}: the prompt has {len(text):,} characters, and the limit is {_MAX_CHARACTERS:,}. "
                "Remove the row, or check that the file has one prompt a row."
            )
        try:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except TypeError as error:
            raise GroupwiseError(f"{source}: the prompt is not valid Unicode text.") from error

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]


def _is_chat(content: Any) -> bool:
    def is_message(message: Any) -> bool:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            return False
        return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))

    return isinstance(content, list | tuple) and len(content) > 0 and all(map(is_message, content))
