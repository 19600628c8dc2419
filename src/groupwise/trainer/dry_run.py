"""One batch, sampled, scored and taken through an update that moves nothing: what a run will be like."""

from dataclasses import dataclass
from math import ceil
from time import perf_counter

import torch

from groupwise.errors import GroupwiseError
from groupwise.learner.batch import Batch
from groupwise.runtime.device import peak_memory
from groupwise.trainer.run import Loop
from groupwise.types import Collected


@dataclass(frozen=True, slots=True)
class DryRun:
    collected: Collected
    batch: Batch
    metrics: dict[str, float]
    steps_left: int
    seconds: tuple[float, float]  # of those steps: with this batch's share of tied groups, and with none
    peak_bytes: int


def dry_run(loop: Loop) -> DryRun:
    """The loop cannot train afterwards."""
    config, learner, step = loop.config, loop.learner, loop.position.step
    with loop.worker.ranks.watched(), loop.worker.sampler.in_use(), loop.batches.in_use():
        started = perf_counter()
        if (collected := loop.batches.collect(step)) is None:
            raise GroupwiseError("The data has run out, so there is no batch to check.")
        batch = Batch.of(collected.examples, collected.group_ids, loop.objective, whole=learner.has_router_loss)
        updates = batch.updates(config.steps_per_generation, config.num_iterations)
        learner.prepare(batch, collected.scores, updates)
        a_batch = perf_counter() - started

        # Tied rows are skipped, so later batches can cost more than this one.
        advantages, batch.advantages = batch.advantages, torch.ones_like(batch.advantages)
        for _ in range(2):  # the first pays for compiling, and for the optimizer's state
            learner.optimizer.hold_still()
            started = perf_counter()
            learner.update(batch, updates[0], step + 1)
        an_update, batch.advantages = perf_counter() - started, advantages

    steps = config.steps - step
    fixed = a_batch * ceil(steps / len(updates))
    trained = len(learner.rows_to_train(batch, list(range(len(batch.rows))))) / max(int(batch.mask.any(1).sum()), 1)
    seconds = (fixed + steps * an_update * min(trained, 1), fixed + steps * an_update)
    return DryRun(collected, batch, collected.consume(), steps, seconds, peak_memory(loop.device))
