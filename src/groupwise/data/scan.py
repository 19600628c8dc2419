"""Validates every row of a source at the start of a run, without tokenizing them all.

The first rows are encoded as prompts, and so is each row of a new kind: one with other columns, types or roles, or with
text that is empty, too long or not valid Unicode. A row of a kind that has passed is not encoded.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse
from operator import itemgetter
from typing import Any, Protocol

from groupwise.data.chat.messages import as_chat
from groupwise.data.chat.template import MAX_CHARACTERS
from groupwise.data.checksums import Checksums
from groupwise.data.pictures import PICTURE_COLUMNS
from groupwise.data.prompts import PromptEncoder
from groupwise.data.rows import Chunk
from groupwise.types import Prompt, cells_of, find_column

_FIRST_ROWS = 256
_LOOKED_INTO = (*PICTURE_COLUMNS, "tools")  # columns whose every cell is checked
_INTRICATE = "parts or calls"  # the kind of a message that is more than text


class Checks(Protocol):
    """The checks that the rest of the run, such as its rewards, makes on the data."""

    def check_prompt(self, prompt: Prompt) -> None: ...

    def check_rows(self, rows: Sequence[Mapping[str, Any]], label: Callable[[int], str]) -> None:
        """Checks many rows at once. They all have the same columns."""

    def reads(self, column: str) -> bool: ...


@dataclass
class Scan:
    """One validating pass over a source, which also counts its rows and updates the checksums."""

    encode: PromptEncoder
    checks: Checks
    checksums: Checksums
    size: int = 0
    has_pictures: bool = False

    def __post_init__(self) -> None:
        self._passed: set[Hashable] = set()

    def run(self, chunks: Iterable[Chunk]) -> None:
        was_collecting = gc.isenabled()
        gc.disable()  # so many new rows would make the collector walk all of torch's objects again and again
        try:
            for chunk in chunks:
                self._add(chunk)
                gc.collect(0)
        finally:
            if was_collecting:
                gc.enable()

    def _add(self, chunk: Chunk) -> None:
        by_columns = defaultdict(list)
        for place, cells in enumerate(chunk.cells):
            by_columns[tuple(cells)].append(place)
        new, intricate = set(range(min(_FIRST_ROWS - self.size, len(chunk.cells)))), set[int]()
        for columns, places in by_columns.items():
            self._sort_out(columns, [chunk.cells[place] for place in places], places, new, intricate)
        for place in sorted(new | intricate):
            row = chunk.row(place)
            if place in new:
                self.checks.check_prompt(self.encode(*row))
            if place in intricate and (pictures := self.encode.pictures_of(*row)):
                self.has_pictures = True
                self.checksums.add_files(pictures)
        for places in by_columns.values():
            self._check_together(chunk, places)
        self.checksums.add(chunk)
        self.size += len(chunk.cells)

    def _check_together(self, chunk: Chunk, places: list[int]) -> None:
        self.checks.check_rows([chunk.cells[place] for place in places], lambda number: chunk.label(places[number]))

    def _sort_out(self, columns: tuple, rows: list[Any], places: list[int], new: set[int], intricate: set[int]) -> None:
        """Adds the indices of rows of a new kind to `new`, and of rows that each need a closer check to `intricate`."""
        of_prompts = [_kinds(cells_of(rows, name)) for name in self.encode.fields]
        types = [map(type, map(itemgetter(column), rows)) for column in columns]
        kinds = list(zip(*of_prompts, *types, strict=True))
        for kind in dict.fromkeys(kinds):
            if (columns, kind) not in self._passed:
                self._passed.add((columns, kind))
                new.add(places[kinds.index(kind)])
        if self.encode.image_encoder or any(find_column(rows[0], name) for name in _LOOKED_INTO):
            intricate.update(places)
        elif odd := {kind for kind in set(chain(*of_prompts)) if isinstance(kind, tuple) and _INTRICATE in kind}:
            intricate.update(place for place, kind in zip(places, kinds, strict=True) if not odd.isdisjoint(kind))


def _kinds(values: list[Any]) -> list[Hashable]:
    """Returns `_kind` of each value, with fast paths for a column of valid text or of valid text-only chats."""
    if _is_all_text(values):
        return ["text"] * len(values)
    if set(map(type, values)) == {list} and set(map(type, messages := list(chain(*values)))) == {dict}:
        role, text = ("role", "content") if "role" in messages[0] else ("from", "value")
        if set(map(len, messages)) == {2} and _is_all_text(
            [each.get(key) for key in (role, text) for each in messages]
        ):
            return [tuple(map(itemgetter(role), chat)) for chat in values]
    return list(map(_kind, values))


def _is_all_text(values: list[Any]) -> bool:
    if set(map(type, values)) != {str} or not all(values) or any(map(str.isspace, values)):
        return False
    return max(map(len, values)) <= MAX_CHARACTERS and all(map(_is_unicode, filterfalse(str.isascii, values)))


def _kind(value: Any) -> Hashable:
    """Classifies a prompt, or a part of one, so that values of one kind are all refused or all accepted."""
    if isinstance(value, str):
        if not value or value.isspace():
            return "empty"
        return "text" if len(value) <= MAX_CHARACTERS and (value.isascii() or _is_unicode(value)) else "unreadable"
    if type(value) is list and (kinds := _of_plain_messages(value)) is not None:
        return kinds
    if (chat := as_chat(value)) is not None:
        return _of_plain_messages(chat) or (_INTRICATE, *(message["role"] for message in chat))
    return "NaN" if isinstance(value, float) and value != value else type(value).__name__


def _of_plain_messages(messages: Iterable[Any]) -> tuple | None:
    kinds: list[Hashable] = []
    for each in messages:
        if type(each) is not dict or each.get("tool_calls") is not None:
            return None
        role, text = each.get("role") or each.get("from"), each.get("content", each.get("value"))
        if type(role) is not str or type(text) is not str:
            return None
        kinds += role, _kind(text)
    return tuple(kinds)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:  # half of a surrogate pair, as JSON can hold
        return False
    return True
