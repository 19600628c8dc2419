"""Keeps a special token's text from becoming that token, so that data cannot forge a turn of a chat.

Untrusted text is escaped before the chat template sees it: the first character of each special token in it becomes a
private-use one. `SpecialTokens.encode` then reads the escaped ones as ordinary text, and the others as tokens.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from groupwise.errors import GroupwiseError

_PRIVATE_PLANE = 0xF0000
_TURNS = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]


class Authored(str):
    """A string whose special tokens are intended. `escaped` is the same text with those in embedded data escaped."""

    escaped: str

    def __new__(cls, text: str, escaped: str | None = None) -> "Authored":
        authored = super().__new__(cls, text)
        authored.escaped = str(text) if escaped is None else escaped
        return authored


class SpecialTokens:
    """The escaper and encoder of a tokenizer's special tokens.

    It also covers other added tokens with which the chat template marks turns, as DeepSeek's does.
    """

    def __init__(self, tokenizer: Any, *, split: bool = True) -> None:
        """Collects the tokens to escape. Without `split` there are none."""
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder if split else {}
        turns = _turn_marks(tokenizer) if self._added else ""
        self._ids = {
            token.content: number
            for number, token in self._added.items()
            if len(token.content.strip()) > 1
            and ord(token.content[0]) <= 0xFFFF
            and (token.special or (token.content in turns and re.fullmatch(r"(?!.*think)[<\[]\S+[>\]]", token.content)))
        }
        names = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._token, self._start = re.compile(f"({names})"), re.compile(f"(?={names}).", re.DOTALL)
        self._originals = {_PRIVATE_PLANE + ord(name[0]): name[0] for name in self._ids}
        self._firsts = set(self._originals.values())

    def escaped(self, value: Any) -> Any:
        """Escapes the special tokens in a string, or in every string inside lists and dicts."""
        if isinstance(value, Authored):
            return value.escaped
        if isinstance(value, str):
            may_have_one = any(first in value for first in self._firsts)
            return self._start.sub(lambda match: _escape(match[0]), value) if may_have_one else value
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def escaped_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Escapes every message except the assistant's, which keep their tokens since the model writes them."""
        return [each if each["role"] == "assistant" else self.escaped(each) for each in messages]

    def are_escaped_in(self, text: str) -> bool:
        return any(chr(point) in text for point in self._originals)

    def encode(self, text: str, *, offsets: bool = False) -> Mapping[str, Any]:
        """Tokenizes a rendered chat into `input_ids`, and `offset_mapping` with `offsets`. No BOS or EOS is added."""
        if not self.are_escaped_in(text):
            return self._tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=offsets)
        reader, ids_of_added = self._reader
        parts = self._token.split(text)
        swapped = "".join(_escape(p) if n % 2 else p.translate(self._originals) for n, p in enumerate(parts))
        found = reader.encode(swapped, add_special_tokens=False)
        token_ids, spans = [], []
        for token, (start, stop) in zip(found.ids, found.offsets, strict=True):
            if token not in ids_of_added and self._ids.get(swapped[start:stop]) == token:  # a Unigram model knows them
                pieces = [piece.id for letter in swapped[start:stop] for piece in reader.model.tokenize(letter)]
            else:
                pieces = [ids_of_added.get(token, token)]
            token_ids += pieces
            spans += [(start, stop)] * len(pieces)
        return {"input_ids": token_ids, "offset_mapping": spans, "encoding": found}

    @cached_property
    def _reader(self) -> tuple[Tokenizer, dict[Any, int]]:
        """Returns a tokenizer whose special tokens have their escaped names, and its added tokens' true ids."""
        if not self._tokenizer.is_fast:
            raise GroupwiseError(
                "The data holds a special token's text, and keeping that as text needs a fast tokenizer. Load one, or "
                "set split_special_tokens to False."
            )
        original = self._tokenizer.backend_tokenizer
        reader = Tokenizer(original.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(original, stage) is not None:
                setattr(reader, stage, getattr(original, stage))
        names = {n: _escape(t.content) if t.content in self._ids else t.content for n, t in self._added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        reader.add_tokens(
            [AddedToken(names[n], **{flag: getattr(token, flag) for flag in flags}) for n, token in self._added.items()]
        )
        return reader, {reader.token_to_id(name): number for number, name in names.items()}


def _escape(token: str) -> str:
    """Swaps a token's first character for a private-use one. The length is unchanged, so offsets stay valid."""
    return chr(_PRIVATE_PLANE + ord(token[0])) + token[1:]


def _turn_marks(tokenizer: Any) -> str:
    for messages in (_TURNS, _TURNS[1:]) if tokenizer.chat_template else ():
        with suppress(TemplateError, TypeError, ValueError):
            return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return ""
