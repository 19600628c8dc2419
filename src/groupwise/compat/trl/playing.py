"""Sampling and scoring by TRL's conventions. A rank scores what it has sampled, since environments stay with it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from groupwise.compat.trl import custom_rollouts
from groupwise.compat.trl.completions import completion_of, message_of
from groupwise.compat.trl.episodes import Stage, TrlEpisode
from groupwise.compat.trl.scoring import TrlScorer
from groupwise.reporting.records import plain
from groupwise.sampling.episode import Agent
from groupwise.sampling.episodes import grouped
from groupwise.sampling.sampler import Sampler
from groupwise.sampling.settings import SamplingSettings
from groupwise.training.player import Order, Player, Share
from groupwise.types import Group, Prompt


@dataclass(frozen=True)
class TrlPlayer(Player):
    """Leaves each completion's reward arguments with the scorer."""

    stage: Stage
    scorer: TrlScorer
    rollout_func: Callable[[list[Any]], Any] | None

    def sample(
        self, prompts: Sequence[Prompt], size: int, settings: SamplingSettings, seed: str, step: int
    ) -> list[Group]:
        order = self.order(prompts, size, settings, seed, step)
        return order.groups(self.sampler.each(step, partial(self._fill, order)))

    def said(self, groups: Sequence[Group]) -> list[tuple[Any, Any]]:
        """The prompts and completions of the groups that were sampled last, from all ranks."""
        own = [(plain(row["prompts"]), plain(row["completions"])) for row in self.scorer.rows]
        by_rank, owners = list(map(iter, self.ranks.gather(own))), self.ranks.owners([1] * len(groups))
        return [next(by_rank[owner]) for owner, group in zip(owners, groups, strict=True) for _ in group.rollouts]

    def _fill(self, order: Order, sampler: Sampler) -> Share:
        self.stage.environments.free_all()
        self.scorer.rows = []
        if not order.places:
            return {}
        if self.rollout_func is not None:
            return self._custom(order, sampler, self.rollout_func)
        if sampler.agent is not None:
            return self._played(order, sampler, sampler.agent)
        share = order.fill(sampler)
        for place, (_, rollouts) in share.items():
            for rollout in rollouts:
                self._note(order.prompts[place], rollout.token_ids)
        return share

    def _played(self, order: Order, sampler: Sampler, agent: Agent) -> Share:
        episodes: list[TrlEpisode] = []

        def episode(*arguments: Any) -> TrlEpisode:
            episodes.append(TrlEpisode(self.stage, *arguments))
            return episodes[-1]

        share = order.fill(replace(sampler, agent=replace(agent, episode=episode)))
        for each in episodes:
            messages = [message_of(sampler.tokenizer, *line, bool(agent.toolbox.names)) for line in each.transcript]
            self._note(each.draft.prompt, each.draft.token_ids, each.instance, completions=messages)
        return share

    def _custom(self, order: Order, sampler: Sampler, rollout_func: Callable[[list[Any]], Any]) -> Share:
        opened = [self.stage.opened(order.prompts[place]) for place in order.places for _ in range(order.size)]
        rows = custom_rollouts.rows_of(rollout_func([deepcopy(prompt.content) for _, prompt in opened]), len(opened))
        stop_ids, pairs = {*sampler.tokens.stop, sampler.tokenizer.pad_token_id}, []
        for row, (instance, asked) in zip(rows, opened, strict=True):
            prompt, rollout = custom_rollouts.taken_from(row, asked, stop_ids, order.step)
            self.task.check_tokens(f"What rollout_func made of {prompt.source}", prompt.token_ids + rollout.token_ids)
            self._note(prompt, rollout.token_ids, instance, **row)
            pairs.append((prompt, rollout))
        share: Share = {}
        for number, place in enumerate(order.places):
            prompts, rollouts = zip(*pairs[number * order.size : (number + 1) * order.size], strict=True)
            group = grouped(order.prompts[place], prompts, rollouts)
            share[place] = {"token_ids": group.prompt.token_ids}, group.rollouts
        return share

    def _note(self, prompt: Prompt, written: Sequence[int], environment: Any = None, /, **given: Any) -> None:
        row = {name: value for name, value in prompt.columns.items() if name != "completion"} | given
        row |= {"prompts": deepcopy(prompt.content), "completion_ids": list(written)}
        if "completions" not in given:
            tokenizer = self.task.source.tokenizer
            row["completions"] = completion_of(tokenizer, prompt.content, prompt.token_ids, written)
        self.scorer.rows.append(row | ({"environments": environment} if self.stage.environments.given else {}))

    def _own(self, costs: list[int]) -> list[int]:
        return super()._own([1] * len(costs))
