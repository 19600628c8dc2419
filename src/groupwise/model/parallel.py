"""How the weights lie across ranks: whole on each, or shared out by FSDP2."""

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
    """One process is the simplest case of this. `model` is the policy's, in peft's wrapper if it has one."""

    def __init__(self, model: Any, policy: Policy, ranks: Ranks) -> None:
        self.model, self.policy, self.ranks = model, policy, ranks

    def passes(self, work: Callable[[], Result]) -> list[Result]:
        """Each rank's result of `work`, which runs the model."""
        return self.ranks.each(work)

    def fillers(self, own_passes: Sequence[object]) -> int:
        """How many more passes this rank must make, so that the others can make theirs."""
        return 0

    def sum_gradients(self) -> None:
        if self.ranks.size > 1:
            gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
            for sent in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                sent.wait()

    @contextmanager
    def whole_policy(self) -> Iterator[Policy]:
        """On every rank, for sampling."""
        yield self.policy

    @contextmanager
    def whole_model(self, *, frozen_too: bool = True) -> Iterator[Any]:
        """For the first rank to write or send."""
        yield self.model


class ShardedModel(ReplicatedModel):
    def __init__(self, model: Any, policy: Policy, ranks: Ranks, reference: Policy | None) -> None:
        super().__init__(model, policy, ranks)
        self._twin_model, self._twin_policy = fsdp.hollow_copy((model, policy), model)
        for each in filter(None, (policy, reference)):
            fsdp.shard(each.model)

    def passes(self, work: Callable[[], Result]) -> list[Result]:
        """The others may be inside a layer, where no news of an error or a signal can reach them."""
        self.ranks.each(lambda: None)
        try:
            return self.ranks.gather(work())
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise GroupwiseError("Out of memory, and with fsdp a step cannot retry. Lower token_budget.") from error
            raise

    def fillers(self, own_passes: Sequence[object]) -> int:
        return max(self.ranks.gather(len(own_passes))) - len(own_passes)

    def sum_gradients(self) -> None:
        """Each backward pass has done so."""

    @contextmanager
    def whole_policy(self) -> Iterator[Policy]:
        with fsdp.filled(self._twin_model, self.model, self.policy.model.device, frozen_too=True):
            yield self._twin_policy

    @contextmanager
    def whole_model(self, *, frozen_too: bool = True) -> Iterator[Any]:
        device = torch.device("cpu") if self.ranks.leads else None
        with fsdp.filled(self._twin_model, self.model, device, frozen_too=frozen_too):
            yield self._twin_model


def start_alike(model: Any, ranks: Ranks) -> None:
    """A program may have built its model from another random state on each rank."""
    if ranks.size > 1:
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), src=0)
