"""Rewards that compare a completion's final answer with the row's: as text, as a number, or as a choice."""

import re
from collections.abc import Mapping
from fractions import Fraction
from string import ascii_uppercase
from typing import Any

from groupwise.errors import GroupwiseError
from groupwise.rewards.answers import ALTERNATIVE, Answer, bare, final_answer
from groupwise.rewards.function import correctness
from groupwise.rewards.gold import golds_in, literal, unreadable
from groupwise.rewards.numbers import parse_number, stated_number

_ONE_LETTER = re.compile(r"(?:option |choice )?[(\[]?([a-z])[)\].:]?", re.IGNORECASE)
_LEADING_LETTER = re.compile(r"\(?([A-Z])[).:] ")
_NAMED_LETTER = re.compile(r"(?i:answer|option|choice) is:?\s+(?:option )?[*$(]{0,3}([A-Z])(?![\w'])")
_ANY_LETTER = re.compile(r"(?<![\w'\\-])(?![AI] [a-z])([A-Z])(?![\w'-])")
_ANOTHER_LETTER = re.compile(rf"[^\n.]{{0,60}}?(?:\b{ALTERNATIVE} |\band |[,/] ?)[*(]{{0,3}}[A-Z](?![\w'])(?! [a-z])")


def refuse_an_index(answer: Any, choices: Any = None) -> None:
    """Raises if the gold answer is an index into `choices`, which only `multiple_choice` can compare with."""
    for gold in golds_in(answer) if (texts := _choices(choices)[1]) else ():
        if re.fullmatch(r"\d+(\.0)?", gold.text) and (gold.is_number or gold.text not in texts):
            raise GroupwiseError(
                f"The answer {answer!r:.80} stands beside 'choices', so it is an index. Use multiple_choice."
            )


def _check_text(answer: Any, choices: Any = None) -> None:
    refuse_an_index(answer, choices)
    golds_in(answer, as_text=True)


def _check_number(answer: Any, choices: Any = None) -> None:
    refuse_an_index(answer, choices)
    _gold_numbers(answer)


def _check_letter(answer: Any, choices: Any = None) -> None:
    _gold_letters(answer, choices)


@correctness(_check_text)
def exact_match(completion: str, answer: Any, *, think_prefilled: bool = False) -> float | None:
    """Returns 1 if the final answer is exactly `answer`, apart from surrounding spaces, and 0 otherwise.

    `answer` may be a list of accepted answers. One that is stored as a number matches any spelling of that number. An
    empty `answer` gives None. The trainer sets `think_prefilled` if the chat template opened the reasoning block.
    """
    if not (golds := golds_in(answer, as_text=True)):
        return None
    said, is_marked = final_answer(completion, think_prefilled)
    number, spellings = parse_number(said), (said, bare(said) if is_marked else said)
    return float(
        any(text in spellings or (is_number and number == parse_number(text) is not None) for text, is_number in golds)
    )


@correctness(_check_number)
def final_number(completion: str, answer: Any, *, think_prefilled: bool = False) -> float | None:
    """Returns 1 if the last number in the final answer equals `answer`, and 0 otherwise.

    "$1,200.00" is 1200 and "3/4" is 0.75. `answer` is a number, a worked solution that marks one, or a list of these.
    An empty `answer` gives None. The trainer sets `think_prefilled` if the chat template opened the reasoning block.
    """
    expected = _gold_numbers(answer)
    return float(stated_number(final_answer(completion, think_prefilled)) in expected) if expected else None


@correctness(_check_letter)
def multiple_choice(
    completion: str, answer: Any, choices: Any = None, *, think_prefilled: bool = False
) -> float | None:
    """Returns 1 if the final answer picks the right choice and no other, by letter or by text, and 0 otherwise.

    `answer` is a letter, a zero-based index into `choices`, or the text of one of them. An empty `answer` gives None.
    The trainer sets `think_prefilled` if the chat template opened the reasoning block.
    """
    expected = _gold_letters(answer, choices)
    return float(stated_letter(final_answer(completion, think_prefilled), choices) in expected) if expected else None


def stated_letter(answer: Answer, choices: Any = None) -> str | None:
    """Returns the letter of the choice that an answer picks, or None unless it picks exactly one."""
    text, (_, texts) = bare(answer.text), _choices(choices)
    if match := _ONE_LETTER.fullmatch(text):
        return match[1].upper()
    if len(places := _places_of(text, texts)) == 1:
        return ascii_uppercase[places[0]]
    if (match := _LEADING_LETTER.match(text)) and len(re.findall(r"(?:^|\s)\(?[A-Z][).:] ", text)) == 1:
        if _places_of(text[match.end() :], texts) not in ([], [ascii_uppercase.index(match[1])]):
            return None  # the letter of one choice, and the text of another
        named = [match]
    else:
        named = list(_NAMED_LETTER.finditer(text))
    if named:
        return None if _ANOTHER_LETTER.match(text, named[-1].end()) else named[-1][1]
    letters = set(_ANY_LETTER.findall(text)) & set(ascii_uppercase[: len(texts) or None])
    return (
        letters.pop()
        if len(letters) == 1
        and not re.search(rf"\b[AI] {ALTERNATIVE}\b|\bA and\b|(?i:\bnot\b|n't\b|\b(?:wrong|incorrect|false)\b)", text)
        else None
    )


def _gold_numbers(answer: Any) -> set[Fraction]:
    numbers = {parse_number(gold.text) for gold in golds_in(answer)}
    if None in numbers:
        raise unreadable(
            answer, "one number", "Write it like -1200.5, mark it with ####, or use math_equal or exact_match"
        )
    return {number for number in numbers if number is not None}


def _gold_letters(answer: Any, choices: Any) -> set[str]:
    (labels, texts), letters = _choices(choices), set()
    for text, is_number in golds_in(answer):
        places = set() if is_number else set(_places_of(text, labels) or _places_of(text, texts))
        if match := _ONE_LETTER.fullmatch(bare(text)):
            places = {ascii_uppercase.index(match[1].upper())}
        elif re.fullmatch(r"\d{1,2}(\.0)?", text) and texts and text not in labels and float(text) < len(texts):
            places.add(int(float(text)))
        if len(places) > 1:
            raise unreadable(answer, "just one choice, since it fits several by text or by index", "Give its letter")
        if not places or max(places) >= (len(texts) or len(ascii_uppercase)):
            raise unreadable(
                answer, "one of the row's choices", "Give a letter, or an index from 0 into a 'choices' column"
            )
        letters.add(ascii_uppercase[places.pop()])
    return letters


def _choices(choices: Any) -> tuple[list[str], list[str]]:
    """Returns the choices' labels, if they have their own as in ARC, and their texts."""
    choices = choices.tolist() if hasattr(choices, "tolist") else literal(choices) or choices
    if isinstance(choices, Mapping):
        labels, texts = (
            (choices.get("label", ()), choices["text"]) if "text" in choices else (choices, choices.values())
        )
        return list(map(str, labels)), list(map(str, texts))[: len(ascii_uppercase)]
    return [], list(map(str, choices))[: len(ascii_uppercase)] if isinstance(choices, list | tuple) else []


def _places_of(text: str, texts: list[str]) -> list[int]:
    return [place for place, each in enumerate(texts) if bare(each).casefold() == bare(text).casefold()]
