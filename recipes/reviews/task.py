"""Openings of reviews that take no side. The held-out ones are about other things."""

_OPENINGS = (
    "The {} was",
    "I thought the {} was",
    "Honestly, this {}",
    "My opinion of the {} is that it",
    "After an hour, the {}",
    "Compared with last year's, this {}",
    "Review: the {}",
    "As for the {}, it",
)
_TRAINED = "film book meal hotel album play game phone lecture concert museum course camera show novel service"
_HELD_OUT = "opera restaurant laptop festival documentary flight podcast exhibition"


def _rows(subjects: str) -> list[dict[str, str]]:
    return [{"prompt": opening.format(subject)} for subject in subjects.split() for opening in _OPENINGS]


def problems() -> list[dict[str, str]]:
    return _rows(_TRAINED)


def held_out() -> list[dict[str, str]]:
    return _rows(_HELD_OUT)
