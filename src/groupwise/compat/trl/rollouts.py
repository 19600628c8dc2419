"""Sampling and scoring by TRL's conventions."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from groupwise.compat.trl.episodes import EpisodeSetup, TrlEpisode
from groupwise.compat.trl.scoring import TrlScorer
from groupwise.envs.episode import EpisodeConfig, grouped
from groupwise.errors import GroupwiseError
from groupwise.rollout.sampler import Sampler
from groupwise.rollout.worker import Assignment, RolloutWorker
from groupwise.types import Group, Message, Prompt, Rollout, Turn

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


@dataclass(frozen=True)
class TrlRolloutWorker(RolloutWorker):
    """Samples as TRL does, and leaves each completion's reward arguments with the scorer."""

    setup: EpisodeSetup
    scorer: TrlScorer
    rollout_func: Callable[[list[Any]], Any] | None

    def sample(self, assignment: Assignment) -> list[Group]:
        assignment, groups = replace(assignment, on_finished=None), list[Group]()  # TRL's rewards take whole batches
        self.backend.each(assignment.step, lambda sampler: groups.extend(self._sample_own(assignment, sampler)))
        return assignment.numbered(groups)

    def _sample_own(self, assignment: Assignment, sampler: Sampler) -> list[Group]:
        self.setup.environments.free_all()
        self.scorer.rows = []
        if not assignment.places:
            return []
        if self.rollout_func is not None:
            return self._custom(assignment, sampler, self.rollout_func)
        if sampler.episodes is not None:
            return self._episodes(assignment, sampler, sampler.episodes)
        groups = assignment.sample(sampler)
        for prompt, group in zip(assignment.prompts, groups, strict=True):
            for rollout in group.rollouts:
                self._note(prompt, rollout.token_ids)
        return groups

    def _episodes(self, assignment: Assignment, sampler: Sampler, config: EpisodeConfig) -> list[Group]:
        episodes: list[TrlEpisode] = []

        def episode(*arguments: Any) -> TrlEpisode:
            episodes.append(TrlEpisode(self.setup, *arguments))
            return episodes[-1]

        groups = assignment.sample(replace(sampler, episodes=replace(config, episode=episode)))
        for each in episodes:
            messages = [message_of(sampler.tokenizer, *line, bool(config.toolbox.names)) for line in each.transcript]
            self._note(each.request.prompt, each.request.token_ids, each.instance, completions=messages)
        return groups

    def _custom(
        self, assignment: Assignment, sampler: Sampler, rollout_func: Callable[[list[Any]], Any]
    ) -> list[Group]:
        opened = [self.setup.opened(prompt) for prompt in assignment.prompts for _ in range(assignment.size)]
        rows = rows_of(rollout_func([deepcopy(prompt.content) for _, prompt in opened]), len(opened))
        stop_ids, pairs = {*sampler.tokens.stop, sampler.tokenizer.pad_token_id}, []
        for row, (instance, asked) in zip(rows, opened, strict=True):
            prompt, rollout = taken_from(row, asked, stop_ids, assignment.step)
            self.task.check_tokens(f"What rollout_func made of {prompt.source}", prompt.token_ids + rollout.token_ids)
            self._note(prompt, rollout.token_ids, instance, **row)
            pairs.append((prompt, rollout))
        groups = []
        for number, prompt in enumerate(assignment.prompts):
            prompts, rollouts = zip(*pairs[number * assignment.size : (number + 1) * assignment.size], strict=True)
            group = grouped(prompt, prompts, rollouts)
            groups.append(Group(replace(prompt, token_ids=group.prompt.token_ids), group.rollouts))
        return groups

    def _note(self, prompt: Prompt, written: Sequence[int], environment: Any = None, /, **given: Any) -> None:
        row = {name: value for name, value in prompt.columns.items() if name != "completion"} | given
        row |= {"prompts": deepcopy(prompt.content), "completion_ids": list(written)}
        if "completions" not in given:
            tokenizer = self.task.source.tokenizer
            row["completions"] = completion_of(tokenizer, prompt.content, prompt.token_ids, written)
        self.scorer.rows.append(row | ({"environments": environment} if self.setup.environments.given else {}))


