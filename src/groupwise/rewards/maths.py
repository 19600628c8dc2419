"""The `math_equal` reward, which checks mathematical equivalence with math-verify."""

import logging
import re
import threading
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

from groupwise.errors import optional_package
from groupwise.rewards.answers import ALTERNATIVE, Answer, bare, final_answer, without_remark
from groupwise.rewards.correctness import refuse_an_index
from groupwise.rewards.function import correctness
from groupwise.rewards.gold import golds_in, unreadable
from groupwise.rewards.numbers import offers_several, parse_number, stated_number

_SECONDS = 5
_LONGEST_FORMULA = 2000  # characters. A longer one would only use up those seconds
_FORMULA = re.compile(r"(?<!\\)\$\$?(?! )((?:\\.|[^$\\])+?)(?<! )\$\$?(?!\d)|\\[(\[](.+?)(?<!\\)\\[)\]]", re.DOTALL)
_COMMAND_OR_WORD = re.compile(
    r"\\(?:text|math|mbox|begin|end)\w*\{[^{}]*\}|\\[a-z]+|\b(?:sqrt|sin|cos|tan|log|exp)\b"
    r"|([a-z]{3,}|\b(?:is|so|to|be)\b):?",
    re.IGNORECASE,
)
_WORDS = re.compile(r"[^\W\d_]+(?:[ '][^\W\d_]+)*")
_CONSTANT_OR_OPERATOR = re.compile(r"\\(?:pi|sqrt|cdot|times|pm|infty)")
_UNIT = re.compile(
    r"(?:(?:\s|\\[,; ]|~)*+\\(?:text|mbox|mathrm)\{[^{}\d]*\}(?:\^\{?[23]\}?)?)++\Z"
    r"|(?<=\d)(?: ?(?:[ckm]m|[km]g|m[lL]|ft|in|lb|oz|hr|[apAP]\.?[mM]\.?)| [mgs])(?:\^\{?[23]\}?)?\Z"
)
_QUALIFIER = re.compile(r"\b(?:[ap]m|hundred|thousand|[mb]illion|trillion|dozen|or|not|more|less|least|most|bce?|i)\b")
_BASE = re.compile(r"[\dA-F]+_\{?(\d+)\}?")
_LONGEST_GOLD_IN_WORDS = 4


def _check(answer: Any, choices: Any = None) -> None:
    refuse_an_index(answer, choices)
    _gold_formulas(answer)


@correctness(_check)
def math_equal(completion: str, answer: Any, *, think_prefilled: bool = False) -> float | None:
    r"""Returns 1 if the final answer is mathematically equal to `answer`, as \frac{1}{2} is to 0.5, and 0 otherwise.

    `answer` is LaTeX, a number, a word, a worked solution that marks its result, or a list of these. An empty `answer`
    gives None. The trainer sets `think_prefilled` if the chat template opened the reasoning block. Needs the `math`
    extra.
    """
    optional_package("math_verify", "math")
    if not (golds := _gold_formulas(answer)):
        return None
    said = final_answer(completion, think_prefilled)
    if bare(said.text) in golds:
        return 1.0
    given = _stated_formula(said)
    return float(any(_equal(gold, given) for gold in golds)) if given else 0.0


def _gold_formulas(answer: Any) -> list[str]:
    golds = [bare(gold.text) for gold in golds_in(answer)]
    if any(sum(map(bool, _COMMAND_OR_WORD.findall(gold))) > _LONGEST_GOLD_IN_WORDS for gold in golds):
        raise unreadable(answer, "one result", r"Mark the result with \boxed{}")
    return golds


