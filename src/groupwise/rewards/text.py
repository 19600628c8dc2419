"""Rewards for the form of a completion, whatever it answers."""

import json
import re
from collections.abc import Callable, Sequence

from groupwise.checks import flag, text, whole
from groupwise.errors import GroupwiseError
from groupwise.rewards.answers import REASONING, after_reasoning, tagged_answer
from groupwise.rewards.function import factory


def valid_json(completion: str, *, think_prefilled: bool = False) -> float:
    """1 if the final answer is a JSON object or array. A lone number would be too easy."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    said = after_reasoning(completion, think_prefilled)  # a box or an Answer: line may lie inside a JSON string
    try:
        value = json.loads(tagged_answer(said) or said, parse_constant=refuse, parse_int=float)
    except (ValueError, RecursionError):
        return 0.0
    return float(isinstance(value, dict | list))


def think_format(completion: str, *, think_prefilled: bool = False) -> float:
    """1 for one block of reasoning at the start, such as <think>...</think>, and an answer after it.

    `think_prefilled` says that the chat template wrote the opening tag. The trainer sets it.
    """
    text, openings = completion.lstrip(), int(not flag("think_prefilled", think_prefilled))
    is_one_block = any(
        (think_prefilled or text.startswith(opening)) and (text.count(opening), text.count(closing)) == (openings, 1)
        for opening, closing in REASONING
    )
    return float(is_one_block and bool(after_reasoning(text)))


@factory
def regex(pattern: str) -> Callable[..., float]:
    """1 if `pattern` is found anywhere in the completion."""
    try:
        compiled = re.compile(text("regex's pattern", pattern))
    except re.error as error:
        raise GroupwiseError(f"{pattern!r} is not a regular expression: {error}.") from error

    def regex(completion: str) -> float:
        return float(compiled.search(completion) is not None)

    return regex


@factory
def length_penalty(max_tokens: int, buffer: int) -> Callable[..., float]:
    """DAPO's soft penalty (Yu et al. 2025, eq. 13): from 0 to -1 over the last `buffer` tokens before `max_tokens`."""
    if whole(at_least=1)("max_tokens", max_tokens) < whole(at_least=1)("buffer", buffer):
        raise GroupwiseError(f"length_penalty's buffer of {buffer} must not exceed its max_tokens of {max_tokens}.")

    def length_penalty(completion: str, completion_ids: Sequence[int]) -> float:
        return min(max((max_tokens - buffer - len(completion_ids)) / buffer, -1.0), 0.0)

    return length_penalty