def completion_of(tokenizer: Any, prompt: Any, before: Sequence[int], written: Sequence[int]) -> Any:
    """Returns a completion as TRL's rewards get it: text after a text prompt, and else a list of one message."""
    if isinstance(prompt, str):
        return tokenizer.decode(list(written), skip_special_tokens=True)
    return [_parsed(tokenizer, before, written) or _plain(tokenizer, written)]


def message_of(tokenizer: Any, message: Message, before: Sequence[int], written: Sequence[int], tools: bool) -> Message:
    """Returns one of an episode's messages as TRL has it. With `tools`, the reasoning has a key of its own."""
    if message["role"] != "assistant":
        return {key: value for key, value in message.items() if key != "tool_call_id"}
    calls = [{"type": "function", "function": call["function"]} for call in message.get("tool_calls", ())]
    if (shaped := _parsed(tokenizer, before, written)) is None:
        shaped = {"role": "assistant", "content": message["content"]} if calls else _plain(tokenizer, written)
        thought, closed, said = shaped["content"].partition("</think>")
        if tools and closed:
            shaped |= {"reasoning_content": thought.strip().removeprefix("<think>").strip(), "content": said.strip()}
    return shaped | ({"tool_calls": calls} if calls else {})


def _plain(tokenizer: Any, written: Sequence[int]) -> dict[str, Any]:
    return {"role": "assistant", "content": tokenizer.decode(list(written), skip_special_tokens=True)}


def _parsed(tokenizer: Any, before: Sequence[int], written: Sequence[int]) -> dict[str, Any] | None:
    """Has the tokenizer parse a turn, if it knows its model's format and this text keeps to it."""
    if getattr(tokenizer, "response_template", None) is not None:
        with suppress(ValueError, TypeError, KeyError):
            message = dict(tokenizer.parse_response(list(written), prefix=list(before)))
            return message | {"content": (message.get("content") or "").removesuffix(tokenizer.eos_token or "")}
    return None


def rows_of(returned: Any, count: int) -> list[dict[str, Any]]:
    """Splits what `rollout_func` returned by completion. A value that is not a list belongs to all of them."""
    if not isinstance(returned, Mapping) or not all(key in returned for key in _REQUIRED):
        raise GroupwiseError(f"rollout_func must return a dict with {', '.join(_REQUIRED)}, not {returned!r:.60}.")
    columns = {}
    for key, values in returned.items():
        per_row = isinstance(values, list) or (values is not None and key in (*_REQUIRED, "env_mask"))
        if per_row and len(values) != count:
            raise GroupwiseError(
                f"rollout_func returned {len(values)} {key} for {count} prompts. They arrive already repeated for "
                "num_generations, so return one completion for each."
            )
        columns[key] = values if per_row else [values] * count
    return [{key: values[row] for key, values in columns.items()} for row in range(count)]


def taken_from(row: dict[str, Any], prompt: Prompt, stop_ids: Collection[int], step: int) -> tuple[Prompt, Rollout]:
    """Takes a prompt and a rollout out of `row`. What is left in it is for the rewards."""
    prompt_ids, token_ids = (tuple(map(int, row.pop(key))) for key in _REQUIRED[:2])
    logps, own = row.pop("logprobs"), row.pop("env_mask", None)
    own = [True] * len(token_ids) if own is None else list(map(bool, own))
    logps = [None] * len(token_ids) if logps is None else logps
    if not prompt_ids or not any(own) or not len(own) == len(logps) == len(token_ids):
        raise GroupwiseError(
            f"For {prompt.source}, rollout_func returned {len(prompt_ids)} prompt_ids, {len(token_ids)} "
            f"completion_ids, {len(logps)} logprobs and an env_mask of {len(own)} with {sum(own)} of the model's. "
            "Return a prompt, at least one token of the model's, and one entry for each token of the completion."
        )
    known = tuple(float(logp) if mine and logp is not None else math.nan for logp, mine in zip(logps, own, strict=True))
    rollout = Rollout(token_ids, known, "", "stop" if token_ids[-1] in stop_ids else "length", step, _turns(own))
    return replace(prompt, token_ids=prompt_ids), rollout


def _turns(own: Sequence[bool]) -> tuple[Turn, ...]:
    runs = (list(places) for mine, places in groupby(range(len(own)), own.__getitem__) if mine)
    return tuple(Turn((places[0], places[-1] + 1)) for places in runs)
