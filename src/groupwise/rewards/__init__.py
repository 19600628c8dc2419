"""Built-in reward functions. A recipe can name each of them."""

from groupwise.rewards.numbers import final_number

__all__ = ["final_number"]
