"""The loss and gradient of one minibatch. Micro-batches and ranks change nothing but speed and memory."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from groupwise.learner.batch import Batch
from groupwise.learner.forward import ForwardPasses, Table, merged
from groupwise.learner.router_loss import Routing
from groupwise.model.memory import MicroBatch
from groupwise.model.moe import ExpertLoad
from groupwise.objective.loss import Loss
from groupwise.objective.objective import Objective
from groupwise.objective.plan import Plan
from groupwise.objective.regularisers import EntropyController
from groupwise.objective.stats import Stats
from groupwise.objective.surrogates import SURROGATES


@dataclass(frozen=True)
class ForwardBackward:
    """One call of `forward_backward`. It can be run again, as it must be after running out of memory."""

    passes: ForwardPasses
    batch: Batch
    rows: list[int]
    objective: Objective
    controller: EntropyController
    weight: float = 1.0
    measures_every_row: bool = False  # for the metrics, also those that add nothing to the loss

    def run(self, *, is_on_policy: bool) -> Stats:
        """Adds this rank's part of the gradient, and returns all ranks' statistics.

        With `is_on_policy`, the weights are still those that the batch was prepared with. This pass then gives the
        old log-probs of its own rows, so that their ratio is exactly 1.
        """
        scored, trained = self.rows_to_score(self.rows), self.rows_to_train(self.rows)
        own_trained = self.passes.share(self.batch, trained)
        own_watched = self.passes.share(self.batch, sorted(set(scored) - set(trained)))
        # An attempt that fails must not fix old log-probs: in other micro-batches they round differently.
        attempt = replace(self, batch=replace(self.batch, old_logps=self.batch.old_logps.clone()))
        if is_on_policy:
            attempt.batch.old_logps[scored] = torch.nan
        results = self.passes.parallel.on_each_rank(lambda: attempt._accumulate(own_trained, own_watched))
        merged(self.batch.old_logps, [table for _, table in results])
        return sum((stats for stats, _ in results), Stats())

    def assess(self) -> Stats:
        """Returns the statistics that `run` would, and adds no gradient."""
        rows = self.rows if self.passes.has_router_loss else self.batch.live(self.rows)
        own = self.passes.share(self.batch, rows)
        return sum(self.passes.parallel.on_each_rank(lambda: self._assess(own)), Stats())

    def rows_to_score(self, rows: Iterable[int]) -> list[int]:
        """Returns those of `rows` that need a forward pass, with or without a gradient."""
        if self.passes.has_router_loss:  # it covers masked rows too
            return list(rows)
        options, live = self.objective._loss, self.batch.live(rows)
        needs_all_entropies = options.filters_by_entropy or options.use_adaptive_entropy or self.measures_every_row
        return live if needs_all_entropies else self._that_add_to_the_loss(live)

    def rows_to_train(self, rows: Iterable[int]) -> list[int]:
        """Returns those of `rows` that need a backward pass."""
        return self._that_add_to_the_loss(self.rows_to_score(rows))

    @property
    def needs_every_ratio(self) -> bool:
        """Whether the gradient depends on the ratio of a row whose advantage is 0."""
        options = self.objective._loss
        is_known = SURROGATES[options.surrogate].built_in and not options.picks_tokens
        return not is_known or (options.kl_in_loss and options.use_bias_correction_kl)

    def _that_add_to_the_loss(self, rows: list[int]) -> list[int]:
        has_other_terms = self.objective._loss.kl_in_loss or self.controller.alpha or self.passes.has_router_loss
        if self.needs_every_ratio or has_other_terms:
            return rows
        return [row for row in rows if self.batch.advantages[row].any()]

    def _accumulate(self, trained: list[int], watched: list[int]) -> tuple[Stats, Table]:
        """Adds the gradient of this rank's `trained` rows. `watched` rows have none, but their entropies count."""
        passes, batch, options, policy = self.passes, self.batch, self.objective._loss, self.passes.parallel.policy
        parts = passes.micro_batches(batch, trained)
        parts += [MicroBatch([], 0)] * passes.parallel.dummy_passes(parts)
        # What spans the call is fixed before any backward pass. The first part's real pass serves for its own rows.
        chooses = options.filters_by_entropy or options.picks_tokens or passes.has_router_loss
        unseen = [row for part in parts[1:] for row in part.rows] if chooses else []
        routings: list[Routing] = []
        logps, entropies = passes.measure(policy, batch, watched + unseen, routings)
        shared = trained + watched if chooses else None

        stats, plan = Stats(), None
        for part, checkpointed in parts:
            part_logps, part_entropies = passes.forward(policy, batch, part, checkpointed, routings)
            if plan is None:
                entropies[part, : part_entropies.shape[1]] = part_entropies.detach().double()
                logps[part, : part_logps.shape[1]] = part_logps.detach().double()
                plan, loads = self._plan(logps, entropies, shared, routings)
            result = self._loss(part, plan, part_logps, part_entropies)
            if passes.router_loss is not None and part:
                sampled = [route for row in part for route in batch.routes[row]]
                result = passes.router_loss.added_to(result, routings[-1], loads, sampled)
            (self.weight * result.loss).backward()
            stats += result.stats
        plan = plan or self._plan(logps, entropies, shared, routings)[0]
        # Made even for no rows, so that every step reports the same metrics.
        stats += self._loss(watched, plan, logps[watched], entropies[watched]).stats
        return stats, Table.of(batch.old_logps, trained + watched)

    def _assess(self, own: list[int]) -> Stats:
        routings: list[Routing] = []
        logps, entropies = self.passes.measure(self.passes.parallel.policy, self.batch, own, routings)
        plan, loads = self._plan(logps, entropies, own, routings)
        result = self._loss(own, plan, logps[own], entropies[own])
        if self.passes.router_loss is not None:
            for routing in routings:
                result = self.passes.router_loss.added_to(result, routing, loads, ())
        return result.stats

    def _plan(
        self, logps: Tensor, entropies: Tensor, shared: list[int] | None, routings: list[Routing]
    ) -> tuple[Plan, list[ExpertLoad]]:
        """Fixes the call's counts and choices of tokens, after the ranks have exchanged their `shared` rows."""
        loads = [] if shared is None else self._exchange(logps, entropies, shared, routings)
        batch, options = self.batch, self.objective._loss
        mask = torch.zeros_like(batch.mask)
        mask[self.rows] = batch.mask[self.rows]
        # A group's first tokens tie. Micro-batches round differently, and that must not decide among them.
        live = sorted(batch.live(self.rows))
        if options.filters_by_entropy and live:
            entropies = batch.one_for_each_context(entropies, live)
        if options.picks_tokens and live:
            logps = batch.one_for_each_context(logps, live, and_token=True)
        old_logps = torch.where(batch.old_logps.isnan(), logps, batch.old_logps)
        plan = self.objective.plan(
            mask, entropies=entropies, logps=logps, advantages=batch.advantages, old_logps=old_logps
        )
        return plan, loads

    def _exchange(self, logps: Tensor, entropies: Tensor, own: list[int], routings: list[Routing]) -> list[ExpertLoad]:
        """Fills in the other ranks' rows, and returns all ranks' expert loads."""
        loads = [each.load._replace(probabilities=each.load.probabilities.detach()) for each in routings]
        sent = self.passes.parallel.ranks.gather((Table.of(logps, own), Table.of(entropies, own), loads))
        merged(logps, [each[0] for each in sent])
        merged(entropies, [each[1] for each in sent])
        return [load for each in sent for load in each[2]]

    def _loss(self, part: list[int], plan: Plan, logps: Tensor, entropies: Tensor) -> Loss:
        batch, columns = self.batch, slice(logps.shape[1])
        known = batch.old_logps[part, columns]
        batch.old_logps[part, columns] = old_logps = torch.where(known.isnan(), logps.detach(), known)
        return self.objective(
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
