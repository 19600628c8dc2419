"""What goes into a checkpoint, and how a run gets it back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from groupwise.errors import GroupwiseError
from groupwise.policy.budget import TokenBudget
from groupwise.policy.policies import TreePolicy
from groupwise.policy.saving import check_finite
from groupwise.training.checkpoint import Checkpoint
from groupwise.training.config import TrainConfig
from groupwise.training.learner import Learner
from groupwise.training.position import Position
from groupwise.training.resume_checks import Data
from groupwise.training.spread import Replicated


@dataclass
class Snapshots:
    spread: Replicated
    learner: Learner
    budget: TokenBudget
    config: TrainConfig
    data: Data
    start: Mapping[str, Any]  # the model's name and fingerprints
    keeps_reference: bool  # not a ref_model, which is loaded again
    held_out: Mapping[str, Any] | None = None  # its checksum, and the step after which it has been in use

    def parts(self, position: Position, log_sizes: dict[str, int]) -> dict[str, Any]:
        self.spread.ranks.each(partial(check_finite, self.spread.policy.model), stoppable=False)
        controller, optimizer = self.learner.controller, self.learner.optimizer
        run = {
            "position": position.state(),
            "data": self.data.position,
            "data_checksums": self.data.checksums,
            "held_out": self.held_out,
            "optimizer": {"class": optimizer.kind, **optimizer.settings},
            "log_sizes": log_sizes,
            "start": self.start,
            "entropy": {"coefficient": controller.coefficient, "last_entropy": controller.last_entropy},
            "random": self.spread.ranks.gather(position.random),
            "token_budget": {"asked": self.config.token_budget, "used": self.budget.tokens},
            "machine": self._machine(),
        }
        return {"run": run, "optimizer": optimizer.state(), **self._weights()}

    def restore(self, checkpoint: Checkpoint, run: Mapping[str, Any]) -> tuple[Position, list[str]]:
        """The position, and what is different now, so that the run can continue only to rounding."""
        learner, ranks, position = self.learner, self.spread.ranks, Position.from_state(run["position"])
        learner.optimizer.restore(partial(checkpoint.read, "optimizer"))
        for part, weights in self._weights().items():
            checkpoint.read(part, weights)
        learner.controller.coefficient = run["entropy"]["coefficient"]
        learner.controller.last_entropy = run["entropy"]["last_entropy"]
        if len(run["random"]) == ranks.size:
            position.random = run["random"][ranks.rank]
        changed = [name for name, value in self._machine().items() if run["machine"].get(name, value) != value]
        if not changed and run["token_budget"]["asked"] == self.config.token_budget:
            self.budget.tokens = run["token_budget"]["used"]  # it may have been halved
        return position, changed + ["token_budget"] * (run["token_budget"]["used"] != self.budget.tokens)

    def has_weights_of(self, checkpoint: Checkpoint) -> bool:
        """Whether the model's trained weights are exactly the checkpoint's."""
        with self.weights_of(checkpoint) as before:
            same = all(torch.equal(now.cpu(), then) for now, then in zip(self._own_weights(), before, strict=True))
        return all(self.spread.ranks.gather(same))

    @contextmanager
    def weights_of(self, checkpoint: Checkpoint) -> Iterator[list[Tensor]]:
        """Puts the checkpoint's weights in the model for a while. Gives a copy of the model's own."""
        if damage := checkpoint.damage():
            raise GroupwiseError(f"The checkpoint {checkpoint.path} is damaged: {damage}.")
        own = self._own_weights()
        current = [each.to("cpu", copy=True) for each in own]
        try:
            checkpoint.read("model", self._weights()["model"])
            yield current
        finally:
            for each, values in zip(own, current, strict=True):
                each.copy_(values)

    def _own_weights(self) -> list[Tensor]:
        """This rank's part of each trained weight."""
        return [getattr(each.detach(), "_local_tensor", each.detach()) for each in self._weights()["model"].values()]

    def _weights(self) -> dict[str, dict[str, Tensor]]:
        """Frozen ones come from the model that the run started with."""
        trained = {name: p for name, p in self.spread.policy.model.named_parameters() if p.requires_grad}
        if not self.keeps_reference or (reference := self.learner.reference) is None:
            return {"model": dict(trained)}
        return {"model": dict(trained), "reference": {name: reference.model.get_parameter(name) for name in trained}}

    def _machine(self) -> dict[str, Any]:
        policy, config = self.spread.policy, self.config
        return {
            "device": policy.model.device.type,
            "number of ranks": self.spread.ranks.size,
            "number of threads": torch.get_num_threads(),
            "torch version": str(torch.__version__),
            "speed-ups": [str(each) for each in policy.speedups] if isinstance(policy, TreePolicy) else [],
            "path": "prefix tree" if isinstance(policy, TreePolicy) else "fallback",
            "bf16": policy.bf16,
            "fsdp": config.fsdp,
            "gradient_checkpointing": config.gradient_checkpointing,
        }
