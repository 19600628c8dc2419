"""Rewards that read a number out of text."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from groupwise.rewards.function import correctness
from groupwise.rewards.text import written_answers

# A minus sign after a word or bracket is a subtraction or a range.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\N{MINUS SIGN}]\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*))?"
)
_LATEX_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


@correctness
def final_number(completion: str, answer: Any) -> float | None:
    """1 if the completion's last number equals the answer's, else 0. None if the answer holds no number.

    "$1,200.00" is 1200 and "3/4" is 0.75. The answer may be a number, a worked solution as in GSM8K, or a list.
    """
    expected = {last_number(each) for each in written_answers(answer)} - {None}
    return float(last_number(completion) in expected) if expected else None


def last_number(text: str) -> Fraction | None:
    text = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_SEPARATOR.sub(",", text))
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    last = matches[-1]
    # Through Decimal, since int() refuses the endless digits that a model can write.
    value = Fraction(Decimal(last["digits"].replace(",", ""))) / Fraction(Decimal(last["divisor"] or 1))
    return -value if last["minus"] else value
