"""Batches that the policy writes and the rewards score."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from time import perf_counter

from groupwise.data.feed import Feed
from groupwise.data.masking import rollout_example, spans_in_prompt
from groupwise.errors import GroupwiseError
from groupwise.rollout.backends import VllmBackend
from groupwise.rollout.dynamic_sampling import ScoredGroups, with_ties_replaced
from groupwise.rollout.prefetch import Prefetcher
from groupwise.rollout.worker import RolloutWorker
from groupwise.types import Collected, Example, Group


class OnlineData:
    def __init__(self, worker: RolloutWorker, feed: Feed, reward_weights: Sequence[float] | None) -> None:
        self.worker, self.feed, self.reward_weights = worker, feed, reward_weights
        self._prefetcher = None
        if isinstance(worker.sampler, VllmBackend) and worker.config.max_staleness:
            self._prefetcher = Prefetcher(worker, worker.sampler, feed)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._prefetcher:
                self._prefetcher.call_off()

    def look_ahead(self, step: int) -> None:
        if self._prefetcher:
            self._prefetcher.top_up(step)

    def collect(self, step: int) -> Collected | None:
        """The same batch again until its `consume` is called. None once the data has run out."""
        worker, config, weights = self.worker, self.worker.config, self.reward_weights
        times, drawn = {"time/sampling": 0.0, "time/rewards": 0.0}, 0

        def draw(count: int) -> ScoredGroups | None:
            nonlocal drawn
            started = perf_counter()
            if not (groups := self._groups(count, drawn, step)):
                return None
            sampled, drawn = perf_counter(), drawn + len(groups)
            scores = worker.score(groups, step)
            times["time/sampling"] += sampled - started
            times["time/rewards"] += perf_counter() - sampled
            return ScoredGroups(groups, scores)

        if (first := draw(config.prompts_per_batch)) is None:
            return None
        if step == 0 and all(each.finish_reason == "error" for group in first.groups for each in group.rollouts):
            raise GroupwiseError(
                "The environment's step raised in every episode of the first batch; the warning above says why. It "
                "must answer any text that a model can write."
            )
        kept, sampled = with_ties_replaced(first, draw, config.resample_rounds, weights)

        def consume() -> dict[str, float]:
            self.feed.consume(drawn)
            # Of all that was sampled: the kept groups alone would hide how the policy is doing.
            metrics = sampled.weighed(weights).metrics | worker.metrics(sampled.groups, sampled.scores)
            if config.resample_rounds:
                metrics |= {"groups/replaced": drawn - len(kept.groups), "groups/left_tied": sum(kept.tied(weights))}
            if self._prefetcher:
                self._prefetcher.consume(drawn)
                ages = [step - version for g in kept.groups for each in g.rollouts for version in each.versions]
                metrics |= {"sampling/staleness/mean": fmean(ages), "sampling/staleness/max": max(ages)}
            return metrics | self.feed.metrics

        return Collected(
            examples=[example for group in kept.groups for example in self._examples(group)],
            group_ids=[number for number, group in enumerate(kept.groups) for _ in group.rollouts],
            scores=kept.scores,
            tokens=sum(len(g.prompt.token_ids) + len(r.token_ids) for g in sampled.groups for r in g.rollouts),
            consume=consume,
            groups=kept.groups,
            times=times,
        )

    def _groups(self, count: int, after: int, step: int) -> list[Group]:
        config, ranks = self.worker.config, self.worker.ranks
        # A stream may be slow or fail, and on one rank alone.
        if not min(ranks.each(lambda: len(self.feed.next_batch(count, after)), stoppable=False)):
            return []
        if self._prefetcher:
            return self._prefetcher.groups(count, after, step)
        seed = f"{config.seed}/{step}" + (f"+{after}" if after else "")
        return self.worker.sample(self.feed.next_batch(count, after), config.group_size, config, seed, step)

    def _examples(self, group: Group) -> list[Example]:
        strategy = self.worker.config.masking_strategy
        in_prompt = spans_in_prompt(self.worker.task.encode.chat, group.prompt) if strategy == "rlhf" else []
        prompt = group.prompt
        return [rollout_example(prompt.token_ids, each, strategy, in_prompt, prompt.images) for each in group.rollouts]
