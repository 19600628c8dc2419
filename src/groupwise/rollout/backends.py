"""The two places where a run's rollouts are written: in this process, or on a vLLM server."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property, partial
from threading import Event
from typing import TypeVar

from groupwise.engine.builtin import EngineLimits, EngineStats
from groupwise.engine.request import TokenRules
from groupwise.engine.vllm.engine import VllmEngine
from groupwise.engine.vllm.weight_sync import WeightSync
from groupwise.model.parallel import ReplicatedModel
from groupwise.rollout.sampler import OpenEngine, Sampler, local_engine, token_rules
from groupwise.rollout.task import Task

Result = TypeVar("Result")

_TOKENS_BETWEEN_NEW_WEIGHTS = 64


class _Backend:
    def __init__(self, task: Task, parallel: ReplicatedModel) -> None:
        self.task, self.parallel = task, parallel
        self.stats = EngineStats()  # of this rank's built-in engine

    @cached_property
    def tokens(self) -> TokenRules:
        return token_rules(self.parallel.policy.model, self.task.encode.chat)

    def _sampler(self, engine: OpenEngine) -> Sampler:
        task = self.task
        return Sampler(engine, task.source.tokenizer, self.tokens, task.episodes, task.guides, task.agent)

    def running(self) -> AbstractContextManager[None]:
        """Surrounds a whole run. A server that the trainer has started ends with the outermost such block."""
        return nullcontext()

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds calls between which only optimizer steps change the model."""
        return nullcontext()


class BuiltinBackend(_Backend):
    """Samples in this process, on the policy's own weights."""

    def __init__(self, task: Task, parallel: ReplicatedModel, limits: EngineLimits, *, samples_ahead: bool) -> None:
        super().__init__(task, parallel)
        self.limits, self._samples_ahead = limits, samples_ahead

    def each(self, step: int, work: Callable[[Sampler], Result]) -> list[Result]:
        """Returns each rank's result of `work`, with the weights as they are after `step`."""
        version = step if self._samples_ahead else None
        with self.parallel.unsharded_policy() as policy:
            engine = partial(local_engine, policy, self.limits, self.stats, version=version)
            return self.parallel.ranks.each(lambda: work(self._sampler(engine)))


class VllmBackend(_Backend):
    """Samples on a vLLM server, to which it first sends the weights."""

    def __init__(
        self, task: Task, parallel: ReplicatedModel, weights: WeightSync | None, *, samples_ahead: bool
    ) -> None:
        super().__init__(task, parallel)
        self.weights, self._samples_ahead, self._users = weights, samples_ahead, 0

    def ready(self) -> WeightSync:
        """Returns the link to a server that is running. Every rank must call it."""
        assert self.weights is not None
        return self.weights

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and self.weights:
                self.weights.release()

    def each(self, step: int, work: Callable[[Sampler], Result]) -> list[Result]:
        weights = self.ready()
        with weights.serving(step, has_sampled_ahead=self._samples_ahead):
            results = self.parallel.ranks.each(lambda: work(self.sampler(Event())))
            weights.check_weights()
        return results

    def sampler(self, cancelled: Event, *, in_pieces: bool = False) -> Sampler:
        """Returns a sampler on the server. `in_pieces` lets new weights arrive in the middle of a completion."""
        weights, most = self.ready(), _TOKENS_BETWEEN_NEW_WEIGHTS if in_pieces else None
        engine = partial(VllmEngine, weights.server, with_routes=weights.has_routes)
        return self._sampler(lambda settings, _rows: closing(engine(settings, most, cancelled)))
