"""Turns a prompt's pictures into a vision model's inputs.

These are large, so they are made when the prompt is drawn.
"""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import torch
from transformers import BatchEncoding

from groupwise.data.chat.template import Chat
from groupwise.data.pictures import opened
from groupwise.errors import GroupwiseError, optional_package
from groupwise.types import Images, Prompt

_AROUND = "5170382"


@dataclass(frozen=True)
class ImageEncoder:
    """A vision-language model's processor, applied to prompts."""

    processor: Any
    placeholders: Collection[int]  # the token ids whose embeddings a picture's features replace

    def with_images(self, chat: Chat, prompt: Prompt) -> Prompt:
        """Runs the processor, and returns the prompt with expanded image placeholders and the processor's tensors."""
        text = chat.with_tools(prompt.tools).render(prompt.source, prompt.messages, prompting=True)
        pictures = [opened(prompt.source, picture) for picture in prompt.pictures]
        processor = self.processor
        if chat.special.are_escaped_in(text):
            processor = copy(processor)
            processor.tokenizer = _ReadsEscapes(chat)
        try:
            made = processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
        except (ValueError, IndexError, StopIteration) as error:
            raise GroupwiseError(f"{prompt.source}: the model's processor refuses this row: {error}") from error
        token_ids = tuple(made["input_ids"][0].tolist())
        places = tuple(place for place, token in enumerate(token_ids) if token in self.placeholders)
        if not places:
            raise GroupwiseError(f"{prompt.source}: the model's chat template leaves the pictures out. Use its own.")
        digest = sha256(repr(token_ids[: places[-1]]).encode())
        for value in made.values():
            if torch.is_tensor(value) and value.shape != made["input_ids"].shape:
                digest.update(value.contiguous().numpy().tobytes())
        key = -1 - int.from_bytes(digest.digest()[:7])
        return replace(prompt, token_ids=token_ids, images=Images(key, places, dict(made)))

    def marks(self, chat: Chat) -> list[str]:
        """Returns the strings that stand for a picture in text: the template's own, the image token and <image>."""
        around = [{"type": "text", "text": _AROUND}]
        written = chat.render("A picture", [{"role": "user", "content": [*around, {"type": "image"}, *around]}])
        between = written.partition(_AROUND)[2].rpartition(_AROUND)[0].strip()
        return [str(each) for each in (between, getattr(self.processor, "image_token", None), "<image>") if each]

    def check_marks(self, chat: Chat, prompt: Prompt) -> None:
        """Checks, before the processor runs, that the prompt has one image token for each picture."""
        mark = getattr(self.processor, "image_token", None)
        if mark and prompt.pictures:
            found = chat.render(prompt.source, prompt.messages, prompting=True).count(str(mark))
            if found != len(prompt.pictures):
                raise GroupwiseError(
                    f"{prompt.source} has {len(prompt.pictures)} picture(s), and its chat has {mark} {found} time(s). "
                    "Write <image> for each picture, in a user's message, and the mark nowhere else."
                )
        elif not prompt.pictures and (
            any(token in self.placeholders for token in prompt.token_ids) or (mark and str(mark) in str(prompt.content))
        ):
            raise GroupwiseError(f"{prompt.source} has an image placeholder in its text, and no picture. Remove it.")

    def trial(self, chat: Chat) -> Prompt:
        """Returns a prompt with a noise picture, for the start-up check.

        The picture is not square, so that rows and columns have different positions.
        """
        noise = torch.randint(256, (56 * 168 * 3,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
        picture = optional_package("PIL.Image", "vision").frombytes("RGB", (168, 56), noise.numpy().tobytes())
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what is it?"}]}
        return self.with_images(chat, Prompt("A trial picture", "", (), {}, (message,), (picture,)))


class _ReadsEscapes:
    """A stand-in for the processor's tokenizer that reads escaped special tokens as text.

    The processor calls it with a chat's text once the image placeholders are expanded.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chat.tokenizer, name)

    def __call__(self, text: Any, **options: Any) -> Any:
        tokenizer, special = self._chat.tokenizer, self._chat.special
        if not isinstance(text, list) or not text or not all(map(special.are_escaped_in, text)):
            return tokenizer(text, **options)
        read = list(map(special.encode, text))
        rows = {"input_ids": [each["input_ids"] for each in read]}
        rows["attention_mask"] = [[1] * len(token_ids) for token_ids in rows["input_ids"]]
        return BatchEncoding(rows, [each["encoding"] for each in read], options.get("return_tensors"))
