"""Built-in reward functions. A recipe can name each of them, and docs/rewards.md describes them."""

from groupwise.rewards.correctness import exact_match, final_number, multiple_choice
from groupwise.rewards.judging import judge
from groupwise.rewards.maths import math_equal
from groupwise.rewards.model import reward_model
from groupwise.rewards.text import length_penalty, regex, think_format, valid_json

__all__ = [
    "exact_match",
    "final_number",
    "judge",
    "length_penalty",
    "math_equal",
    "multiple_choice",
    "regex",
    "reward_model",
    "think_format",
    "valid_json",
]
