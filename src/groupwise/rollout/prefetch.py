"""Groups that a server writes while the trainer updates."""

from collections import deque
from concurrent.futures import Future
from functools import partial
from threading import Event

from groupwise.data.feed import Feed
from groupwise.event_loop import Worker
from groupwise.rollout.backends import VllmBackend
from groupwise.rollout.worker import Assignment, RolloutWorker
from groupwise.types import Group


class Prefetcher:
    """They are those of the feed's next prompts, in its order. Nothing here is checkpointed: it is sampled again."""

    def __init__(self, worker: RolloutWorker, sampler: VllmBackend, feed: Feed) -> None:
        self._player, self._sampler, self._feed = worker, sampler, feed
        self._arrived: list[Group] = []
        self._coming: deque[tuple[Assignment, Future]] = deque()
        self._called_off = Event()

    def groups(self, count: int, after: int, step: int) -> list[Group]:
        """The same ones until `consume`. Fewer only if a stream ran out."""
        self._order_up_to(after + count, step)
        while len(self._arrived) < after + count and self._coming:
            order, future = self._coming[0]
            self._arrived += order.groups(self._player.ranks.each(future.result))
            self._coming.popleft()
        return self._arrived[after : after + count]

    def consume(self, count: int) -> None:
        del self._arrived[:count]

    def top_up(self, step: int) -> None:
        """Before the updates of the batch that was just consumed."""
        config = self._player.config
        batches_left = (config.steps - step - 1) // (config.steps_per_generation * config.num_iterations)
        self._order_up_to(min(config.max_staleness, batches_left) * config.prompts_per_batch, step)

    def call_off(self) -> None:
        self._called_off.set()
        self._arrived, self._coming, self._called_off = [], deque(), Event()

    def _order_up_to(self, wanted: int, step: int) -> None:
        worker, config = self._player, self._player.config
        while (ordered := len(self._arrived) + sum(len(order.prompts) for order, _ in self._coming)) < wanted:
            if not (prompts := self._feed.next_batch(min(wanted - ordered, config.prompts_per_batch), after=ordered)):
                return
            seed = f"{config.seed}/from {self._feed.taken + ordered}"
            order = worker.order(prompts, config.group_size, config, seed, step)
            self._sampler.weights.send(step)
            sampler, thread = self._sampler.sampler(self._called_off, in_pieces=config.max_staleness > 1), Worker()
            self._coming.append((order, thread.submit(partial(order.fill, sampler))))
            thread.retire()
