"""How sure a held-out figure is. Prompts are the independent draws, not completions, so each has one value."""

import math
from statistics import NormalDist

import numpy as np

_CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
_SIGN_FLIPS = 20_000


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Student's."""
    if len(values) < 2:
        return math.nan, math.nan
    half = _student_quantile(len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)


def share_interval(values: np.ndarray, trials: int) -> tuple[float, float]:
    """Wilson's, which holds near 0 and 1 too. A value is the share of `trials` that succeeded.

    A prompt counts as between one trial and all of them, by how much prompts differ (Kish's effective size).
    """
    share, variance = float(values.mean()), float(values.var())
    per_prompt = min(share * (1 - share) / variance, trials) if variance else 1
    pull = _Z**2 / (len(values) * per_prompt)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(share + pull / 2 - half, 0) / (1 + pull), min((share + pull / 2 + half) / (1 + pull), 1)


def chance_of(differences: np.ndarray) -> float:
    """The two-sided p-value: how often a sum this far from 0 comes of giving each difference a random sign."""
    random, changed = np.random.default_rng(0), differences[differences != 0]
    seen = abs(changed.sum()) - 1e-9 * abs(changed).sum()
    sums = (random.choice((-1.0, 1.0), (100, len(changed))) @ changed for _ in range(_SIGN_FLIPS // 100))
    return (1 + sum(int((abs(each) >= seen).sum()) for each in sums)) / (1 + _SIGN_FLIPS)


def _student_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the density is a power of the angle's cosine."""
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 4001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, angles[1:]))
