"""Parses a row's gold (reference) answer. It is read whole, by the same rules as a completion, or it is refused."""

import ast
import json
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from struct import pack, unpack
from typing import Any, NamedTuple

from groupwise.errors import GroupwiseError, quoted
from groupwise.rewards.answers import final_answer

_KEYS = ("ground_truth", "answer", "target", "value", "text")
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|VALUE!|REF!|NAME\?|NUM!|NULL!|#+)")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?")
_MAY_BE_A_MARK = re.compile(r"[\\[{◁]|<[a-zA-Z|/]")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*["]"""
_NUMPY_TEXTS = re.compile(rf"\[(?:(?:{_QUOTED})\s*)+\]")
_LONGEST_LITERAL = 10_000


class Gold(NamedTuple):
    """One accepted answer."""

    text: str  # without its marker
    is_number: bool = False  # stored as a number, so any spelling of it matches


def golds_in(answer: Any, *, as_text: bool = False) -> list[Gold]:
    """Returns every accepted answer in a row's `answer` cell, or an empty list if it has none.

    With `as_text`, a list of several that was saved as a string is refused, since that string may itself be the answer.
    """
    saved = literal(answer)
    if isinstance(saved, Mapping) and _keys_of(saved):
        answer = saved
    elif isinstance(saved, list) and (len(saved) < 2 or all(isinstance(each, str) for each in saved)):
        if as_text and len(saved) > 1:
            raise unreadable(answer, "one answer or a list of several", "Store a real list, or put it in <answer> tags")
        answer = [*saved, answer] if as_text else saved
    return _golds(answer)


def worth_trying(answers: Sequence[Any]) -> Iterable[int]:
    """Returns the indices of a representative subset of `answers`: if these can be parsed, so can the others."""
    if set(map(type, answers)) == {str} and all(map(_PLAIN_NUMBER.fullmatch, answers)):
        return [0]
    firsts: dict[Hashable, int] = {}
    for place, answer in enumerate(answers):
        firsts.setdefault(_kind(answer) or place, place)
    return firsts.values()


def _kind(answer: Any) -> Hashable:
    """Returns a key shared only by answers that either all parse or all fail, or None if that cannot be told."""
    if type(answer) is not str:
        return int if type(answer) is int and answer.bit_length() < 64 else None
    if _PLAIN_NUMBER.fullmatch(answer):
        return float
    solution, mark, result = answer.rpartition("\n#### ")
    return mark if mark and _PLAIN_NUMBER.fullmatch(result) and not _MAY_BE_A_MARK.search(solution) else (answer,)


def literal(cell: Any) -> Any:
    """Parses a cell that holds a list or dict as text. Returns None for any other cell."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{") and len(cell) <= _LONGEST_LITERAL:
        if _NUMPY_TEXTS.fullmatch(cell.strip()):  # it has no commas, so Python would join its texts
            cell = f"[{', '.join(re.findall(_QUOTED, cell))}]"
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                return parse(cell.strip())
    return None


def unreadable(answer: Any, kind: str, fix: str) -> GroupwiseError:
    return GroupwiseError(f"The answer {quoted(answer)} cannot be read as {kind}. {fix}.")


def _golds(answer: Any) -> list[Gold]:
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if answer is None or type(answer).__name__ == "NAType" or answer != answer:
        return []
    if isinstance(answer, list | tuple | set | frozenset):
        return [gold for each in answer for gold in _golds(each)]
    if isinstance(answer, Mapping):
        if len(keys := _keys_of(answer)) != 1:
            raise unreadable(answer, "an answer", f"A dict needs just one of the keys {', '.join(_KEYS)}")
        return _golds([answer[keys[0]], answer.get("aliases")])
    if isinstance(answer, Real | Decimal) and not isinstance(answer, bool):
        return [
            Gold(text, is_number=True) for text in (_spellings(answer) if isinstance(answer, float) else [str(answer)])
        ]
    if not (text := str(answer).strip()):
        return []
    if _SPREADSHEET_ERROR.fullmatch(text) or not (read := final_answer(text).text):
        raise unreadable(answer, "an answer", "Correct the row, or leave its answer empty")
    return [Gold(read)]


def _spellings(number: float) -> list[str]:
    """Returns a float's decimal spellings. 0.10000000149011612 also gives 0.1, which it is in float32."""
    spellings = [str(number)]
    if 1e-30 < abs(number) < 1e7 and unpack("f", pack("f", float(short := f"{number:.7g}")))[0] == number:
        spellings.append(short)
    return list(
        dict.fromkeys(format(Decimal(each), "f") for each in spellings if each == spellings[0] or float(each) != number)
    )


def _keys_of(answer: Mapping[Any, Any]) -> list[str]:
    return [key for key in _KEYS if key in answer]
