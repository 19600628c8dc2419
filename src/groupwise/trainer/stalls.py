"""Stops a run that has long had nothing to learn from, so that it cannot go on for ever and end as if it had learnt."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from groupwise.errors import GroupwiseError
from groupwise.learner.batch import Batch
from groupwise.runtime.distributed import Ranks
from groupwise.types import Collected, Rollout, rollouts_of

LIMIT = 200  # completions, or calls to one tool, in a row


class Stalled(GroupwiseError):
    on_every_rank = True  # each counts the completions of all, and so finds the same


@dataclass(slots=True)
class _Streak:
    length: int = 0
    first_error: str | None = None

    def extend(self, count: int, error: str | None) -> None:
        self.length, self.first_error = self.length + count, self.first_error or error


class StallGuard:
    """Counts useless completions and failed tool calls in a row. One useful one in a batch ends a streak."""

    def __init__(self) -> None:
        self._useless, self._masked, self._not_finite = _Streak(), 0, 0
        self._tools: defaultdict[str, _Streak] = defaultdict(_Streak)

    def add_batch(self, collected: Collected, batch: Batch, *, has_a_teacher: bool) -> None:
        rollouts, scores, share = rollouts_of(collected.scores.groups), collected.scores, collected.share
        masked = (~batch.mask.any(1)).tolist()
        rows = scores.rows() if collected.advantages is None and not has_a_teacher else []
        unscored = [all(score is None for score in row) for row in rows] or [False] * len(masked)
        failed, useless = sum(each.failed for each in rollouts), sum(map(max, masked, unscored))
        if max(scores.failed, share.sum(failed), share.sum(useless)) >= share.total:  # a failure may have a score
            causes = (r.error or (r.oversized_reply and f"An episode ended at {r.oversized_reply}") for r in rollouts)
            self._useless.extend(share.total, scores.first_error or _first(share.gather(_first(causes))))
            self._masked += share.sum(sum(masked))
        else:
            self._useless, self._masked = _Streak(), 0

        own, by_tool = defaultdict(list), defaultdict(list)
        for name, error in (call for each in rollouts for turn in each.turns for call in turn.tool_outcomes):
            own[name].append(error)
        for sent in share.gather({name: (len(each), each[0] if all(each) else None) for name, each in own.items()}):
            for name, calls in sent.items():
                by_tool[name].append(calls)
        for name, by_rank in by_tool.items():
            counts, errors = zip(*by_rank, strict=True)
            if all(errors):
                self._tools[name].extend(sum(counts), errors[0])
            else:
                self._tools.pop(name, None)

    def add_update(self, completions: int, grad_norm: float) -> None:
        if grad_norm != 0:  # a tied batch says nothing either way
            self._not_finite = 0 if math.isfinite(grad_norm) else self._not_finite + completions

    def check(self) -> None:
        if (cause := self._cause()) is not None:
            culprits = [f"tool {name}" for name, streak in self._tools.items() if streak.length >= LIMIT]
            culprits += ["reward", "tool", "environment", "agent"] * (self._useless.length >= LIMIT and not culprits)
            vars(self).update(vars(StallGuard()))  # train() may be called again, once the cause is fixed
            raise Stalled(f"The run has stopped, since it is learning nothing. {cause}").caused_by(*culprits)

    def _cause(self) -> str | None:
        for name, streak in self._tools.items():
            if streak.length >= LIMIT:
                return (
                    f"The last {streak.length:,} calls to the tool {name!r} all raised. The first raised "
                    f"{streak.first_error}. Fix the tool, or raise ValueError where the model's arguments are to blame."
                )
        if (count := self._useless.length) >= LIMIT:
            if self._masked > count / 2 and not self._useless.first_error:
                return (
                    f"Of the last {count:,} completions, {self._masked:,} were cut off and masked, and none was "
                    "trained on. Raise max_new_tokens, or set the objective's mask_truncated_completions to False. "
                    "Either makes it another run, which needs another output_dir, and can go on with resume_from."
                )
            why = self._useless.first_error or "Every reward returned None"
            return (
                f"The last {count:,} completions were all unscored, failed or masked. {why}. "
                "Fix that, and run this again."
            )
        if self._not_finite >= LIMIT:
            return (
                f"The gradient of the last {self._not_finite:,} completions was not finite. Lower learning_rate, set "
                "bf16 to False, and check any surrogate of your own."
            )
        return None


def check_first_batch(rollouts: Sequence[Rollout], ranks: Ranks) -> None:
    """Raises if the environment or the agent has failed in every episode, on every rank."""
    if ranks.sum(sum(each.finish_reason != "error" and not each.agent_failed for each in rollouts)):
        return
    if why := _first(ranks.gather(_first(each.error for each in rollouts if each.agent_failed))):
        raise GroupwiseError(f"Every episode of the first batch failed. {why}.").caused_by("agent")
    raise GroupwiseError(
        "The environment's step raised in every episode of the first batch; the warning above says why. It must "
        "answer any text that a model can write."
    ).caused_by("environment")


def _first(errors: Iterable[str | None]) -> str | None:
    return next(filter(None, errors), None)
