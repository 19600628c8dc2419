"""Rewards for the form of a completion, and for an exact answer."""

import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from groupwise.checks import flag, text, whole
from groupwise.errors import GroupwiseError
from groupwise.rewards.function import correctness, factory


def final_answer(completion: str) -> str:
    """What the last answer tags hold, or else all after the thinking."""
    said = completion.rpartition("</think>")[2]
    before, closed, _ = said.rpartition("</answer>")
    return (before.rpartition("<answer>")[2] if closed and "<answer>" in before else said).strip()


def written_answers(answer: Any) -> list[str]:
    """The one or several that are accepted, with no exponent in a float."""
    return [format(Decimal(str(each)), "f") if isinstance(each, float) else str(each) for each in _listed(answer)]


def _listed(answer: Any) -> list[Any]:
    return [each for each in (answer if isinstance(answer, list | tuple) else [answer]) if each is not None]


@correctness
def exact_match(completion: str, answer: Any) -> float | None:
    """1 if the final answer is `answer`, or one of a list, but for spaces around it. None if `answer` is empty."""
    accepted = {str(each).strip() for each in _listed(answer)} - {""}
    return float(final_answer(completion) in accepted) if accepted else None


def valid_json(completion: str) -> float:
    """1 if the final answer is a JSON object or array. A lone number would be too easy."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(final_answer(completion), parse_constant=refuse, parse_int=float)
    except (ValueError, RecursionError):
        return 0.0
    return float(isinstance(value, dict | list))


def think_format(completion: str, *, think_prefilled: bool = False) -> float:
    """1 for one <think>...</think> at the start, and an answer after it. A template may prefill the opening tag."""
    whole_text = ("<think>" if flag("think_prefilled", think_prefilled) else "") + completion.lstrip()
    once = whole_text.count("<think>") == whole_text.count("</think>") == 1
    return float(once and whole_text.startswith("<think>") and bool(whole_text.partition("</think>")[2].strip()))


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
