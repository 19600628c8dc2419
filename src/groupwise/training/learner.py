"""From a scored rollout batch to new weights, in micro-batches that change nothing but speed and memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from groupwise.objective.loss import Loss
from groupwise.objective.objective import Objective
from groupwise.objective.plan import Plan
from groupwise.objective.stats import Stats
from groupwise.objective.surrogates import SURROGATES
from groupwise.policy.budget import MicroBatch, TokenBudget
from groupwise.policy.policies import Policy
from groupwise.training.batch import Batch
from groupwise.training.config import TrainConfig
from groupwise.training.experts import Experts, Routing
from groupwise.training.optimizer import Optimizer
from groupwise.training.reference import move_towards
from groupwise.training.weighing import advantages_of
from groupwise.types import Scores


class Learner:
    def __init__(
        self, policy: Policy, reference: Policy | None, objective: Objective, config: TrainConfig, budget: TokenBudget
    ) -> None:
        self._policy, self._objective, self._config, self._budget = policy, objective, config, budget
        self._options = objective._loss
        self._optimizer = Optimizer(policy.model, config)
        self._controller = objective.entropy_controller()
        self.reference, self._steps = reference, 0
        self._experts = Experts.of(policy, config.router_aux_loss_coef)
        self.has_router_loss = self._experts is not None and self._experts.coefficient > 0

    def prepare(self, batch: Batch, scores: Scores, updates: Sequence[list[int]]) -> None:
        """Fix what all of the batch's `updates` share: advantages, and old and reference log-probs."""
        self._budget.within(lambda: self._prepare(batch, scores, updates))

    def update(self, batch: Batch, rows: list[int]) -> dict[str, float]:
        """One optimizer step on `rows`, and its metrics."""
        live, scored = batch.live(rows), self._rows_to_score(batch, rows)
        trained = [row for row in scored if batch.advantages[row].any()] if self._zero_advantage_is_inert else scored
        watched = sorted(set(scored) - set(trained))
        # An attempt that fails must not fix old log-probs: in other micro-batches they round differently.
        known = batch.old_logps

        def attempt() -> Stats:
            batch.old_logps = known.clone()
            return self._accumulate(batch, rows, trained, watched)

        stats = self._budget.within(attempt)
        self._controller.update(stats)
        skipped = {"frac_rows_skipped": len(set(live) - set(trained)) / max(len(live), 1)}
        about_step, config = self._optimizer.step(), self._config
        self._steps += 1
        if self.reference is not None and config.sync_ref_model and self._steps % config.ref_model_sync_steps == 0:
            move_towards(self.reference, self._policy, config.ref_model_mixup_alpha)
        return stats.metrics | about_step | skipped

    def _prepare(self, batch: Batch, scores: Scores, updates: Sequence[list[int]]) -> None:
        used = sorted({row for rows in updates for row in rows})
        kl = None
        if self._options.use_kl_in_reward:
            used = list(range(len(batch.rows)))
            batch.old_logps = self._measure(self._policy, batch, used)[0]
        if self.reference is not None:
            batch.ref_logps = self._measure(
                self.reference, batch, batch.live(used) if self._options.kl_in_loss else used
            )[0]
            if self._options.use_kl_in_reward:
                kl = torch.where(batch.trained, batch.old_logps - batch.ref_logps, 0).sum(1)
        batch.advantages = advantages_of(batch, scores, self._objective, kl, per_turn=self._config.per_turn_advantages)

        # The first update's own forward pass gives the old log-probs of its rows, and so a ratio of exactly 1.
        if kl is not None:
            batch.old_logps[updates[0]] = torch.nan
        else:
            later = self._rows_to_score(batch, sorted(set(used) - set(updates[0])))
            batch.old_logps = self._measure(self._policy, batch, later)[0]

    def _accumulate(self, batch: Batch, rows: list[int], trained: list[int], watched: list[int]) -> Stats:
        """Add up the gradient of the `trained` rows. `watched` rows have none, but their entropies count."""
        self._optimizer.zero_gradients()
        parts = self._micro_batches(batch, trained)
        # What spans the step is fixed before any backward pass. The first part's real pass serves for its own rows.
        chooses = self._options.filters_by_entropy or self._options.picks_tokens or self.has_router_loss
        unseen = [row for part in parts[1:] for row in part.rows] if chooses else []
        routings: list[Routing] = []
        logps, entropies = self._measure(self._policy, batch, watched + unseen, routings)

        stats, plan = Stats(), None
        for part, checkpointed in parts:
            part_logps, part_entropies = self._score(self._policy, batch, part, checkpointed, routings)
            if plan is None:
                entropies[part, : part_entropies.shape[1]] = part_entropies.detach().double()
                logps[part, : part_logps.shape[1]] = part_logps.detach().double()
                plan, step_routings = self._plan(batch, rows, logps, entropies), list(routings)
            result = self._loss(batch, part, plan, part_logps, part_entropies)
            if self._experts is not None:
                sampled = [route for row in part for route in batch.routes[row]]
                result = self._experts.added_to(result, routings[-1], step_routings, sampled)
            result.loss.backward()
            stats += result.stats
        plan = plan or self._plan(batch, rows, logps, entropies)
        # Made even for no rows, so that every step reports the same metrics.
        return stats + self._loss(batch, watched, plan, logps[watched], entropies[watched]).stats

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
            controller=self._controller,
        )

    @torch.no_grad()
    def _measure(
        self, policy: Policy, batch: Batch, rows: list[int], routings: list[Routing] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies in the batch's shape, with NaN outside `rows`."""
        tables = torch.full((2, *batch.mask.shape), torch.nan, dtype=torch.float64)
        parts = [part.rows for part in self._micro_batches(batch, rows)]
        if type(policy) is not type(self._policy):  # padded rows cost more than the same rows as a tree
            split = policy.split([batch.rows[row] for row in rows], self._budget.tokens)
            parts = [[rows[index] for index in part] for part in split]
        for part in parts:
            values = torch.stack(self._score(policy, batch, part, False, routings))
            tables[:, part, : values.shape[-1]] = values.double()
        return tables[0], tables[1]

    def _score(
        self, policy: Policy, batch: Batch, part: list[int], checkpointed: float, routings: list[Routing] | None
    ) -> tuple[Tensor, Tensor]:
        """On the CPU, where the objective's many small checks wait for no device. Adds to `routings`."""
        rows, temperature = [batch.rows[row] for row in part], self._config.temperature
        if self._experts is None or routings is None:
            logps, entropies = policy.score(rows, temperature, checkpointing=checkpointed)
        else:
            logps, entropies, routing = self._experts.score(rows, temperature, checkpointing=checkpointed)
            routings.append(routing)
        return logps.cpu(), entropies.cpu()

    def _micro_batches(self, batch: Batch, rows: list[int]) -> list[MicroBatch]:
        checkpointing = self._config.gradient_checkpointing
        if checkpointing is None and any(layer.gradient_checkpointing for layer in self._policy.layers):
            checkpointing = True
        parts = self._budget.micro_batches([batch.rows[row] for row in rows], checkpointing)
        return [part._replace(rows=[rows[index] for index in part.rows]) for part in parts]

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
        return known and not self._options.kl_in_loss and self._controller.alpha == 0 and not self.has_router_loss
