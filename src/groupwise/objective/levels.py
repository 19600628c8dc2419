"""Importance sampling levels: how token log-ratios are pooled over a sequence before the surrogate sees them."""

from torch import Tensor

from groupwise.objective.arithmetic import row_mean, row_sum

LEVELS = ("token", "sequence", "sequence_token", "sequence_sum")


def pooled(log_ratio: Tensor, mask: Tensor, level: str) -> Tensor:
    """Returns each token's log-ratio at `level`: its own, or its row's mean or sum. (B, T) -> (B, T)."""
    if level == "token":
        return log_ratio
    if level == "sequence_token":
        # GSPO-token: the row's value, with each token's own gradient.
        return row_mean(log_ratio, mask).detach() + (log_ratio - log_ratio.detach())
    pool = row_mean if level == "sequence" else row_sum
    return pool(log_ratio, mask).expand_as(log_ratio)
