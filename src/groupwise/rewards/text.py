"""Rewards for a completion's format and length, whatever its answer."""

import json
import re
from collections.abc import Callable, Sequence

from groupwise.checks import flag, text, whole
from groupwise.errors import GroupwiseError
from groupwise.reasoning import REASONING
from groupwise.rewards.answers import after_reasoning, tagged_answer
from groupwise.rewards.function import factory


def valid_json(completion: str, *, think_prefilled: bool = False) -> float:
    """Returns 1 if the answer is a JSON object or array, and 0 otherwise. A lone number would be too easy.

    The answer is the text after the reasoning, or the content of answer tags there. The trainer sets `think_prefilled`
    if the chat template opened the reasoning block.
    """

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    said = after_reasoning(completion, think_prefilled)  # a box or an Answer: line may lie inside a JSON string
    try:
        value = json.loads(tagged_answer(said) or said, parse_constant=refuse, parse_int=float)
    except (ValueError, RecursionError):
        return 0.0
    return float(isinstance(value, dict | list))


def think_format(completion: str, *, think_prefilled: bool = False) -> float:
    """Returns 1 for one reasoning block at the start, such as <think>...</think>, and an answer after it. Else 0.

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
    """Returns a reward that gives 1 if the regular expression `pattern` matches anywhere in the completion, else 0."""
    try:
        compiled = re.compile(text("regex's pattern", pattern))
    except re.error as error:
        raise GroupwiseError(f"{pattern!r} is not a regular expression: {error}.") from error

    def regex(completion: str) -> float:
        return float(compiled.search(completion) is not None)

    return regex


@factory
def length_penalty(max_tokens: int, buffer: int) -> Callable[..., float]:
    """Returns DAPO's soft overlong penalty as a reward (Yu et al. 2025, eq. 13).

    It falls linearly from 0 to -1 over the last `buffer` tokens before `max_tokens`, and stays at -1 beyond.
    """
    if whole(at_least=1)("max_tokens", max_tokens) < whole(at_least=1)("buffer", buffer):
        raise GroupwiseError(f"length_penalty's buffer of {buffer} must not exceed its max_tokens of {max_tokens}.")

    def length_penalty(completion: str, completion_ids: Sequence[int]) -> float:
        return min(max((max_tokens - buffer - len(completion_ids)) / buffer, -1.0), 0.0)

    return length_penalty