def _stated_formula(answer: Answer) -> str | None:
    """Returns the formula to compare: the whole answer if it is a formula or words alone.

    From prose it takes the last formula or number, or None if that is one of several alternatives.
    """
    text = bare((answer := without_remark(answer)).text)
    has_words = any(_COMMAND_OR_WORD.findall(text))
    if _WORDS.fullmatch(text) or (not has_words and not _FORMULA.search(text)):
        return text if answer.marked or not re.search(rf"\b{ALTERNATIVE}\b", text) else None
    formulas = list(_FORMULA.finditer(text))
    if formulas and not re.search(r"[\d\\]", text[formulas[-1].end() :]):
        before = text[formulas[-2].end() if len(formulas) > 1 else 0 : formulas[-1].start()]
        is_one_of_several = re.search(rf"(?:^|\d)[^.\n]{{0,25}}\b{ALTERNATIVE}\b[^.\n]{{0,12}}\Z", before[-60:], re.I)
        return None if is_one_of_several else formulas[-1][1] or formulas[-1][2]
    if offers_several(text):
        return None
    rest = text[formulas[-1].end() :] if formulas else text
    parts = _COMMAND_OR_WORD.sub(lambda match: "\n" if match[1] else match[0], rest).split("\n")
    last = next((part for part in reversed(parts) if re.search(r"[\d\\^]", part)), "").strip(" .,*")
    if re.search(r"[\\^]|sqrt|\d[a-z]\b|\(.*,", last) and (
        _CONSTANT_OR_OPERATOR.search(last) or stated_number(Answer(last, marked=True)) is None
    ):
        return last
    return None if (number := stated_number(Answer(rest, answer.marked))) is None else _latex(number)


def _equal(gold: str, given: str) -> bool:
    if _WORDS.fullmatch(gold) and _WORDS.fullmatch(given := bare(given)):  # as a product, Amy would equal May
        return gold == given or (len(gold) > 1 and gold.casefold() == given.casefold())
    (gold, its_qualifiers), (given, qualifiers) = _without_unit(gold), _without_unit(given)
    bases = {match[1] for each in (gold, given) if (match := _BASE.fullmatch(each))}
    if len(given) > _LONGEST_FORMULA or len(bases) > 1 or qualifiers != its_qualifiers:
        return False
    numbers = parse_number(gold), parse_number(given)
    if None not in numbers and "%" not in gold + given:
        return numbers[0] == numbers[1]
    math_verify = optional_package("math_verify", "math")
    # On a time-out it prints the model's text, escapes and all.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # Its time limit is a signal, which only the main thread can have.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    usual = math_verify.LatexExtractionConfig()
    # Its own list of units has ab, h and t, which are more often variables.
    only_latex = [replace(usual, normalization_config=replace(usual.normalization_config, units=False))]
    expected, found = (
        math_verify.parse(rf"\boxed{{{_exactly(each)}}}", only_latex, parsing_timeout=seconds) for each in (gold, given)
    )
    return math_verify.verify(expected, found, timeout_seconds=seconds) and not _apart(*expected[:1], *found[:1])


def _without_unit(formula: str) -> tuple[str, set[str]]:
    """Returns the formula without its unit, and the unit's words that change its meaning, such as p.m."""
    formula = formula.removeprefix(r"\displaystyle").strip()
    if (unit := _UNIT.search(formula[-100:])) is None or not (value := formula[: -len(unit[0])].strip()):
        return formula, set()
    number, scaled = parse_number(value), stated_number(Answer(formula, marked=True))
    if number is not None and scaled is not None and scaled != number:  # as with millions
        return _latex(scaled), set()
    return value, set(_QUALIFIER.findall(unit[0].lower().replace(".", "")))


def _exactly(formula: str) -> str:
    """Rewrites long decimals as fractions, since math-verify rounds them to six places."""
    if "%" not in formula and (number := parse_number(formula)) is not None:
        return _latex(number)

    def as_a_fraction(match: re.Match[str]) -> str:
        return rf"\frac{{{(match[1] + match[2]).lstrip('0') or 0}}}{{1{'0' * len(match[2])}}}"

    return re.sub(r"(?<![\d.])(\d*)\.(\d{6,})(?![\d\\])", as_a_fraction, formula)


def _apart(expected: Any, found: Any) -> bool:
    """Returns whether two numbers differ although both are so small that math-verify treats them as 0."""
    if not all(getattr(each, "is_number", False) for each in (expected, found)):
        return False
    first, second = (each.evalf(30) for each in (expected, found))
    return bool(first.is_Float and second.is_Float and abs(first) < 1e-5 and abs(first - second) > 1e-12 * abs(first))


def _latex(number: Fraction) -> str:
    top, bottom = (format(Decimal(each), "f") for each in number.as_integer_ratio())
    return top if bottom == "1" else rf"\frac{{{top}}}{{{bottom}}}"
