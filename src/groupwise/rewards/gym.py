"""A reasoning-gym task as data and reward."""

import ast
import inspect
import re
from fractions import Fraction
from functools import cached_property
from typing import Any

from groupwise.checks import whole
from groupwise.errors import GroupwiseError, optional_package, unknown_name
from groupwise.rewards.answers import bare, final_answer
from groupwise.rewards.function import correctness
from groupwise.rewards.numbers import parse_number

# Item i comes from seed + i, so neighbouring seeds would share nearly all their items.
_SEED_STRIDE = 1_000_000
_EVALUATES = re.compile(r"(?<!literal_)\b(eval|exec)\(|\bsympy\b")
_FUNCTIONS = "sin|cos|tan|cot|sec|csc|asin|acos|atan|sinh|cosh|tanh|exp|log|ln|sqrt|Abs|pi"
_ARITHMETIC = re.compile(rf"(?:\d++(?:\.\d++)?|(?:{_FUNCTIONS}|[A-Za-z_])(?!\w)|[-+*/^=(),\[\]\s])*+")


class ReasoningGym:
    """A reasoning-gym task. Use `train` and `test` as data, and `correct` as the reward.

    Args:
        task: the task's name in reasoning-gym.
        train_size, test_size: how many questions to generate for each split.
        seed: picks the questions of both splits.
        options: the task's own configuration.
    """

    def __init__(
        self, task: str, *, train_size: int = 1000, test_size: int = 100, seed: int = 0, **options: Any
    ) -> None:
        gym = optional_package("reasoning_gym", "reasoning-gym")
        # The composite task would hide which scorer runs. Several Sources do its job.
        if task not in (tasks := sorted(set(gym.factory.DATASETS) - {"composite"})):
            raise unknown_name("reasoning-gym task", task, tasks)
        sizes = whole(at_least=1)("train_size", train_size), whole(at_least=1)("test_size", test_size)
        if max(sizes) > _SEED_STRIDE:
            raise GroupwiseError(f"train_size and test_size may be {_SEED_STRIDE:,} at most.")
        self._task, base = task, 2 * whole(at_least=0)("seed", seed) * _SEED_STRIDE
        try:
            self._train, self._test = (
                gym.create_dataset(task, size=size, seed=base + number * _SEED_STRIDE, **options)
                for number, size in enumerate(sizes)
            )
        except (AssertionError, TypeError, ValueError) as error:
            raise GroupwiseError(f"reasoning-gym refuses these options for {task}: {error}") from error
        self._evaluates = bool(_EVALUATES.search(inspect.getsource(inspect.getmodule(type(self._train)))))  # type: ignore[arg-type]

    @cached_property
    def test(self) -> list[dict[str, Any]]:
        """Returns the held-out rows, each with `prompt`, `answer`, `task` and reasoning-gym's own `entry`."""
        return [self._row(entry) for entry in self._test]

    @cached_property
    def train(self) -> list[dict[str, Any]]:
        """Returns the training rows, without any question that is in `test`: a small task repeats under any seed."""
        held_out = {row["prompt"] for row in self.test}
        if not (rows := [self._row(entry) for entry in self._train if entry["question"] not in held_out]):
            raise GroupwiseError(f"Every question of {self._task} is among the test's. Lower test_size.")
        return rows

    @correctness()
    def correct(
        self, completion: str, task: str | None = None, entry: Any = None, *, think_prefilled: bool = False
    ) -> float | None:
        """Returns 1 if the final answer earns the task's full score, else 0. Another source's row gives None.

        Partial credit is dropped, since scorers give it to text that merely contains the answer, or to any answer.
        """
        if entry is None or task != self._task:
            return None  # a row of another source
        answer, is_marked = final_answer(completion, think_prefilled)
        spellings = dict.fromkeys([answer, bare(answer) if is_marked else answer])
        return max((self._score(each, entry) for each in spellings if each), default=0.0)

    def _score(self, answer: str, entry: dict[str, Any]) -> float:
        if answer == entry["answer"]:
            return 1.0
        if self._evaluates and not _is_inert(answer):
            return 0.0
        try:
            return float(self._is_right(answer, entry))
        except Exception:  # some scorers take the answer's form for granted
            return 0.0

    def _is_right(self, answer: str, entry: dict[str, Any]) -> bool:
        """Applies the task's scorer, or a stricter check for tasks whose scorer gives wrong answers a full score."""
        gold = entry["answer"]
        if self._task == "game_of_life_halting":  # any text counts as True
            return answer.casefold() == gold.casefold()
        if self._task == "coin_flip":  # so does the start of a number
            given, expected = parse_number(answer), Fraction(gold)
            return given is not None and abs(given - expected) <= min(Fraction(1, 10_000), expected / 100)
        if self._task == "puzzle24":  # and any four numbers that make 24 or a little more
            from sympy import parse_expr

            uses_them = sorted(map(int, re.findall(r"\d+", answer))) == sorted(entry["metadata"]["numbers"])
            return (
                uses_them
                and re.fullmatch(r"(?:[-+()\d\s]|[*/](?![*/]))+", answer) is not None
                and parse_expr(answer) == 24
            )
        return self._train.score_answer(answer, entry) >= 1

    def _row(self, entry: dict[str, Any]) -> dict[str, Any]:
        return {"prompt": entry["question"], "answer": entry["answer"], "task": self._task, "entry": entry}


def _is_inert(answer: str) -> bool:
    """Returns whether an answer is safe for a scorer that passes it to `eval`.

    It must be a literal, or a formula without quotes and attributes.
    """
    try:
        ast.literal_eval(answer)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return _ARITHMETIC.fullmatch(answer) is not None
    return "__" not in answer and not re.search(r"""["'][^"']*[(.\\]""", answer)  # sympy evaluates strings again
