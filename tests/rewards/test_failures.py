"""Rewards that raise or hang."""

import asyncio
import math
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from groupwise import GroupwiseError, GroupwiseWarning
from groupwise.rewards.scoring import Scorer, TrainerState
from tests.rewards.test_scoring import GROUPS
from tests.tiny import tiny_trainer, vowels


def raises(completion):
    return 1 / (completion == "yes")


def exits(completion):
    return 1 if completion == "yes" else exit(3)


def sleeps(completion):
    return 1 if completion == "yes" else time.sleep(600)


def backtracks(completion):
    """It holds the interpreter's lock, so no other thread can end it."""
    return 1 if completion == "yes" else re.fullmatch("(a+)+b", "a" * 80)


def catches_everything(completion):
    while completion != "yes":
        try:
            time.sleep(600)
        except Exception:
            continue
    return 1


async def awaits(completion):
    return 1 if completion == "yes" else await asyncio.Event().wait()


async def raises_later(completion):
    return raises(completion)


FAILURES = [
    *((each, "raised ZeroDivisionError") for each in (raises, raises_later)),
    (exits, "raised SystemExit"),
    *((each, "did not return within reward_timeout=0.2") for each in (sleeps, backtracks, catches_everything, awaits)),
]


def score(*functions, on_error="unscored"):
    return Scorer(list(functions), on_error=on_error, timeout=0.2)(GROUPS, TrainerState(0, 1))


@pytest.mark.parametrize(("function", "how"), FAILURES)
def test_by_default_it_stops_the_run(function, how):
    with pytest.raises(GroupwiseError, match=f"'{function.__name__}' {how}.*on_reward_error"):
        score(function, on_error="stop")


@pytest.mark.parametrize(("function", "how"), FAILURES)
def test_or_its_completion_loses_every_score_and_is_counted(function, how):
    score(lambda completion: asyncio.sleep(0))  # starts the event loop's thread
    threads = threading.active_count()
    with pytest.warns(GroupwiseWarning, match=how):
        scores = score(function, lambda completion: 5)
    assert (scores.rows(), scores.failed) == ([(1, 5), (None, None)] * 2, 2)
    assert threading.active_count() <= threads
    assert (signal.getsignal(signal.SIGVTALRM), signal.getitimer(signal.ITIMER_VIRTUAL)) == (signal.SIG_DFL, (0, 0))


@pytest.mark.parametrize("function", [raises, sleeps, awaits])
def test_or_it_gets_the_score_that_was_set_and_keeps_its_others(function):
    with pytest.warns(GroupwiseWarning, match="Such completions score -2"):
        scores = score(function, lambda completion: 5, on_error=-2.0)
    assert (scores.rows(), scores.failed) == ([(1, 5), (-2, 5)] * 2, 2)


def test_an_async_reward_that_blocks_costs_only_its_own_completion():
    released = threading.Event()

    async def blocks(completion, prompt):
        await asyncio.sleep(0)
        return released.wait(600) if (completion, prompt) == ("yes", "q1") else await asyncio.sleep(0, 1)

    try:
        with pytest.warns(GroupwiseWarning, match="did not return"):
            assert Scorer(blocks, on_error=0, timeout=2)(GROUPS, TrainerState(0, 1)).rows() == [(0,), (1,), (1,), (1,)]
    finally:
        released.set()


def test_async_calls_have_a_cap_and_their_wait_for_it_is_not_timed():
    running, most = set(), []

    async def slow(completion):
        running.add(token := object())
        most.append(len(running))
        await asyncio.sleep(0.1)
        running.remove(token)
        return 1

    assert Scorer(slow, timeout=1, concurrency=2)(GROUPS * 6, TrainerState(0, 1)).rows() == [(1,)] * 24
    assert max(most) == 2


def test_a_batch_without_scores_reports_no_reward():
    with pytest.warns(GroupwiseWarning, match="left unscored"):
        (step,) = tiny_trainer(rewards=lambda completion: 1 / 0, on_reward_error="unscored", steps=1).train()
    assert math.isnan(step["reward"])
    assert math.isnan(step["rewards/lambda/mean"])


def test_a_batch_function_fails_for_its_whole_batch():
    with pytest.warns(GroupwiseWarning):
        assert score(lambda completions: 1 / 0).failed == 4


def test_a_reward_can_use_its_own_alarm():
    def alarmed(completion):
        rung = []
        usual = signal.signal(signal.SIGALRM, lambda *_: rung.append(True))
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while not rung:
            pass
        signal.signal(signal.SIGALRM, usual)
        return 1

    assert Scorer(alarmed, timeout=60)(GROUPS, TrainerState(0, 1)).rows() == [(1,)] * 4


def test_the_limit_holds_off_the_main_thread():
    never = threading.Event()
    with ThreadPoolExecutor() as pool, pytest.raises(GroupwiseError, match="did not return"):
        pool.submit(score, lambda completion: never.wait(), on_error="stop").result()
    never.set()


def test_a_run_goes_on_and_reports_the_count():
    def picky(completion):
        return vowels(completion) / ("x" not in completion)

    with pytest.warns(GroupwiseWarning, match="left unscored"):
        (step,) = tiny_trainer(rewards=picky, on_reward_error="unscored", steps=1, group_size=32).train()
    assert 0 < step["rewards/failed"] == step["completions/unscored"] < 64
