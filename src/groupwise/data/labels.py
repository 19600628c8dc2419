"""Finds a column that tells good conversations from bad ones, and that a supervised run would pass over."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

TRUTH_WORDS = {"true": True, "false": False, "yes": True, "no": False}

_OF_A_SCORE = {
    *("score", "rating", "reward", "label", "grade", "rank", "ranking", "quality", "star", "vote", "upvote", "verdict"),
    *("correct", "correctness", "accuracy", "acc", "helpfulness", "preference", "preferred", "chosen", "advantage"),
    *("pass", "passed", "success", "solved", "accepted", "good"),
}
_OF_AN_ID_OR_LENGTH = {"id", "idx", "index", "len", "length", "token", "count", "time"}

Labels = dict[str, Hashable]


def labels_in(row: Mapping[str, Any]) -> Labels:
    """A row's true-or-false values, and those named like a score. A nested one has a dotted name."""
    return dict(_labels(row, ""))


def is_named_like_a_score(name: str) -> bool:
    words = _words(name)
    return not words.isdisjoint(_OF_A_SCORE) and words.isdisjoint(_OF_AN_ID_OR_LENGTH)


def differing(rows: Iterable[Labels]) -> Iterator[str]:
    """The names under which these rows have different values."""
    first: Labels = {}
    return (name for row in rows for name, value in row.items() if first.setdefault(name, value) != value)


def _labels(row: Mapping[str, Any], parent: str) -> Iterator[tuple[str, Hashable]]:
    for key, cell in row.items():
        name, value = f"{parent}{key}", cell.item() if getattr(cell, "shape", None) == () else cell
        if isinstance(value, Mapping):
            yield from _labels(value, f"{name}.")
        elif isinstance(value, bool):
            yield name, value
        elif isinstance(value, str) and value.strip().lower() in TRUTH_WORDS and key not in ("prompt", "completion"):
            yield name, TRUTH_WORDS[value.strip().lower()]
        elif isinstance(value, str | int | float) and is_named_like_a_score(name) and (score := _score(name, value)):
            yield name, score[0]


def _score(name: str, value: str | float) -> tuple[Hashable] | None:
    """A number, or a word such as "bad" in a column that holds nothing but the label."""
    with suppress(ValueError):
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
        return (number,) if number == number else None
    word = str(value).strip().lower()
    return (word,) if word and _words(name.rpartition(".")[2]) <= _OF_A_SCORE else None


def _words(name: str) -> set[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return {word if word.endswith("ss") else word.removesuffix("s") for word in words}
