"""The episodes of some groups, each of which advances as soon as its own reply has come."""

import math
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from time import monotonic

from groupwise.calling import described
from groupwise.errors import warn
from groupwise.sampling.draft import Draft
from groupwise.sampling.episode import Agent, Episode
from groupwise.sampling.settings import SamplingSettings
from groupwise.types import Group, Prompt, Rollout, shared_length

# Replies this quick all join the very next pass, so batches do not depend on timing and a run repeats bit for bit.
_PATIENCE = 0.25
_CLOSING_SECONDS = 10


class Episodes:
    def __init__(
        self, agent: Agent, groups: Sequence[list[Draft]], settings: SamplingSettings, stop_ids: Collection[int]
    ) -> None:
        self._groups, self._rows, self._timeout = (
            groups,
            [drafts[0].prompt for drafts in groups],
            settings.episode_timeout,
        )
        make = agent.episode or Episode
        self._episodes = {draft: make(agent, draft, settings, stop_ids) for drafts in groups for draft in drafts}
        self._agent, self._patient = agent, True

    def __enter__(self) -> "Episodes":
        return self

    def __exit__(self, *_: object) -> None:
        closings = [closing for episode in self._episodes.values() if (closing := episode.close()) is not None]
        for closing in wait(closings, _CLOSING_SECONDS).done:
            if (error := closing.exception()) is not None:
                warn(f"Closing an environment raised {described(error)}.", on_any_rank=True)
                break

    def open(self, seeds: Sequence[int]) -> list[list[Draft]]:
        """Resets the environments, with one seed for each group. Returns the drafts by the prompt they start from."""
        for drafts, seed in zip(self._groups, seeds, strict=True):
            for draft in drafts:
                self._episodes[draft].reset(seed)
        wait([episode.pending for episode in self._episodes.values()], self._timeout)
        by_start: dict[tuple[int, tuple[int, ...]], list[Draft]] = {}
        for number, drafts in enumerate(self._groups):
            for draft in drafts:
                self._episodes[draft].start()
                by_start.setdefault((number, draft.prompt.token_ids), []).append(draft)
        return list(by_start.values())

    def exchange(self, drafts: Sequence[Draft]) -> None:
        episodes = [self._episodes[draft] for draft in drafts]
        for episode in episodes:
            if episode.draft.finish_reason is not None and not episode.draft.waiting and not episode.over:
                episode.send_turn()
        waiting = [episode for episode in episodes if episode.draft.waiting]
        if waiting and self._patient:  # only until one is late, so that slow tools cost the others this once
            self._patient = not wait([episode.pending for episode in waiting], _PATIENCE).not_done
        while waiting:
            for episode in waiting:
                if episode.pending.done() or monotonic() >= episode.deadline:
                    episode.take_reply()
            waiting = [episode for episode in waiting if episode.draft.waiting]
            if not waiting or any(draft.finish_reason is None for draft in drafts):
                return
            left = min(episode.deadline for episode in waiting) - monotonic()
            wait([episode.pending for episode in waiting], max(left, 0), FIRST_COMPLETED)

    def groups(self, policy_version: int) -> list[Group]:
        if troubles := [episode.trouble for episode in self._episodes.values() if episode.trouble]:
            is_scored = self._agent.environment is not None and not isinstance(self._agent.on_error, str)
            fate = "get on_reward_error for that move" if is_scored else "are left unscored"
            consequence = f"Such episodes {fate}, and episodes/failed counts them."
            warn(f"An episode {troubles[0]}. {consequence}", on_any_rank=True)
        groups = []
        for row, drafts in zip(self._rows, self._groups, strict=True):
            rollouts = [self._episodes[draft].rollout(policy_version) for draft in drafts]
            groups.append(grouped(row, [draft.prompt for draft in drafts], rollouts))
        if oversized := [each.oversized_reply for g in groups for each in g.rollouts if each.oversized_reply]:
            _warn_once(self._agent.warned, oversized[0])
        return groups


def _warn_once(warned: set[str], reply: str) -> None:
    if (whose := reply.partition("-character")[2]) not in warned:
        warned.add(whose)
        warn(
            f"An episode ended early, since {reply} is longer than a whole episode may be. Have it return less. "
            "episodes/oversized_replies counts such episodes.",
            on_any_rank=True,
        )


def grouped(row: Prompt, prompts: Sequence[Prompt], rollouts: Sequence[Rollout]) -> Group:
    """Each rollout started from a prompt of its own. They differ if an environment does not follow its seed."""
    if len(starts := {prompt.token_ids for prompt in prompts}) == 1:
        return Group(prompts[0], tuple(rollouts))
    shared = shared_length(min(starts), max(starts))
    with_starts = (_from(shared, *each) for each in zip(prompts, rollouts, strict=True))
    return Group(replace(row, token_ids=prompts[0].token_ids[:shared]), tuple(with_starts))


def _from(shared: int, prompt: Prompt, rollout: Rollout) -> Rollout:
    """The rollout with its first observation, which its group's prompt does not hold."""
    own = prompt.token_ids[shared:]
    return replace(
        rollout,
        token_ids=own + rollout.token_ids,
        logps=(math.nan,) * len(own) + rollout.logps,
        turns=tuple(replace(turn, span=(turn.span[0] + len(own), turn.span[1] + len(own))) for turn in rollout.turns),
        messages=(*prompt.messages[-1:], *rollout.messages),
    )
