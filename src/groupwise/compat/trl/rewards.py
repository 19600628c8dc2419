"""The functions of `trl.rewards`, with TRL's names, arguments and values. `groupwise.rewards` has our own."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from groupwise.checks import number, whole
from groupwise.errors import optional_package
from groupwise.rewards.function import correctness

__all__ = [
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]

Chats = Sequence[Sequence[dict[str, Any]]]
Rewards = list[float | None]
LogExtra = Callable[[str, list[Any]], None] | None
Verdict = tuple[float | None, str, str]  # with how the solution and the answer were read

_PARSING_SECONDS, _COMPARING_SECONDS = 10, 5


@correctness()
def accuracy_reward(completions: Chats, solution: Sequence[str], log_extra: LogExtra = None, **kwargs: Any) -> Rewards:
    """Returns 1 for each completion whose marked answer is mathematically equal to its `solution`, and else 0.

    Each completion is a list of messages. A solution that cannot be parsed gives None. Needs the `math` extra.
    """
    verdicts = [_verdict(chat[0]["content"], gold) for chat, gold in zip(completions, solution, strict=True)]
    return _reported(verdicts, solution, log_extra)


@correctness()
def reasoning_accuracy_reward(
    completions: Chats,
    solution: Sequence[str],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: LogExtra = None,
    **kwargs: Any,
) -> Rewards:
    """Returns `accuracy_reward` of the text after each completion's reasoning, or 0 if the reasoning never ends.

    `reasoning_delimiters` are the strings that end the reasoning: by default, "</think>".
    """

    def judged(text: str, gold: str) -> Verdict:
        for end in ["</think>"] if reasoning_delimiters is None else reasoning_delimiters:
            if end in text:
                return _verdict(text.rpartition(end)[2], gold)
        return 0.0, "[incomplete reasoning]", "[incomplete reasoning]"

    verdicts = [judged(chat[0]["content"], gold) for chat, gold in zip(completions, solution, strict=True)]
    return _reported(verdicts, solution, log_extra)


def think_format_reward(completions: Chats, **kwargs: Any) -> list[float]:
    """Returns 1 for each completion that starts with <think>, closes it and opens no other, and else 0.

    The chat template may have written the opening tag.
    """

    def whole_text(message: dict[str, Any], is_open: bool) -> str:
        if message.get("reasoning_content") and message["content"]:  # the tokenizer has taken the two apart
            return f"<think>{message['reasoning_content']}</think>{message['content']}"
        return "<think>" * is_open + message["content"]

    prefilled = kwargs.get("think_prefilled", ())  # which only this function is given
    texts = [whole_text(chat[0], bool(is_open)) for chat, is_open in zip_longest(completions, prefilled)]
    return [float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text) for text in texts]


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., Rewards]:
    """Returns a reward that scales `accuracy_reward` by length, along half a cosine (Yeo et al. 2025).

    From 0 to `max_len` tokens, a right answer falls from `max_value_correct` to `min_value_correct`, and a wrong one
    rises from `min_value_wrong` to `max_value_wrong`.
    """
    ends = {1.0: (max_value_correct, min_value_correct), 0.0: (min_value_wrong, max_value_wrong)}
    return _named("cosine_scaled_reward", _cosine_scaled, whole(at_least=1)("max_len", max_len), ends)


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., Rewards]:
    """Returns a reward of `max_penalty` times the share of a completion's token n-grams that repeat an earlier one."""
    size, most = whole(at_least=1)("ngram_size", ngram_size), number(at_most=0)("max_penalty", max_penalty)
    return _named("repetition_penalty_reward", _repetition, size, most)


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., Rewards]:
    """Returns DAPO's soft overlong penalty as a reward (Yu et al. 2025, eq. 13).

    It falls linearly from 0 to -1 over the last `soft_punish_cache` tokens before `max_completion_len`.
    """
    return _named("soft_overlong_punishment_reward", _overlong, max_completion_len, soft_punish_cache)


def _named(name: str, function: Callable[..., Rewards], *settings: Any) -> Callable[..., Rewards]:
    """Binds a reward's settings and names it. It is a partial and not a closure, so that it can be pickled."""
    reward: Any = partial(function, *settings)
    reward.__name__ = name
    return reward


def _cosine_scaled(
    longest: int,
    ends: dict[float, tuple[float, float]],
    /,
    completions: Chats,
    solution: Sequence[str],
    completion_ids: Sequence[Sequence[int]],
    **_: Any,
) -> Rewards:
    def scaled(right: float, length: int) -> float:
        if_empty, if_longest = ends[right]
        return if_longest + (if_empty - if_longest) * (1 + math.cos(math.pi * min(length / longest, 1))) / 2

    pairs = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
    return [None if right is None else scaled(right, len(token_ids)) for right, token_ids in pairs]


def _repetition(size: int, most: float, /, completion_ids: Sequence[Sequence[int]], **_: Any) -> Rewards:
    ngrams = ([tuple(ids[end - size : end]) for end in range(size, len(ids) + 1)] for ids in completion_ids)
    return [most * (1 - len(set(each)) / len(each)) if len(set(each)) < len(each) else 0.0 for each in ngrams]


def _overlong(longest: int, slope: int, /, completion_ids: Sequence[Sequence[int]], **_: Any) -> Rewards:
    excesses = (len(token_ids) - (longest - slope) for token_ids in completion_ids)
    return [0.0 if excess <= 0 else -excess / max(slope, excess) for excess in excesses]


def _verdict(text: str, solution: str) -> Verdict:
    math_verify, latex = (optional_package(name, "math") for name in ("math_verify", "latex2sympy2_extended"))
    timed = threading.current_thread() is threading.main_thread()  # its time limit is a signal
    parsing, comparing = (_PARSING_SECONDS, _COMPARING_SECONDS) if timed else (None, None)
    if not (gold := math_verify.parse(solution, parsing_timeout=parsing)):
        return None, "[unparseable]", "[skipped]"
    marked = math_verify.LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=latex.NormalizationConfig(units=True),
    )
    answer = math_verify.parse(text, [marked], extraction_mode="first_match", parsing_timeout=parsing)
    return float(math_verify.verify(gold, answer, timeout_seconds=comparing)), str(gold), str(answer or "[unparseable]")


def _reported(verdicts: Sequence[Verdict], solution: Sequence[str], log_extra: LogExtra) -> Rewards:
    if log_extra is not None:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", [gold for _, gold, _ in verdicts])
        log_extra("answer_parsed", [answer for _, _, answer in verdicts])
    return [reward for reward, _, _ in verdicts]
