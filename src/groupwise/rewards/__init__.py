"""Built-in rewards. A recipe can name each of them. docs/rewards.md describes them."""

from groupwise.rewards.judging import judge
from groupwise.rewards.maths import math_equal
from groupwise.rewards.model import reward_model
from groupwise.rewards.numbers import final_number
from groupwise.rewards.text import exact_match, length_penalty, regex, think_format, valid_json

__all__ = [
    "exact_match",
    "final_number",
    "judge",
    "length_penalty",
    "math_equal",
    "regex",
    "reward_model",
    "think_format",
    "valid_json",
]
