"""Dates as people write them, to be rewritten in ISO form."""

from datetime import date, timedelta
from random import Random

_FORMS = (
    "{d:%B} {d.day}, {d.year}",
    "{d.day} {d:%B} {d.year}",
    "{d.day} {d:%b} {d.year}",
    "{d:%A}, {d:%B} {d.day}, {d.year}",
)
_DAYS = Random(0).sample(range(25_000), 1200)


def _rows(days: list[int]) -> list[dict[str, str]]:
    dates = [date(1960, 1, 1) + timedelta(day) for day in days]
    return [
        {"prompt": f"Write {_FORMS[number % len(_FORMS)].format(d=each)} as YYYY-MM-DD.", "answer": each.isoformat()}
        for number, each in enumerate(dates)
    ]


def problems() -> list[dict[str, str]]:
    return _rows(_DAYS[200:])


def held_out() -> list[dict[str, str]]:
    return _rows(_DAYS[:200])


def correct(completion: str, answer: str) -> float:
    """1 for the date alone, and less the more is said around it."""
    return len(answer) / len(completion.strip()) if answer in completion else 0.0
