"""From a batch's scores to its advantages."""

import torch
from torch import Tensor

from groupwise.learner.batch import Batch
from groupwise.objective.objective import Objective
from groupwise.types import ENVIRONMENT, Scores


def advantages_of(batch: Batch, scores: Scores, objective: Objective, kl: Tensor | None, *, per_turn: bool) -> Tensor:
    if not scores.by_reward:  # supervised: at a ratio of 1, this gives the gradient of the log-likelihood
        return torch.ones(len(batch.rows), dtype=torch.float64)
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
