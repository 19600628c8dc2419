"""A prompt's pictures as the model's inputs. They are large, so they are made only when the prompt is drawn."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import torch

from groupwise.data.chat import Chat
from groupwise.data.pictures import opened
from groupwise.errors import GroupwiseError, optional_package
from groupwise.types import Images, Prompt


@dataclass(frozen=True)
class Sight:
    processor: Any
    placeholders: Collection[int]  # the token ids whose embeddings a picture's features replace

    def seen(self, chat: Chat, prompt: Prompt) -> Prompt:
        """With its placeholders written out, and all else that the processor makes."""
        text = chat.render(prompt.source, prompt.messages, prompting=True)
        pictures = [opened(prompt.source, picture) for picture in prompt.pictures]
        try:
            made = self.processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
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

    def check_marks(self, chat: Chat, prompt: Prompt) -> None:
        """Before the processor runs, the text must have one mark for each picture."""
        mark = getattr(self.processor, "image_token", None)
        if mark and prompt.pictures:
            found = chat.render(prompt.source, prompt.messages, prompting=True).count(str(mark))
            if found != len(prompt.pictures):
                raise GroupwiseError(
                    f"{prompt.source} has {len(prompt.pictures)} picture(s), and its chat has {mark} {found} time(s). "
                    "The chat template writes that, so remove it from the text."
                )
        elif not prompt.pictures and any(token in self.placeholders for token in prompt.token_ids):
            raise GroupwiseError(f"{prompt.source} has an image placeholder in its text, and no picture. Remove it.")

    def trial(self, chat: Chat) -> Prompt:
        """For the load-time check. It is not square, so that rows and columns have different positions."""
        noise = torch.randint(256, (56 * 168 * 3,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
        picture = optional_package("PIL.Image", "vision").frombytes("RGB", (168, 56), noise.numpy().tobytes())
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what is it?"}]}
        return self.seen(chat, Prompt("A trial picture", "", (), {}, (message,), (picture,)))
