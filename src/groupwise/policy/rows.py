"""What a policy scores: a prompt, its pictures and a completion."""

from collections.abc import Sequence
from typing import NamedTuple

from groupwise.policy.tree import TokenIds
from groupwise.types import Images


class Row(NamedTuple):
    prompt: TokenIds  # with the key of its `images` for each placeholder
    completion: TokenIds
    chosen: tuple[int, ...] = ()  # the places to score, counted from the prompt's start, if not just the completion
    images: Images | None = None

    @classmethod
    def of(
        cls, prompt: TokenIds, images: Images | None, completion: TokenIds = (), chosen: tuple[int, ...] = ()
    ) -> "Row":
        """From a prompt's real token ids."""
        return cls(images.keyed(prompt) if images else prompt, completion, chosen, images)

    @property
    def scored(self) -> Sequence[int]:
        return self.chosen or range(len(self.prompt), len(self.prompt) + len(self.completion))

    @property
    def targets(self) -> list[int]:
        token_ids = self.prompt + self.completion
        return [token_ids[place] for place in self.scored]

    @property
    def inputs(self) -> TokenIds:
        """The last token predicts nothing, so it needs no forward pass."""
        return self.prompt + self.completion[:-1]

    @property
    def real_inputs(self) -> list[int]:
        """With placeholders again in place of the key."""
        made = self.images.inputs["input_ids"][0].tolist() if self.images else []
        return [made[place] if token < 0 else token for place, token in enumerate(self.inputs)]
