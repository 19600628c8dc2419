"""What goes into a checkpoint, and how a run gets it back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from groupwise.checkpoint.format import Checkpoint
from groupwise.checkpoint.resume_checks import Data
from groupwise.config import TrainConfig
from groupwise.errors import GroupwiseError
from groupwise.learner.batch import Batch
from groupwise.learner.learner import Learner
from groupwise.model.memory import TokenBudget
from groupwise.model.parallel import ReplicatedModel
from groupwise.model.policy import TreePolicy
from groupwise.model.saving import check_finite
from groupwise.types import Metrics


@dataclass(slots=True)
class Pending:
    """A batch with updates still to come."""

    batch: Batch
    updates: list[list[int]]  # the rows of each
    metrics: Metrics
    logged: Metrics  # by the rewards
    supervised: bool

    def state(self) -> dict[str, Any]:
        return {
            "batch": self.batch.state(),
            "updates": self.updates,
            "metrics": self.metrics,
            "logged": self.logged,
            "supervised": self.supervised,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Pending":
        batch = Batch.from_state(state["batch"])
        return cls(batch, state["updates"], state["metrics"], state["logged"], state["supervised"])


@dataclass(slots=True)
class TrainState:
    step: int = 0  # optimizer steps taken
    tokens: int = 0
    pending: Pending | None = None
    unlogged: Metrics | None = None  # of the last step, while its evaluation runs
    random: dict[str, Any] | None = None  # this rank's, from before the work that is under way

    def state(self) -> dict[str, Any]:
        pending = self.pending and self.pending.state()
        return {"step": self.step, "tokens": self.tokens, "unlogged": self.unlogged, "pending": pending}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "TrainState":
        pending = state["pending"] and Pending.from_state(state["pending"])
        return cls(state["step"], state["tokens"], pending, state["unlogged"])


@dataclass
class Checkpointable:
    parallel: ReplicatedModel
    learner: Learner
    budget: TokenBudget
    config: TrainConfig
    data: Data
    start: Mapping[str, Any]  # the model's name and fingerprints
    keeps_reference: bool  # not a ref_model, which is loaded again
    held_out: Mapping[str, Any] | None = None  # its checksum, and the step after which it has been in use

    def parts(self, position: TrainState, log_sizes: dict[str, int]) -> dict[str, Any]:
        self.parallel.ranks.each(partial(check_finite, self.parallel.policy.model), stoppable=False)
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
            "random": self.parallel.ranks.gather(position.random),
            "token_budget": {"asked": self.config.token_budget, "used": self.budget.tokens},
            "machine": self._machine(),
        }
        return {"run": run, "optimizer": optimizer.state(), **self._weights()}

    def restore(self, checkpoint: Checkpoint, run: Mapping[str, Any]) -> tuple[TrainState, list[str]]:
        """The position, and what is different now, so that the run can continue only to rounding."""
        learner, ranks, position = self.learner, self.parallel.ranks, TrainState.from_state(run["position"])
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
        return all(self.parallel.ranks.gather(same))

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
        trained = {name: p for name, p in self.parallel.policy.model.named_parameters() if p.requires_grad}
        if not self.keeps_reference or (reference := self.learner.reference) is None:
            return {"model": dict(trained)}
        return {"model": dict(trained), "reference": {name: reference.model.get_parameter(name) for name in trained}}

    def _machine(self) -> dict[str, Any]:
        policy, config = self.parallel.policy, self.config
        return {
            "device": policy.model.device.type,
            "number of ranks": self.parallel.ranks.size,
            "number of threads": torch.get_num_threads(),
            "torch version": str(torch.__version__),
            "speed-ups": [str(each) for each in policy.speedups] if isinstance(policy, TreePolicy) else [],
            "path": "prefix tree" if isinstance(policy, TreePolicy) else "fallback",
            "bf16": policy.bf16,
            "fsdp": config.fsdp,
            "gradient_checkpointing": config.gradient_checkpointing,
        }
