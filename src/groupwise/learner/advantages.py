"""Turns a batch's scores, or a user's own numbers, into its advantages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from groupwise.learner.batch import Batch
from groupwise.objective.objective import Objective
from groupwise.types import ENVIRONMENT, Collected, Scores


def advantages_of(
    batch: Batch, collected: Collected, objective: Objective, kl: Tensor | None, *, per_turn: bool
) -> Tensor:
    """Returns one advantage for each row, or for each trained token. `kl` is for `use_kl_in_reward`."""
    if collected.advantages is not None:
        return _padded(collected.advantages, batch.trained)
    if batch.is_supervised:  # at a ratio of 1, this gives the gradient of the log-likelihood
        return torch.ones(len(batch), dtype=torch.float64)
    scores = collected.scores
    if scores.weights != objective.reward_weights:  # a user's own scores are totals already
        objective = Objective(**objective.options | {"reward_weights": scores.weights})
    if not per_turn:
        return objective.advantages(scores.neutral_rows(batch.group_ids), batch.group_ids, kl=kl).advantages

    # The environment's rewards count turn by turn, in place of their sum.
    totals, longest = scores.by_reward[ENVIRONMENT], max(max(map(len, batch.turn_rewards)), 1)
    weight = dict(zip(scores.by_reward, objective.reward_weights or (), strict=False)).get(ENVIRONMENT, 1.0)
    by_turn = [
        [
            None if total is None or reward is None else weight * reward
            for reward in (*turns, *[None] * longest)[:longest]
        ]
        for total, turns in zip(totals, batch.turn_rewards, strict=True)
    ]
    outcomes = Scores(scores.by_reward | {ENVIRONMENT: [None] * len(totals)}).neutral_rows(batch.group_ids)
    return objective.advantages(
        outcomes, batch.group_ids, turn_rewards=by_turn, turn_ids=batch.turn_ids, kl=kl
    ).advantages


def _padded(given: Sequence[float | Sequence[float]], trained: Tensor) -> Tensor:
    if all(isinstance(each, float) for each in given):
        return torch.tensor(given, dtype=torch.float64)
    table = torch.zeros(trained.shape, dtype=torch.float64)
    for row, values in enumerate(given):
        table[row, trained[row]] = torch.tensor(values, dtype=torch.float64)
    return table
