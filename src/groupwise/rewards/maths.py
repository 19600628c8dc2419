"""Mathematical equivalence, by math-verify."""

import threading
from decimal import Decimal

from groupwise.errors import optional_package
from groupwise.rewards.text import final_answer

_SECONDS = 5


def math_equal(completion: str, answer: str | float) -> float | None:
    r"""1 if the final answer equals `answer` as mathematics: \frac{1}{2} is 0.5. None if `answer` cannot be read.

    `answer` is LaTeX, a number, or a worked solution that marks its result with \boxed{} or ####.
    """
    math_verify = optional_package("math_verify", "math")
    # Its time limit is a signal, which only the main thread can have.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    gold = format(Decimal(str(answer)), "f") if isinstance(answer, float) else str(answer).rpartition("####")[2].strip()
    if answer is None or not gold:
        return None
    marked = gold if "\\boxed" in gold or "$" in gold.replace("\\$", "") else f"${gold}$"
    if not (expected := math_verify.parse(marked, parsing_timeout=seconds)):
        return None
    said = final_answer(completion)
    # Tags hold nothing but the answer, so LaTeX in them needs no dollar signs.
    bare = "</answer>" in completion and "$" not in said and "\\boxed" not in said
    given = math_verify.parse(f"${said}$" if bare else said, parsing_timeout=seconds)
    return float(math_verify.verify(expected, given, timeout_seconds=seconds))
