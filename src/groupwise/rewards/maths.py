"""Mathematical equivalence, by math-verify."""

import re
import threading
from typing import Any

from groupwise.errors import optional_package
from groupwise.rewards.function import correctness
from groupwise.rewards.text import final_answer, written_answers

_SECONDS = 5
_MARKED = re.compile(r"\\boxed|(?<!\\)\$|\\[(\[]")
_COMMAND_OR_WORD = re.compile(
    r"\\(?:text|math|begin|end)\w*\{[^{}]*\}|\\[a-z]+|([a-z]{3,}|\b(?:is|so|to|be)\b):?", re.I
)


@correctness
def math_equal(completion: str, answer: Any) -> float | None:
    r"""1 if the final answer equals `answer` as mathematics: \frac{1}{2} is 0.5. None if `answer` cannot be read.

    `answer` is LaTeX, a number, a worked solution that marks its result with \boxed{} or ####, or a list of these.
    """
    math_verify = optional_package("math_verify", "math")
    # Its time limit is a signal, which only the main thread can have.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    golds = [gold for each in written_answers(answer) if (gold := each.rpartition("####")[2].strip())]
    if not (expected := [e for gold in golds if (e := math_verify.parse(_marked(gold), parsing_timeout=seconds))]):
        return None
    if (said := final_answer(completion)) in golds:
        return 1.0
    given = math_verify.parse(_marked(said) if "</answer>" in completion else _formula(said), parsing_timeout=seconds)
    return float(any(math_verify.verify(each, given, timeout_seconds=seconds) for each in expected))


def _marked(formula: str) -> str:
    return formula if _MARKED.search(formula) else f"${formula}$"


def _formula(said: str) -> str:
    r"""Without dollar signs, math-verify would read 2\pi as 2. Prose with plain numbers is left to it."""
    if _MARKED.search(said):
        return said
    parts = _COMMAND_OR_WORD.sub(lambda match: "\n" if match[1] else match[0], said).split("\n")
    last = next((part for part in reversed(parts) if re.search(r"[\d\\^]", part)), said).strip(" .,*")
    return f"${last}$" if len(parts) == 1 or re.search(r"[\\^]", last) else said
