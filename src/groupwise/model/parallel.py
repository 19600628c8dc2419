"""Data parallelism: a model's weights are either replicated on every rank or sharded by FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import distributed as dist

from groupwise.errors import GroupwiseError
from groupwise.model import fsdp
from groupwise.model.policy import Policy
from groupwise.runtime.device import is_out_of_memory
from groupwise.runtime.distributed import Ranks

Result = TypeVar("Result")


class ReplicatedModel:
    """A model with a full copy of its weights on every rank. A single process is the simplest case.

    `model` is the policy's model, in peft's wrapper if it has one.
    """

    def __init__(self, model: Any, policy: Policy, ranks: Ranks) -> None:
        self.model, self.policy, self.ranks = model, policy, ranks

    def on_each_rank(self, work: Callable[[], Result]) -> list[Result]:
        """Runs `work`, which makes forward or backward passes, and returns every rank's result."""
        return self.ranks.each(work)

    def dummy_passes(self, own_passes: Sequence[object]) -> int:
        """Returns how many dummy passes this rank must add so that all ranks' collectives match.

        Only FSDP needs any.
        """
        return 0

    def sum_gradients(self) -> None:
        """Sums the gradients over all ranks with an all-reduce."""
        if self.ranks.size > 1:
            gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
            for sent in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                sent.wait()

    @contextmanager
    def unsharded_policy(self) -> Iterator[Policy]:
        """Yields the policy with unsharded weights on every rank, for sampling."""
        yield self.policy

    @contextmanager
    def unsharded_model(self, *, frozen_too: bool = True) -> Iterator[Any]:
        """Yields the model with unsharded weights, for the first rank to save or send. Every rank must call it.

        Without `frozen_too`, only the trainable weights are sure to be there.
        """
        yield self.model


class ShardedModel(ReplicatedModel):
    """A model whose weights, and those of its reference model, are sharded across ranks by FSDP2."""

    def __init__(self, model: Any, policy: Policy, ranks: Ranks, reference: Policy | None) -> None:
        super().__init__(model, policy, ranks)
        self._twin_model, self._twin_policy = fsdp.meta_copy((model, policy), model)
        for each in filter(None, (policy, reference)):
            fsdp.shard(each.model)

    def on_each_rank(self, work: Callable[[], Result]) -> list[Result]:
        """Runs `work` and returns every rank's result. Running out of memory is fatal.

        An error or a signal during `work` is not passed on, since the other ranks may be waiting in a layer's
        collective.
        """
        self.ranks.each(lambda: None)
        try:
            return self.ranks.gather(work())
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise GroupwiseError("Out of memory, and with fsdp a step cannot retry. Lower token_budget.") from error
            raise

    def dummy_passes(self, own_passes: Sequence[object]) -> int:
        return max(self.ranks.gather(len(own_passes))) - len(own_passes)

    def sum_gradients(self) -> None:
        """Does nothing, since FSDP has summed the gradients in each backward pass."""

    @contextmanager
    def unsharded_policy(self) -> Iterator[Policy]:
        with fsdp.gathered_into(self._twin_model, self.model, self.policy.model.device, frozen_too=True):
            yield self._twin_policy

    @contextmanager
    def unsharded_model(self, *, frozen_too: bool = True) -> Iterator[Any]:
        device = torch.device("cpu") if self.ranks.leads else None
        with fsdp.gathered_into(self._twin_model, self.model, device, frozen_too=frozen_too):
            yield self._twin_model


def broadcast_weights(model: Any, ranks: Ranks) -> None:
    """Broadcasts the first rank's weights, since each rank may have built its model from another random state."""
    if ranks.size > 1:
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), src=0)
