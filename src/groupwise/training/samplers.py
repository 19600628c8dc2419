"""The two places where a run's rollouts are written: in this process, or on a vLLM server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from threading import Event
from typing import TypeVar

from groupwise.policy.budget import TokenBudget
from groupwise.sampling.draft import TokenRules
from groupwise.sampling.sampler import Sampler
from groupwise.sampling.vllm_engine import VllmEngine
from groupwise.training.machinery import make_sampler, token_rules
from groupwise.training.server_weights import ServerWeights
from groupwise.training.spread import Replicated
from groupwise.training.task import Task

Result = TypeVar("Result")

_TOKENS_BETWEEN_NEW_WEIGHTS = 64


@dataclass(frozen=True)
class _OfARun:
    task: Task
    spread: Replicated

    @cached_property
    def tokens(self) -> TokenRules:
        return token_rules(self.spread.policy.model, self.task.encode.chat)


@dataclass(frozen=True)
class OwnSampler(_OfARun):
    budget: TokenBudget

    @contextmanager
    def in_use(self) -> Iterator[None]:
        yield

    def each(self, step: int, work: Callable[[Sampler], Result]) -> list[Result]:
        """Each rank's result of `work`, with the weights as they are after `step`."""
        task, budget = self.task, self.budget
        with self.spread.whole_policy() as policy:
            return budget.within(
                lambda: self.spread.ranks.each(
                    lambda: work(make_sampler(policy, task.source.tokenizer, self.tokens, budget, task.agent))
                )
            )


@dataclass(frozen=True)
class ServerSampler(_OfARun):
    weights: ServerWeights

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self.weights.in_use():
            yield

    def each(self, step: int, work: Callable[[Sampler], Result]) -> list[Result]:
        self.weights.send(step)
        return self.spread.ranks.each(lambda: work(self.sampler(Event())))

    def sampler(self, called_off: Event, *, in_pieces: bool = False) -> Sampler:
        """`in_pieces` lets new weights arrive in the middle of a completion."""
        engine = VllmEngine(self.weights.server, _TOKENS_BETWEEN_NEW_WEIGHTS if in_pieces else None, called_off)
        return Sampler(engine, self.task.source.tokenizer, self.tokens, self.task.agent)
