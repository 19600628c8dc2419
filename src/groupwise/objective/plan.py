"""What must be known about a whole optimizer step before any of its parts is differentiated."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from groupwise.errors import GroupwiseError
from groupwise.objective.inputs import checked_mask, selected
from groupwise.objective.options import LossOptions


@dataclass(frozen=True, slots=True)
class Plan:
    """Step-wide counts, and the entropy filter of each row. `plan[rows]` keeps the counts and selects the rows."""

    tokens: int
    live_rows: int
    kept_tokens: int
    mask: Tensor
    kept: Tensor  # stored, since a recomputed entropy can fall on the other side of the cut

    def __getitem__(self, rows: Any) -> "Plan":
        mask, kept = torch.atleast_2d(self.mask[rows], self.kept[rows])
        return replace(self, mask=mask, kept=kept)

    def kept_in(self, mask: Tensor) -> Tensor:
        """The filter laid out like `mask`, which may be padded differently from the step's."""
        if not torch.equal(self.mask.sum(1).cpu(), mask.sum(1).cpu()):
            raise GroupwiseError(
                f"The plan's {len(self.mask)} rows are not the {len(mask)} rows of this mask. "
                "Pass plan[rows], with the same rows in the same order as the other inputs."
            )
        return torch.zeros_like(mask).masked_scatter(mask, self.kept[self.mask].to(mask.device))


def plan_step(options: LossOptions, mask: Tensor, entropies: Tensor | None) -> Plan:
    kept = mask = checked_mask(mask)
    if options.filters_by_entropy:
        if entropies is None:
            raise GroupwiseError("top_entropy_quantile below 1 needs entropies=..., of the whole step.")
        entropies = selected("entropies", entropies, mask, torch.promote_types(entropies.dtype, torch.float32))
        kept = _top_entropy(entropies.detach(), mask, options.top_entropy_quantile)
    return Plan(int(mask.sum()), int(mask.any(1).sum()), int(kept.sum()), mask, kept)


def _top_entropy(entropies: Tensor, mask: Tensor, share: float) -> Tensor:
    ordered = entropies[mask].sort().values
    if not len(ordered):
        return mask
    # Reaching the interpolated quantile is the same as reaching the next value up, and needs no arithmetic on
    # entropies. The rank is rounded because (1 - 0.7) * 10 is not 3 in floating point.
    rank = math.ceil(round((1 - share) * (len(ordered) - 1), 7))
    return mask & (entropies >= ordered[rank])
