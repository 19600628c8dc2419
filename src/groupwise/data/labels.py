"""Detects quality labels: columns that tell good conversations from bad, which supervised training would ignore."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from groupwise.types import as_scalar

TRUTH_WORDS = {"true": True, "false": False, "yes": True, "no": False}

_OF_A_SCORE = {
    *("score", "rating", "reward", "label", "grade", "rank", "ranking", "quality", "star", "vote", "upvote", "verdict"),
    *("correct", "correctness", "accuracy", "acc", "helpfulness", "preference", "preferred", "chosen", "advantage"),
    *("pass", "passed", "success", "solved", "accepted", "good", "valid", "right", "helpful", "liked", "outcome"),
}
_VERDICTS = {
    *("good", "bad", "correct", "incorrect", "right", "wrong", "up", "down", "chosen", "accepted", "rejected"),
    *("pass", "fail", "passed", "failed", "success", "failure"),
}
_NOT_LABELS = ("prompt", "completion", "messages", "input_ids", "group")
_OF_AN_ID_OR_LENGTH = {"id", "idx", "index", "len", "length", "token", "count", "time"}

Labels = dict[str, Hashable]


def labels_in(row: Mapping[str, Any]) -> Labels:
    """Returns a row's possible labels: booleans, verdicts and values named like a score. Nested names are dotted."""
    return dict(_labels(row, ""))


def is_named_like_a_score(name: str) -> bool:
    words = _words(name)
    return not words.isdisjoint(_OF_A_SCORE) and words.isdisjoint(_OF_AN_ID_OR_LENGTH)


def differing(rows: Iterable[Labels]) -> Iterator[str]:
    """Yields the names of labels whose values differ between these rows."""
    first: Labels = {}
    return (name for row in rows for name, value in row.items() if first.setdefault(name, value) != value)


def _labels(row: Mapping[str, Any], parent: str) -> Iterator[tuple[str, Hashable]]:
    for key, cell in row.items():
        name, value = f"{parent}{key}", as_scalar(cell)
        if str(key).lower() in _NOT_LABELS:
            continue
        word = value.strip().lower() if isinstance(value, str) else None
        if isinstance(value, Mapping):
            yield from _labels(value, f"{name}.")
        elif isinstance(value, bool):
            yield name, value
        elif word is not None and (word in TRUTH_WORDS or word in _VERDICTS):
            yield name, TRUTH_WORDS.get(word, word)
        elif (is_named_like_a_score(name) or name.lower().startswith("is_")) and (score := _score(value)) is not None:
            yield name, score


def _score(value: Any) -> Hashable:
    """Parses a score: a number, a list of them, or one word. Longer text is an explanation, and gives None."""
    if isinstance(value, list):
        return tuple(map(_score, value))
    if not isinstance(value, str | int | float):
        return None
    with suppress(ValueError):
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
        return number if number == number else None
    return words[0] if len(words := str(value).lower().split()) == 1 else None


def _words(name: str) -> set[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return {word if word.endswith("ss") else word.removesuffix("s") for word in words}
