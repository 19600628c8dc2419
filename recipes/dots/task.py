"""Pictures of one to six dots, to be counted."""

import re
from random import Random
from typing import Any

from PIL import Image, ImageDraw

_COLOURS = ("red", "blue", "green", "orange", "purple", "black")
_WORDS = ("one", "two", "three", "four", "five", "six")
_SIDE, _CELL = 256, 64


def _row(seed: int) -> dict[str, Any]:
    random, count, across = Random(seed), seed % len(_WORDS) + 1, _SIDE // _CELL
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    for cell in random.sample(range(across**2), count):
        centre = [place * _CELL + random.randint(24, 40) for place in divmod(cell, across)]
        ImageDraw.Draw(image).circle(centre, random.randint(12, 20), random.choice(_COLOURS))
    return {"prompt": "How many dots are there? Answer with a number.", "image": image, "count": count}


def problems() -> list[dict[str, Any]]:
    return [_row(seed) for seed in range(120, 600)]


def held_out() -> list[dict[str, Any]]:
    return [_row(seed) for seed in range(120)]


def correct(completion: str, count: int) -> float:
    """The first number counts, in digits or as a word."""
    said = re.search(rf"\b(\d+|{'|'.join(_WORDS)})\b", completion.lower())
    return float(said is not None and said[0] in (str(count), _WORDS[count - 1]))
