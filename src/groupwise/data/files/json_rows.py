"""Reads JSON a row at a time, whatever its layout: a row to a line, a list of rows, or {"data": [...]}."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TextIO

from groupwise.data.limits import MAX_CHARACTERS, MAX_DEPTH, check_limits, too_deep, too_large, too_many_digits
from groupwise.errors import GroupwiseError
from groupwise.types import find_column

_BLOCK = 1 << 20
_LONGEST_QUICK_LINE = 1 << 14
_WRAPPERS = ("data", "rows", "examples", "records", "items")
_WRAPPED = re.compile(rf'\{{\s*"(?:{"|".join(_WRAPPERS)})"\s*:\s*(?=\[\s*\{{)', re.IGNORECASE)
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_decode = json.JSONDecoder().raw_decode

Record = tuple[int, Any, str]  # (line number, or minus the position in a list; value; JSON text)


def read_json(name: str, file: TextIO, wanted: Sequence[str]) -> Iterator[Record]:
    """Yields the rows of a JSON or JSON Lines file. The content decides the layout, since extensions are unreliable."""
    text, listed = _Text(name, file), 0
    if text.opens_a_wrapper():
        yield from text.items(listed)
        return text.close_the_wrapper()
    is_first = True
    while character := text.next_character():
        if character == "[":
            for record in text.items(listed):
                listed += 1
                yield record
        elif not is_first and (records := text.whole_lines()):
            yield from records
        else:
            record = text.value()
            if is_first and not text.next_character() and (rows := unwrapped(record[1], wanted)) is not None:
                yield from ((-number, row, json.dumps(row)) for number, row in enumerate(rows, start=1))
            else:
                yield record
        is_first = False


def unwrapped(value: Any, wanted: Sequence[str]) -> list[Any] | None:
    """Returns the rows inside a wrapper such as {"version": 1, "data": [...]}, or None if `value` is not a wrapper."""
    if not isinstance(value, Mapping) or any(find_column(value, name) for name in (*wanted, "messages")):
        return None
    rows = next((value[key] for name in _WRAPPERS if (key := find_column(value, name))), None)
    if not isinstance(rows, list):
        return None
    header = value.get("columns")  # pandas' "split" layout
    fits = isinstance(header, list) and all(isinstance(row, list) and len(row) == len(header) for row in rows)
    return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in rows] if fits else rows


class _Text:
    """An incremental JSON reader that holds only the current part of the file in memory."""

    def __init__(self, name: str, file: TextIO) -> None:
        self._name, self._file = name, file
        self._text, self._place, self._line, self._counted = "", 0, 1, 0

    def next_character(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the file."""
        while (found := _NOT_SPACE.search(self._text, self._place)) is None:
            self._place = len(self._text)
            if not self._read_more():
                return ""
        self._place = found.start()
        return found[0]

    def value(self) -> Record:
        self._count_lines()
        while True:
            try:
                value, end = _decode(self._text, self._place)
                break
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_be_cut and self._read_more()):
                    raise self._invalid(f"{error.msg} (column {error.colno})", error.lineno) from None
            except RecursionError:
                raise too_deep(self._label) from None
            except ValueError:
                raise too_many_digits(self._label) from None
        written, self._place = self._text[self._place : end], end
        if len(written) > MAX_CHARACTERS or written.count("[") + written.count("{") > MAX_DEPTH:
            check_limits(self._label, value)
        return self._line, value, written

    def whole_lines(self) -> list[Record]:
        """Parses buffered lines for as long as each is exactly one object. This is the fast path for JSON Lines."""
        self._count_lines()
        records: list[Record] = []
        text, start, first_line = self._text, self._place, self._line
        with suppress(ValueError, RecursionError):  # `value` then says what is wrong
            while (end := text.find("\n", start, start + _LONGEST_QUICK_LINE)) > start and text[start] == "{":
                value, length = _decode(line := text[start:end])
                if length < len(line) or line.count("[") + line.count("{") > MAX_DEPTH:
                    break
                records.append((first_line + len(records), value, line))
                start = end + 1
        self._place = start
        return records

    def items(self, before: int) -> Iterator[Record]:
        """Yields the items of the list that starts here, numbered after the `before` items of earlier lists."""
        self._place += 1
        while self.next_character() != "]":
            before += 1
            yield -before, *self.value()[1:]
            if (after := self.next_character()) not in (",", "]"):
                raise self._invalid("a comma or ] is missing after a row")
            self._place += after == ","
        self._place += 1

    def opens_a_wrapper(self) -> bool:
        """Enters a {"data": [...]} wrapper that is too large to parse at once, and returns whether it did.

        A smaller one is parsed as a value, since it may turn out to be a row.
        """
        if not self.next_character() or not _WRAPPED.match(self._text, self._place):
            return False
        try:
            _decode(self._text, self._place)
        except (ValueError, RecursionError):
            self._place = self._text.index("[", self._place)
            return True
        return False

    def close_the_wrapper(self) -> None:
        """Skips the wrapper's remaining keys, and checks that nothing follows it."""
        self.next_character()
        self._count_lines()
        self._text, self._place, self._counted = '{"":0' + self._text[self._place :], 0, 0
        self.value()
        if self.next_character():
            raise self._invalid("more follows the object that holds the rows")

    @property
    def _label(self) -> str:
        return f"{self._name}, line {self._line}"

    def _count_lines(self) -> None:
        self._line, self._counted = self._line + self._text.count("\n", self._counted, self._place), self._place

    def _read_more(self) -> bool:
        self._count_lines()
        if (left := len(self._text) - self._place) > MAX_CHARACTERS:
            raise too_large(self._label)
        if more := self._file.read(max(_BLOCK, left)):
            self._text, self._place, self._counted = self._text[self._place :] + more, 0, 0
        return bool(more)

    def _invalid(self, problem: str, line_in_memory: int | None = None) -> GroupwiseError:
        self._count_lines()
        lines_on = line_in_memory - 1 - self._text.count("\n", 0, self._place) if line_in_memory else 0
        return GroupwiseError(f"{self._name}, line {self._line + lines_on} is not valid JSON: {problem}.")
