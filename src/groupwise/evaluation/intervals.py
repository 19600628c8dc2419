"""Confidence intervals and p-values. Prompts are the independent draws, not completions, so each has one value."""

import math
from statistics import NormalDist

import numpy as np
from scipy.special import stdtrit

_CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
_SIGN_FLIPS = 20_000


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Returns Student's 95% interval for the mean."""
    if len(values) < 2:
        return math.nan, math.nan
    half = stdtrit(len(values) - 1, (1 + _CONFIDENCE) / 2) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)


def share_interval(values: np.ndarray, trials: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval, which holds near 0 and 1 too. A value is the share of `trials` that succeeded.

    A prompt counts as between one trial and all of them, by how much prompts differ (Kish's effective size).
    """
    share, variance = float(values.mean()), float(values.var())
    per_prompt = min(share * (1 - share) / variance, trials) if variance else 1
    pull = _Z**2 / (len(values) * per_prompt)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(share + pull / 2 - half, 0) / (1 + pull), min((share + pull / 2 + half) / (1 + pull), 1)


def chance_of(differences: np.ndarray) -> float:
    """Returns the two-sided p-value: how often random signs on the differences give a sum this far from 0."""
    random, changed = np.random.default_rng(0), differences[differences != 0]
    seen = abs(changed.sum()) - 1e-9 * abs(changed).sum()
    sums = (random.choice((-1.0, 1.0), (100, len(changed))) @ changed for _ in range(_SIGN_FLIPS // 100))
    return (1 + sum(int((abs(each) >= seen).sum()) for each in sums)) / (1 + _SIGN_FLIPS)
