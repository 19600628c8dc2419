"""The sampler's interface, and what every sampler does before and after its engine runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import torch
from transformers import PreTrainedTokenizerBase

from groupwise.sampling.draft import Draft, Exchange, StopRule, TokenRules, no_exchange
from groupwise.sampling.episode import Agent
from groupwise.sampling.episodes import Episodes
from groupwise.sampling.settings import SamplingSettings
from groupwise.types import Group, Prompt

# Writes every draft of every group to its end.
Engine = Callable[[Sequence[list[Draft]], SamplingSettings, Exchange], None]


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    tokenizer: PreTrainedTokenizerBase
    tokens: TokenRules
    agent: Agent | None = None  # makes each rollout an episode

    def sample(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        settings: SamplingSettings,
        *,
        seed: str,
        policy_version: int,
        rows: Sequence[int] = (),
    ) -> list[Group]:
        """The same `seed` repeats the draws. No global random state is read or changed.

        `rows` are the prompts' places in their batch, if they are only a rank's share of it.
        """
        if not prompts:
            return []
        plain, chat = (
            StopRule(settings, ids, self.tokenizer) for ids in (self.tokens.stop, self.tokens.stop_in_a_chat)
        )
        stops = [chat if prompt.messages or self.agent else plain for prompt in prompts]
        seeds = [f"{seed}/{row}" for row in rows or range(len(prompts))]
        groups = [
            [Draft(prompt, Random(f"{own}/{member}"), stop, banned=self.tokens.banned) for member in range(group_size)]
            for own, prompt, stop in zip(seeds, prompts, stops, strict=True)
        ]
        if self.agent is not None:
            return self._play(self.agent, groups, settings, seeds, policy_version)
        with torch.no_grad():
            self.engine(groups, settings, no_exchange)
        return [
            Group(prompt, tuple(draft.rollout(policy_version) for draft in drafts))
            for prompt, drafts in zip(prompts, groups, strict=True)
        ]

    def _play(
        self, agent: Agent, groups: list[list[Draft]], settings: SamplingSettings, names: list[str], policy_version: int
    ) -> list[Group]:
        played, at_once = [], max(agent.most_episodes // len(groups[0]), 1)
        seeds = [Random(f"{name}/environment").getrandbits(31) for name in names]
        for start in range(0, len(groups), at_once):
            part = slice(start, start + at_once)
            with Episodes(agent, groups[part], settings, self.tokens.stop_in_a_chat) as episodes, torch.no_grad():
                self.engine(episodes.open(seeds[part]), settings, episodes.exchange)
            played += episodes.groups(policy_version)
        return played
