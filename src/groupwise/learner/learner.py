"""From a scored rollout batch to new weights. Micro-batches and ranks change nothing but speed and memory."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from groupwise.config import TrainConfig
from groupwise.learner.advantages import advantages_of
from groupwise.learner.batch import Batch
from groupwise.learner.forward import ForwardPasses, Table, merged
from groupwise.learner.optimizer import Optimizer
from groupwise.learner.reference import move_towards
from groupwise.learner.router_loss import RouterLoss, Routing
from groupwise.model.memory import MicroBatch, TokenBudget
from groupwise.model.moe import Load
from groupwise.model.parallel import ReplicatedModel
from groupwise.model.policy import Policy
from groupwise.objective.loss import Loss
from groupwise.objective.objective import Objective
from groupwise.objective.plan import Plan
from groupwise.objective.stats import Stats
from groupwise.objective.surrogates import SURROGATES
from groupwise.types import Scores


class Learner:
    def __init__(
        self,
        parallel: ReplicatedModel,
        reference: Policy | None,
        objective: Objective,
        optimizer: Optimizer,
        config: TrainConfig,
        budget: TokenBudget,
    ) -> None:
        self._parallel, self._policy, self._config, self._budget = parallel, parallel.policy, config, budget
        self._objective, self._options = objective, objective._loss
        self.optimizer, self.controller, self.reference = optimizer, objective.entropy_controller(), reference
        self._experts = RouterLoss.of(parallel.policy, config.router_aux_loss_coef)
        self._passes = ForwardPasses(parallel, budget, config, self._experts)
        self.has_router_loss = self._experts is not None and self._experts.coefficient > 0
        self.half_updated = False

    @property
    def device(self) -> torch.device:
        return self._policy.model.device

    def prepare(self, batch: Batch, scores: Scores, updates: Sequence[list[int]]) -> None:
        """Fix what all of the batch's `updates` share: advantages, and old and reference log-probs."""
        self._budget.within(lambda: self._prepare(batch, scores, updates))

    def update(self, batch: Batch, rows: list[int], step: int) -> dict[str, float]:
        """The optimizer step number `step`, counted from 1, on `rows`. Returns its metrics."""
        live, scored = batch.live(rows), self._rows_to_score(batch, rows)
        trained = self.rows_to_train(batch, rows)
        shares = [self._passes.share(batch, each) for each in (trained, sorted(set(scored) - set(trained)))]

        def attempt() -> tuple[Stats, Table]:
            # An attempt that fails must not fix old log-probs: in other micro-batches they round differently.
            own = replace(batch, old_logps=batch.old_logps.clone())
            return self._accumulate(own, rows, *shares), Table.of(own.old_logps, shares[0] + shares[1])

        results = self._budget.within(lambda: self._parallel.passes(attempt))
        self._parallel.sum_gradients()
        stats, config = sum((stats for stats, _ in results), Stats()), self._config
        self.half_updated = True
        merged(batch.old_logps, [table for _, table in results])
        self.controller.update(stats)
        about_step = self.optimizer.step()
        if self.reference is not None and config.sync_ref_model and step % config.ref_model_sync_steps == 0:
            move_towards(self.reference, self._policy, config.ref_model_mixup_alpha)
        self.half_updated = False
        return stats.metrics | about_step | {"frac_rows_skipped": len(set(live) - set(trained)) / max(len(live), 1)}

    def rows_to_train(self, batch: Batch, rows: list[int]) -> list[int]:
        """Those that need a backward pass."""
        scored = self._rows_to_score(batch, rows)
        return [row for row in scored if batch.advantages[row].any()] if self._zero_advantage_is_inert else scored

    def assess(self, batch: Batch, scores: Scores) -> dict[str, float]:
        """The loss and its metrics as an update on the whole batch would find them. Nothing is learnt."""
        rows = list(range(len(batch.rows)))
        self.prepare(batch, scores, [rows])
        own = self._passes.share(batch, rows if self.has_router_loss else batch.live(rows))

        def attempt() -> Stats:
            routings: list[Routing] = []
            logps, entropies = self._passes.measure(self._policy, batch, own, routings)
            loads = self._pool(logps, entropies, own, routings)
            result = self._loss(batch, own, self._plan(batch, rows, logps, entropies), logps[own], entropies[own])
            if self._experts is not None:
                for routing in routings:
                    result = self._experts.added_to(result, routing, loads, ())
            return result.stats

        return sum(self._budget.within(lambda: self._parallel.passes(attempt)), Stats()).metrics

    def _prepare(self, batch: Batch, scores: Scores, updates: Sequence[list[int]]) -> None:
        used = sorted({row for rows in updates for row in rows})
        kl = None
        if self._options.use_kl_in_reward:
            used = list(range(len(batch.rows)))
            batch.old_logps = self._passes.logps(self._policy, batch, used)
        if self.reference is not None:
            batch.ref_logps = self._passes.logps(
                self.reference, batch, batch.live(used) if self._options.kl_in_loss else used
            )
            if self._options.use_kl_in_reward:
                kl = torch.where(batch.trained, batch.old_logps - batch.ref_logps, 0).sum(1)
        batch.advantages = advantages_of(batch, scores, self._objective, kl, per_turn=self._config.per_turn_advantages)

        # The first update's own forward pass gives the old log-probs of its rows, and so a ratio of exactly 1.
        if kl is not None:
            batch.old_logps[updates[0]] = torch.nan
        else:
            later = self._rows_to_score(batch, sorted(set(used) - set(updates[0])))
            batch.old_logps = self._passes.logps(self._policy, batch, later)

    def _accumulate(self, batch: Batch, rows: list[int], trained: list[int], watched: list[int]) -> Stats:
        """Add up the gradient of this rank's `trained` rows. `watched` rows have none, but their entropies count."""
        self.optimizer.zero_gradients()
        passes = self._passes
        parts = passes.micro_batches(batch, trained)
        parts += [MicroBatch([], 0)] * self._parallel.fillers(parts)
        # What spans the step is fixed before any backward pass. The first part's real pass serves for its own rows.
        chooses = self._options.filters_by_entropy or self._options.picks_tokens or self.has_router_loss
        unseen = [row for part in parts[1:] for row in part.rows] if chooses else []
        routings: list[Routing] = []
        logps, entropies = passes.measure(self._policy, batch, watched + unseen, routings)

        def planned() -> tuple[Plan, list[Load]]:
            loads = self._pool(logps, entropies, trained + watched, routings) if chooses else []
            return self._plan(batch, rows, logps, entropies), loads

        stats, plan = Stats(), None
        for part, checkpointed in parts:
            part_logps, part_entropies = passes.score(self._policy, batch, part, checkpointed, routings)
            if plan is None:
                entropies[part, : part_entropies.shape[1]] = part_entropies.detach().double()
                logps[part, : part_logps.shape[1]] = part_logps.detach().double()
                plan, loads = planned()
            result = self._loss(batch, part, plan, part_logps, part_entropies)
            if self._experts is not None and part:
                sampled = [route for row in part for route in batch.routes[row]]
                result = self._experts.added_to(result, routings[-1], loads, sampled)
            result.loss.backward()
            stats += result.stats
        plan = plan or planned()[0]
        # Made even for no rows, so that every step reports the same metrics.
        return stats + self._loss(batch, watched, plan, logps[watched], entropies[watched]).stats

    def _pool(self, logps: Tensor, entropies: Tensor, own: list[int], routings: list[Routing]) -> list[Load]:
        """Fills in the other ranks' rows, and returns all ranks' loads."""
        loads = [each.load._replace(probabilities=each.load.probabilities.detach()) for each in routings]
        sent = self._parallel.ranks.gather((Table.of(logps, own), Table.of(entropies, own), loads))
        merged(logps, [each[0] for each in sent])
        merged(entropies, [each[1] for each in sent])
        return [load for each in sent for load in each[2]]

    def _plan(self, batch: Batch, rows: list[int], logps: Tensor, entropies: Tensor) -> Plan:
        step_mask = torch.zeros_like(batch.mask)
        step_mask[rows] = batch.mask[rows]
        # A group's first tokens tie. Micro-batches round differently, and that must not decide among them.
        live = sorted(batch.live(rows))
        if self._options.filters_by_entropy and live:
            entropies = batch.one_for_each_context(entropies, live)
        if self._options.picks_tokens and live:
            logps = batch.one_for_each_context(logps, live, and_token=True)
        old_logps = torch.where(batch.old_logps.isnan(), logps, batch.old_logps)
        return self._objective.plan(
            step_mask, entropies=entropies, logps=logps, advantages=batch.advantages, old_logps=old_logps
        )

    def _loss(self, batch: Batch, part: list[int], plan: Plan, logps: Tensor, entropies: Tensor) -> Loss:
        columns = slice(logps.shape[1])
        known = batch.old_logps[part, columns]
        batch.old_logps[part, columns] = old_logps = torch.where(known.isnan(), logps.detach(), known)
        return self._objective(
            logps=logps,
            mask=batch.mask[part, columns],
            advantages=batch.advantages[part] if batch.advantages.ndim == 1 else batch.advantages[part, columns],
            old_logps=old_logps,
            ref_logps=None if batch.ref_logps is None else batch.ref_logps[part, columns],
            entropies=entropies,
            sampling_logps=batch.sampling_logps[part, columns],
            plan=plan[part],
            controller=self.controller,
        )

    def _rows_to_score(self, batch: Batch, rows: list[int]) -> list[int]:
        """Those that need a forward pass, with or without a gradient."""
        if self.has_router_loss:  # it covers masked rows too
            return rows
        needs_all_entropies = self._options.filters_by_entropy or self._options.use_adaptive_entropy
        if needs_all_entropies or not self._zero_advantage_is_inert:
            return batch.live(rows)
        return [row for row in batch.live(rows) if batch.advantages[row].any()]

    @property
    def _zero_advantage_is_inert(self) -> bool:
        """Whether such a row adds nothing to this step's loss. Nothing is assumed about a user's surrogate."""
        known = SURROGATES[self._options.surrogate].built_in and not self._options.picks_tokens
        return known and not self._options.kl_in_loss and self.controller.alpha == 0 and not self.has_router_loss
