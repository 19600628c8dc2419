"""Reads the values in tool calls that are not JSON: Python's literals, and Gemma 4's. Nothing is evaluated."""

import json
import re
from collections.abc import Iterator
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\U00[0-9a-fA-F]{6}|\\.")
_QUOTED = r"""('{3}|"{3}|'|")((?:\\.|[^\\])*?)\1"""
_ENDS_A_VALUE = r"\s*(?:[,:)\]}]|\Z)"


class Cursor:
    """A place in a text, which moves on as it is read. What does not fit raises ValueError."""

    def __init__(self, text: str, place: int = 0) -> None:
        self.text, self.place = text, place

    def take(self, pattern: str) -> re.Match | None:
        """Reads any whitespace and then `pattern`, if that comes next."""
        if match := re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(self.text, self.place):
            self.place = match.end()
        return match

    def expect(self, pattern: str) -> re.Match:
        if (match := self.take(pattern)) is None:
            raise ValueError(f"expected {pattern} at character {self.place}")
        return match

    def items(self, closing: str) -> Iterator[None]:
        """Yields before each of the comma-separated items up to the bracket `closing`, for the caller to read it."""
        while not self.take(re.escape(closing)):
            yield
            self.expect(rf",|(?={re.escape(closing)})")

    def json(self) -> Any:
        self.take("")
        value, self.place = json.JSONDecoder().raw_decode(self.text, self.place)
        return value

    def literal(self, followed_by: str = _ENDS_A_VALUE) -> Any:
        """Reads one value. A quote ends a string only before `followed_by`, since some templates escape none."""
        if (text := self._string(followed_by)) is not None:
            return text
        if bracket := self.take(r"[\[(]"):
            return [self.literal() for _ in self.items("]" if bracket[0].endswith("[") else ")")]
        if self.take(r"\{"):
            return {self._key(): self.literal() for _ in self.items("}")}
        if word := self.take(rf"({'|'.join(_WORDS)})\b"):
            return _WORDS[word[1]]
        number = self.expect(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")[1]
        return int(number) if number.lstrip("-+").isdigit() else float(number)

    def _key(self) -> str:
        key = self._string(r"\s*:")
        key = self.expect(r"([^\s:,{}<][^:,{}<]*)")[1].rstrip() if key is None else key
        self.expect(":")
        return key

    def _string(self, followed_by: str) -> str | None:
        if raw := self.take(r'<\|"\|>(.*?)<\|"\|>'):
            return raw[1]
        quoted = self.take(rf"{_QUOTED}(?={followed_by})")
        return quoted and _ESCAPE.sub(_unescaped, quoted[2])


def _unescaped(match: re.Match) -> str:
    """Returns the text that an escape stands for. An unknown one, such as a regex's, stays as it is."""
    escape = match[0]
    if len(escape) == 2:
        return _ESCAPES.get(escape[1], escape)
    return json.loads(f'"{escape}"') if escape[1] == "u" else chr(int(escape[2:], 16))  # JSON joins surrogate pairs
