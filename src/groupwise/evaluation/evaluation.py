"""Sampling and scoring held-out prompts, with settings of their own."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from statistics import fmean
from typing import Any

import numpy as np

from groupwise.calling import described, name_of
from groupwise.checks import number, whole
from groupwise.config import TrainConfig
from groupwise.data.checksums import contents_of, digest
from groupwise.data.feed import Feed
from groupwise.data.source import sources_of
from groupwise.engine.sampling_params import SamplingParams
from groupwise.envs.environment import may_read_seed
from groupwise.errors import GroupwiseError, unknown_name, warn
from groupwise.evaluation.metrics import HeldOut, Vote, default_vote, with_failures_scored
from groupwise.reporting.records import held_out_records, plain
from groupwise.rewards.answers import final_answer
from groupwise.rewards.scoring import Scorer
from groupwise.rollout.metrics import rewards_by_source, total_rewards
from groupwise.rollout.task import Task
from groupwise.rollout.worker import RolloutWorker
from groupwise.types import Group, Metrics, Prompt, Scores, find_column

KEYS = ("data", "samples", "threshold", "success_reward", "vote", *SamplingParams.names())
_ROW_IDS = ("id", "idx", "index", "uid", "uuid", "row", "copy")  # in which copies differ
_UNTRAINED = {"filter_correction": False}  # nothing reads these rollouts' log-probs
_LAST = (sys.maxsize, 0)  # as a prompt's order


class Evaluation:
    """Held-out data with its settings. Both are checked when it is made, and it can then be run many times."""

    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        data: Any,
        *,
        samples: int = 1,
        threshold: float | None = None,
        success_reward: str | None = None,
        vote: Vote | None = None,
        **sampling: Any,
    ) -> None:
        self._task, self._threshold = task, number()("threshold", 1.0 if threshold is None else threshold)
        if not (names := task.scorer.names):
            raise GroupwiseError("evaluate needs rewards or an environment. Give them to the Trainer too.")
        if success_reward is not None and success_reward not in names:
            raise unknown_name("success_reward", success_reward, names)
        self._success_reward = success_reward
        self._judged_by = _judged_by(task.scorer, success_reward, threshold)
        self._samples, self.settings = whole(at_least=1)("samples", samples), config.sampling(**sampling | _UNTRAINED)
        if vote is not None and not callable(vote):
            raise GroupwiseError(f"vote must be a function from a completion to its answer, not {vote!r:.60}.")
        if vote is not None and samples == 1:
            raise GroupwiseError("vote has no effect on one sample. Raise samples, or remove it.")
        if samples > 1 and self.settings.temperature == 0:
            warn(f"At temperature 0 a prompt's {samples} samples are alike, so pass@k is pass@1. Set temperature to 1.")
        self._vote = vote
        self._data = [replace(s, data=list(s.data)) if isinstance(s.data, Iterator) else s for s in sources_of(data)]
        self._unread = [self._read()]

    @cached_property
    def checksum(self) -> str:
        """A digest that differs between two evaluations whose figures cannot be compared."""
        too_long: list[Prompt] = []
        prompts = chain(self._read().one_pass(too_long), too_long)
        unset = [name for name in ("constraint", "thinking_budget") if getattr(self.settings, name) is None]
        names = [name for name in self.settings.names() if name not in ("episode_timeout", *_UNTRAINED, *unset)]
        settings = {name: getattr(self.settings, name) for name in names}
        rules = self._samples, self._threshold, self._judged_by, self._vote and name_of(self._vote), settings
        return digest([rules, [digest(contents_of(prompt, self._task.reads)) for prompt in prompts]])

    def measure(
        self, worker: RolloutWorker, step: int, weights: Sequence[float] | None, *, collects_records: bool = False
    ) -> tuple[HeldOut, Metrics]:
        """Samples and scores every prompt. One that is too long, and a completion that nothing scored, are failures.

        The figures cover all ranks. The records are this rank's, or with `collects_records` all are on the first.
        """
        at_once = worker.config.prompts_per_batch if self._task.encode.image_encoder else None  # pixels are large
        too_long, ranks, samples = list[Prompt](), worker.ranks, self._samples
        groups = [_without_pixels(group) for part in self._sampled(worker, step, at_once, too_long) for group in part]
        scores, rows = worker.score(groups, step, weights), ranks.share_of_rollouts(groups)
        filled, failed = with_failures_scored(scores.of_all_ranks(rows), len(too_long) * samples)
        totals = total_rewards(filled, [row // samples for row in range(len(failed))])

        # The first rank answers for the prompts that are too long, which come last.
        unanswered = [Group(replace(prompt, order=_LAST), ()) for prompt in too_long if ranks.leads]
        share = ranks.share_of_groups(own := [*groups, *unanswered])
        with ranks.failing_together():
            own_votes = [_numbered(self._votes(group)) or [None] * samples for group in own]
            names, votes = share.joined(self._names_of([group.prompt for group in own])), share.joined(own_votes)
        judged = {
            prefix: totals.rewards.numpy() if name is None else np.array(filled.by_reward[name], float)
            for prefix, name in self._judged_by.items()
        }
        held_out = HeldOut.of(
            names,
            totals.rewards.numpy().reshape(-1, samples),
            {prefix: self._successes(values, failed) for prefix, values in judged.items()},
            votes,
        )
        counts = {"prompts": len(held_out.sources), "prompts/too_long": len(too_long), "failed": fmean(failed)}
        counts |= {"rows": share.total, "completions/unscored": sum(failed) - len(too_long) * samples}
        rewards = share.own(totals.rewards.view(-1, samples).tolist())
        by_source = rewards_by_source((each.prompt for each in own for _ in range(samples)), chain(*rewards), share)
        records = held_out_records(own, scores, rewards)
        if collects_records and ranks.size > 1:
            records = list(ranks.to_the_first(plain(records), share))
        metrics = totals.metrics | held_out.metrics | worker.metrics(scores, rows) | by_source | counts
        return replace(held_out, records=records), scores.beside(metrics)

    def in_batches(
        self,
        worker: RolloutWorker,
        step: int,
        weights: Sequence[float] | None,
        size: int,
        on_batch: Callable[[Scores], object],
    ) -> tuple[Scores, Metrics]:
        """Samples and scores `size` prompts at a time. Returns all ranks' scores, and a training batch's metrics."""
        parts, too_long = list[Scores](), list[Prompt]()
        for groups in self._sampled(worker, step, size, too_long, numbered=True):
            on_batch(scores := worker.score(groups, step, weights))
            parts.append(replace(scores, groups=list(map(_without_pixels, groups))))
        own = Scores.joined(parts)
        scores = own.of_all_ranks(share := worker.ranks.share_of_rollouts(own.groups))
        counted = with_failures_scored(scores, len(too_long) * self._samples)[0] if too_long else scores
        totals = total_rewards(counted, [row // self._samples for row in range(len(counted.rows()))])
        return scores, totals.metrics | worker.metrics(own, share)

    def _sampled(
        self, worker: RolloutWorker, step: int, size: int | None, too_long: list[Prompt], *, numbered: bool = False
    ) -> Iterator[list[Group]]:
        """Yields this rank's groups of `size` prompts at a time, seeded by the batch's number or its first row's."""
        feed, done, number = self._unread.pop() if self._unread else self._read(), 0, 0
        prompts = feed.one_pass(too_long)
        while part := list(islice(prompts, size)):
            seed = f"{worker.config.seed}/evaluation" + (f"+{number}" if numbered else f"+{done}" * bool(done))
            yield worker.sample(worker.assign(part, self._samples, self.settings, seed, step, start_rewards=True))
            done, number = done + len(part), number + 1
        _warn_of_long_prompts(too_long)

    def _successes(self, judged: np.ndarray, failed: Sequence[bool]) -> np.ndarray:
        reached = judged >= self._threshold - 1e-9  # weights such as 0.7, 0.2 and 0.1 add up to just under 1
        outcomes = (reached & ~np.array(failed)).astype(float).reshape(-1, self._samples)
        if self._success_reward is None:  # a prompt that only other rewards apply to says nothing of this one
            outcomes[np.isnan(judged).reshape(-1, self._samples).all(1)] = np.nan
        return outcomes

    def _read(self) -> Feed:
        return self._task.feed(self._data, self.settings, False)

    def _names_of(self, prompts: Sequence[Prompt]) -> list[str]:
        """Returns a name for each row, which its copies share, unless an environment or agent draws a task for each."""
        task, episodes = self._task, self._task.episodes
        seeded = episodes is not None and episodes.environment is not None and may_read_seed(episodes.environment)
        seeded |= task.agent is not None and task.agent.agent.names("seed")

        def matters(column: str) -> bool:
            return task.reads(column) and (task.names_column(column) or str(column).lower() not in _ROW_IDS)

        def name(prompt: Prompt) -> str:
            draws_a_task = seeded and find_column(prompt.columns, "seed") is None
            return digest([contents_of(prompt, matters), prompt.source * draws_a_task])

        return list(map(name, prompts))

    def _votes(self, group: Group) -> list[Hashable]:
        if self._vote is not None:
            return [self._answer_in(each.text, self._vote) for each in group.rollouts]
        vote, is_open = default_vote(self._task.scorer.names), self._task.think_prefilled(group.prompt)
        return [vote(final_answer(each.text, is_open), group.prompt.columns.get("choices")) for each in group.rollouts]

    def _answer_in(self, completion: str, vote: Vote) -> Hashable:
        try:
            hash(answer := vote(completion))
        except Exception as error:
            raise GroupwiseError(
                f"vote={name_of(vote)} gave {described(error)} on {completion!r:.60}. It must take any text, and "
                "return text, a number, or None for no answer."
            ) from error
        return answer


def _numbered(votes: Sequence[Hashable]) -> list[int | None]:
    """Replaces a prompt's answers by numbers, since other ranks need only know which are equal. None abstains."""
    numbers: dict[Hashable, int] = {}
    return [None if vote is None or vote == "" else numbers.setdefault(vote, len(numbers)) for vote in votes]


def _without_pixels(group: Group) -> Group:
    return replace(group, prompt=replace(group.prompt, images=None))


def _warn_of_long_prompts(too_long: Sequence[Prompt]) -> None:
    if too_long:
        warn(
            f"{len(too_long):,} held-out prompts are too long to answer, and count as failures. The first is "
            f"{too_long[0].source}. Raise max_prompt_length, lower max_new_tokens, or remove them."
        )


def _judged_by(scorer: Scorer, success_reward: str | None, threshold: float | None) -> dict[str, str | None]:
    """Returns the rewards that say what a success is, by the prefix of their figures. None stands for the total."""
    if success_reward is not None or threshold is not None:
        return {"": success_reward}
    if len(scorer.correctness_names) == 1:
        return {"": scorer.correctness_names[0]}
    names = scorer.main_names
    return {"": names[0]} if len(names) == 1 else {f"rewards/{name}/": name for name in names}
