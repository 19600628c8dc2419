"""A rollout batch as tensors, and how it is shared out among updates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from groupwise.objective.objective import Objective
from groupwise.policy.policies import Row
from groupwise.types import Group


@dataclass(slots=True)
class Batch:
    """Tensors are (rows, longest completion), on the CPU."""

    rows: list[Row]
    group_ids: list[int]
    written: Tensor  # the tokens that the policy wrote
    mask: Tensor  # those of them that are in the loss
    sampling_logps: Tensor
    old_logps: Tensor  # NaN in a row until it is known, and then fixed
    advantages: Tensor  # (rows,); NaN until the batch is scored
    ref_logps: Tensor | None = None

    @classmethod
    def of(cls, groups: Sequence[Group], objective: Objective) -> "Batch":
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        logps = pad_sequence([torch.tensor(each.logps, dtype=torch.float64) for each in rollouts], batch_first=True)
        written = torch.arange(logps.shape[1]) < torch.tensor([[len(each.token_ids)] for each in rollouts])
        return cls(
            rows=[Row(group.prompt.token_ids, each.token_ids) for group in groups for each in group.rollouts],
            group_ids=[number for number, group in enumerate(groups) for _ in group.rollouts],
            written=written,
            mask=objective.loss_mask(written, torch.tensor([each.truncated for each in rollouts])),
            sampling_logps=logps,
            old_logps=torch.full_like(logps, torch.nan),
            advantages=torch.full((len(rollouts),), torch.nan),
        )

    def live(self, rows: Sequence[int]) -> list[int]:
        return [row for row in rows if self.mask[row].any()]

    def updates(self, shares: int, passes: int) -> list[list[int]]:
        """The rows of each update. Shares are consecutive, so a group stays whole wherever the counts allow."""
        parts = torch.arange(len(self.rows)).tensor_split(min(shares, len(self.rows)))
        return [part.tolist() for part in parts] * passes
