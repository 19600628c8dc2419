"""One step of the loop: sample, score and weigh if the last batch is used up, and then update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

import torch

from groupwise.checkpoint.state import Pending, TrainState
from groupwise.config import TrainConfig
from groupwise.errors import warn
from groupwise.learner.batch import Batch
from groupwise.learner.learner import Learner
from groupwise.objective.objective import Objective
from groupwise.rollout.offline import OfflineData
from groupwise.rollout.online import OnlineData
from groupwise.runtime.rng import random_state
from groupwise.trainer.stalls import StallGuard
from groupwise.types import Collected, Metrics, Scores

Record = Callable[[Collected, Batch], object]


@dataclass
class Stepper:
    config: TrainConfig
    objective: Objective
    batches: OnlineData | OfflineData
    learner: Learner
    position: TrainState = field(default_factory=TrainState, kw_only=True)
    stalls: StallGuard = field(default_factory=StallGuard, kw_only=True)

    @property
    def device(self) -> torch.device:
        return self.learner.device

    def advance(self, record: Record) -> bool:
        """Leaves the step's metrics in `position.unlogged`, unless the data has run out. `record` gets a new batch."""
        self.stalls.check()
        position, started = self.position, perf_counter()
        times = {"time/sampling": 0.0, "time/rewards": 0.0} | ({} if position.pending else self._collect(record))
        if position.pending is None:
            warn(f"The data ran out after {position.step} of {self.config.steps} steps.")
            return False
        self._update(position.pending, started, times)
        return True

    def _collect(self, record: Record) -> Metrics:
        """Get and weigh the next batch. Returns the time that sampling and scoring took."""
        config, position = self.config, self.position
        if (collected := self.batches.collect(position.step)) is None:
            return {}
        whole, scores = self.learner.has_router_loss, collected.scores
        batch = Batch.of(collected.examples, collected.group_ids, self.objective, whole=whole)
        if not batch.mask.any() and not collected.groups:  # the diagnosis covers sampled ones
            warn(
                "Every completion of a batch was cut off when it was sampled and masked, so it teaches nothing. "
                "Set the objective's mask_truncated_completions to False."
            )
        updates = batch.updates(config.steps_per_generation, config.num_iterations)
        self.learner.prepare(batch, scores, updates)

        position.tokens += collected.tokens
        metrics = collected.consume() | {"num_tokens": position.tokens}
        position.pending = Pending(batch, updates, metrics, scores.metrics, supervised=not scores.by_reward)
        position.random = random_state(self.device)
        self.stalls.add_batch(collected, batch)
        record(collected, batch)
        self.batches.look_ahead(position.step)
        return collected.times

    def _update(self, pending: Pending, started: float, times: Metrics) -> None:
        position, batch, rows = self.position, pending.batch, pending.updates[0]
        about_update = self.learner.update(batch, rows, position.step + 1)
        self.stalls.add_update(len(rows), about_update.get("grad_norm", 0))
        position.step += 1
        del pending.updates[0]
        position.pending = pending if pending.updates else None
        if pending.supervised:
            about_update["nll"] = float(-batch.old_logps[rows][batch.mask[rows]].mean())
        elapsed = perf_counter() - started
        times |= {"time/update": elapsed - sum(times.values()), "step_time": elapsed}
        position.unlogged = {"step": position.step} | pending.metrics | about_update | times
        position.unlogged = Scores({}, metrics=pending.logged).beside(position.unlogged)
