"""Word problems whose numbers are too large for a small model, and a calculator to hand them to."""

import operator
import re
from random import Random
from typing import Any

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_STORIES = {
    "+": (
        "A shop sold {a} {things} on Monday and {b} on Tuesday. How many did it sell in all?",
        "After {b} {things} were taken from a shelf, {a} remain. How many were there at first?",
    ),
    "-": (
        "A store had {a} {things} and sold {b}. How many are left?",
        "An order is for {a} {things}, and {b} have arrived. How many are still to come?",
    ),
    "*": (
        "There are {b} crates with {a} {things} in each. How many {things} are there?",
        "A factory makes {a} {things} a day. How many does it make in {b} days?",
    ),
    "/": (
        "{a} {things} are shared equally among {b} schools. How many does each get?",
        "{a} {things} are packed {b} to a box. How many boxes does that fill?",
    ),
}
_TRAINING_THINGS = ("pens", "books", "lamps", "cups", "chairs", "apples", "bolts", "shirts")
_HELD_OUT_THINGS = ("candles", "tiles", "spoons", "kites")


def calculate(expression: str) -> str:
    """Add, subtract, multiply or divide two numbers.

    Args:
        expression: The two numbers, with a sign between them.
    """
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*([-+*/])\s*(\d{1,9})\s*", expression)):
        raise ValueError("write two whole numbers with one of + - * / between them")
    return f"{round(_OPERATIONS[match[2]](int(match[1]), int(match[3])), 2):.12g}"


def random_calls() -> list[dict[str, Any]]:
    """They show how to call the tool and report its result. The sign is drawn at random, so it is mostly wrong."""
    random, rows = Random("warm start"), []
    for problem in _problems(random, _TRAINING_THINGS, 80):
        expression = f" {random.choice(list(_OPERATIONS))} ".join(re.findall(r"\d+", problem["prompt"]))
        result = calculate(expression)
        messages = [
            {"role": "user", "content": problem["prompt"]},
            {"role": "assistant", "tool_calls": [{"name": "calculate", "arguments": {"expression": expression}}]},
            {"role": "tool", "content": result},
            {"role": "assistant", "content": result},
        ]
        rows.append({"messages": messages})
    return rows


def problems() -> list[dict[str, str]]:
    return _problems(Random("training"), _TRAINING_THINGS, 800)


def held_out() -> list[dict[str, str]]:
    """The same eight kinds of story, about other things and numbers."""
    return _problems(Random("held out"), _HELD_OUT_THINGS, 200)


def _problems(random: Random, things: tuple[str, ...], count: int) -> list[dict[str, str]]:
    kinds, rows = [(sign, story) for sign, stories in _STORIES.items() for story in stories], []
    for number in range(count):
        sign, story = kinds[number % len(kinds)]
        a, b = _numbers(random, sign)
        rows.append(
            {"prompt": story.format(a=a, b=b, things=random.choice(things)), "answer": calculate(f"{a}{sign}{b}")}
        )
    return rows


def _numbers(random: Random, sign: str) -> tuple[int, int]:
    a, b = random.randint(120, 999), random.randint(13, 97)
    return (a * b if sign == "/" else a), b
