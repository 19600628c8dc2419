"""The sampler's interface, and what every sampler does before and after its engine runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import torch
from transformers import PreTrainedTokenizerBase

from groupwise.sampling.draft import Draft, StopRule
from groupwise.sampling.settings import SamplingSettings
from groupwise.types import Group, Prompt

# Writes every draft of every group to its end.
Engine = Callable[[Sequence[list[Draft]], SamplingSettings], None]


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    tokenizer: PreTrainedTokenizerBase
    stop_ids: set[int]

    def sample(
        self, prompts: Sequence[Prompt], group_size: int, settings: SamplingSettings, *, seed: str, policy_version: int
    ) -> list[Group]:
        """The same `seed` repeats the draws. No global random state is read or changed."""
        stop = StopRule(settings, self.stop_ids, self.tokenizer)
        groups = [
            [Draft(prompt, Random(f"{seed}/{row}/{member}"), stop) for member in range(group_size)]
            for row, prompt in enumerate(prompts)
        ]
        with torch.no_grad():
            self.engine(groups, settings)
        return [
            Group(prompt, tuple(draft.rollout(policy_version) for draft in drafts))
            for prompt, drafts in zip(prompts, groups, strict=True)
        ]
