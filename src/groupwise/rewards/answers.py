"""Extracts the final answer from a text. Completions, gold answers and majority votes all use these rules."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from groupwise.reasoning import ANSWER_MARKUP, REASONING, closing_tag_for

ALTERNATIVE = r"(?:or|maybe|perhaps|possibly|alternatively|and/or)"

_TAGGED = re.compile(r"<(answer|solution|final_answer)>((?:(?!<\1>).)*?)</\1>", re.IGNORECASE | re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${}]+))")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
_ANSWER_LINE = re.compile(
    r"(?:^[ #*_>]{0,12}|(?<=[.!?] )[*_]{0,2}|\b(?=final ))(?:final )?answer[*_]{0,2} ?[:\N{FULLWIDTH COLON}][*_]{0,2}"
    r"|^ {0,3}[#*]{1,6} ?(?:final )?answer\*{0,2} *$",
    re.IGNORECASE | re.MULTILINE,
)
# As in GSM8K. Anywhere but on the last line, four hashes before words are a heading.
_HASHES = re.compile(r"(?<!#)####(?!#)(?=[^\n#]*\s*\Z| *[-$]*\d[\d,./]*(?<!\.) *$)", re.MULTILINE)
_OPENS_AN_EXPLANATION = re.compile(r"(?!.*\b(?:answer|result|total) is\b)(?:[A-Z][a-z']+|I),? (?:\S+ ){2,}\S+[.:]")
_GOES_ON = re.compile(r"\n|\b(?:so|therefore|thus|hence|answer|total)\b", re.IGNORECASE)
# An explanation after an answer. Text that offers an alternative answer does not count as one.
_REMARK = re.compile(
    rf"(?<=\S)(?:,? (?:since|because)\b|, (?:which|where|as)\b| \((?=[^()]*(?<![\\a-z])[a-z]{{3}}[^()]*\)\.?\Z))"
    rf"(?!.*\b{ALTERNATIVE}\b)[^\n]*\Z",
)
_BETWEEN_BOXES = re.compile(rf"[\s$,]*(?:\\text\{{ ?)?(?:(?P<either>{ALTERNATIVE})|and|,) ?\}}?[\s$]*", re.IGNORECASE)
_MOST_CHARACTERS = 100_000  # read from the end of a completion
_LONGEST_WITH_A_REMARK = 1000
_MOST_MARKS = 4  # levels of nested markers


class Answer(NamedTuple):
    """An extracted answer. `marked` says that it came from answer tags, a box, an `Answer:` line or `####`."""

    text: str  # empty if there is none
    marked: bool = False


def opens_reasoning(prompt: str) -> bool:
    """Returns whether a rendered prompt ends with a tag such as <think>, so the completion starts in its reasoning."""
    return closing_tag_for(prompt) is not None


def after_reasoning(completion: str, think_prefilled: bool = False) -> str:
    """Returns the text after the reasoning block, or "" if the block never closes and so there is no answer yet."""
    end = max(completion.rfind(closing) + len(closing) if closing in completion else 0 for _, closing in REASONING)
    said = completion[end:]
    if (think_prefilled and not end) or any(opening in said for opening, _ in REASONING):
        return ""
    return ANSWER_MARKUP.sub("", said).strip()


def tagged_answer(said: str) -> str | None:
    """Returns the content of the last answer tags, such as <answer>...</answer>, or None."""
    found = _TAGGED.findall(said[-_MOST_CHARACTERS:])
    return found[-1][1].strip() if found else None


def final_answer(completion: str, think_prefilled: bool = False) -> Answer:
    """Extracts a completion's final answer from the text after its reasoning.

    That is the content of answer tags, or else the last box, `Answer:` line or `####`, or else the whole text.
    """
    answer = Answer(after_reasoning(completion, think_prefilled)[-_MOST_CHARACTERS:])
    for _ in range(_MOST_MARKS):
        if (inner := tagged_answer(answer.text)) is None and (inner := _last_marked(answer.text)) is None:
            break
        answer = Answer(inner.strip(), marked=True)
    return answer


def without_remark(answer: Answer) -> Answer:
    """Strips a trailing explanation from a marked answer, as in "18 (9 eggs at $2)" or "5, since k=2"."""
    if answer.marked and len(answer.text) < _LONGEST_WITH_A_REMARK and (remark := _REMARK.search(answer.text)):
        before = answer.text[: remark.start()]
        return Answer(before, marked=True) if re.search(r"[\d\\]", before) else answer
    return answer


def bare(text: str) -> str:
    r"""Strips the formatting around an answer: bold, math delimiters, \text{} and a final full stop."""
    for _ in range(_MOST_MARKS):
        text = re.sub(r"(?:(?<!\\right)\.|(?<!\\)\\[,;!])\Z", "", text.strip())
        match = re.fullmatch(
            r"\*\*([^*]+)\*\*|\$\$?([^$]+)\$\$?|\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]]|\\(?:text|math)(?:bf|rm)?\{([^{}]*)\}",
            text.strip(),
            re.DOTALL,
        )
        if match is None:
            break
        text = next(group for group in match.groups() if group is not None)
    return text.strip()


def _last_marked(text: str) -> str | None:
    lines = [match.end() for pattern in (_ANSWER_LINE, _HASHES) for match in pattern.finditer(text)]
    boxes, line = list(_boxes(text)), max(lines, default=-1)
    if boxes and boxes[-1][1] > line:
        return _joined(text, boxes)
    if line < 0:
        return None
    first, _, rest = text[line:].strip(" \r\t").partition("\n")
    if not (first := first.strip(" \r\t")) or (
        _GOES_ON.search(rest.strip()) and _OPENS_AN_EXPLANATION.fullmatch(first)
    ):
        return text[line:]
    return re.sub(r"\*\*(?=\.?$)", "", first) if first.count("**") == 1 else first  # the marker opened the bold


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    r"""Yields the start, end and content of each \boxed{}. One that is never closed has empty content."""
    end = 0
    while match := _BOX.search(text, end):
        depth, end, content = 1, match.end(), match[1]
        while content is None:
            if (brace := _BRACE_OR_ESCAPE.search(text, end)) is None:
                end, content = len(text), ""
                break
            depth, end = depth + {"{": 1, "}": -1}.get(brace[0], 0), brace.end()
            content = None if depth else text[match.end() : end - 1]
        yield match.start(), end, content


def _joined(text: str, boxes: list[tuple[int, int, str]]) -> str:
    """Returns the last box's content. Adjacent boxes are joined into one answer: a list, or alternatives."""
    start, _, content = boxes.pop()
    contents, joiner = [content], ", "
    while boxes and start - boxes[-1][1] < 40 and (between := _BETWEEN_BOXES.fullmatch(text, boxes[-1][1], start)):
        start, _, content = boxes.pop()
        contents.append(content)
        joiner = " or " if between["either"] else joiner
    return joiner.join(dict.fromkeys(reversed(contents)))
