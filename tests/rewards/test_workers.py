"""Rewards in worker processes."""

import multiprocessing
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean

import psutil
import pytest
import torch

from groupwise import GroupwiseError, GroupwiseWarning
from groupwise.recipe_files import imported
from groupwise.rewards import final_number
from groupwise.rewards.scoring import Scorer, TrainerState
from tests.processes import wait_until
from tests.rewards.untrusted import groups_of, obeys
from tests.shared import ROOT
from tests.tiny import tiny_trainer, weights


def score(reward, *texts, **options):
    return Scorer(reward, **{"workers": 2} | options)(groups_of(*texts), TrainerState(0, 1))


def alive(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in pids if pid is not None and is_alive(pid)]


def pids_in(folder):
    return [int(file.name) for file in folder.iterdir()]


def test_a_run_with_workers_equals_one_without_and_keeps_them_only_while_it_trains():
    def each(completion, log_metric):
        log_metric("worker", os.getpid())
        return len(set(completion))

    def batch(completions, trainer_state, log_extra):
        log_extra("note", completions)
        return [None if "a" in text else trainer_state.global_step + len(text) for text in completions]

    rows = [{"prompt": "say", "answer": 7}]
    here, there = (tiny_trainer(data=rows, rewards=[each, batch, final_number], reward_workers=n) for n in (None, 1))
    assert [step["reward"] for step in here.train()] == [step["reward"] for step in there.train()]
    assert torch.equal(weights(here.model), weights(there.model))
    (worker,) = {step["worker"] for step in there.history}
    assert worker != os.getpid() and not alive([int(worker)])


def test_a_call_that_hangs_crashes_or_raises_costs_only_its_completion_and_leaves_no_process(tmp_path):
    scorer = Scorer(partial(obeys, folder=tmp_path), workers=2, timeout=3, on_error=-1.0)
    with scorer.in_use(), pytest.warns(GroupwiseWarning, match="score -1"):
        scores = scorer(groups_of("a", "fork", "b", "crash", "raise", "c"), TrainerState(0, 1))
        assert len(pids_in(tmp_path)) == 4
        wait_until(lambda: not alive(pids_in(tmp_path)), 10)
    assert (scores.by_reward, scores.failed) == ({"obeys": [1, -1, 1, -1, -1, 1]}, 3)
    assert not alive(scores.extras["obeys/pid"])


def test_no_process_outlives_a_trainer_that_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-m", "tests.rewards.untrusted", tmp_path], cwd=ROOT) as trainer:
        wait_until(lambda: len(pids_in(tmp_path)) == 4)
        family = [each.pid for each in psutil.Process(trainer.pid).children(recursive=True)]
        trainer.kill()
    wait_until(lambda: not alive([*family, *pids_in(tmp_path)]), 30)


def test_time_in_the_queue_does_not_count():
    assert score(obeys, *["wait"] * 8, workers=1, timeout=1).by_reward == {"obeys": [1] * 8}


def test_by_default_a_failure_stops_the_run_with_its_line():
    with pytest.raises(GroupwiseError, match=r"'obeys' raised ZeroDivisionError.*untrusted.py, line"):
        score(obeys, "join", "raise")


def test_a_batch_function_is_split_so_that_one_completion_cannot_fail_the_rest():
    def batch(completions):
        return [1 / len(text) for text in completions]

    with pytest.warns(GroupwiseWarning, match="ZeroDivisionError"):
        assert score(batch, "a", "bb", "", on_error=0.0).by_reward == {"batch": [1, 0.5, 0]}


@pytest.mark.parametrize("texts", [("a", "bb", "ccc"), ("a", "b", "ccc")])
def test_a_batch_function_that_compares_completions_keeps_its_batch(texts):
    def shortest(completions):
        return [len(text) == min(map(len, completions)) for text in completions]

    with pytest.warns(GroupwiseWarning, match="compares completions"):
        assert score(shortest, *texts).by_reward == {"shortest": shortest(texts)}


def test_a_batch_function_logs_what_it_would_without_workers(recwarn):
    def logging(figure):
        return lambda completions, log_metric: (
            log_metric("length", figure(map(len, completions))) or [0] * len(completions)
        )

    assert score(logging(fmean), "a", "bbb", workers=1).metrics == {"length": 2} and not recwarn.list
    with pytest.warns(GroupwiseWarning, match="compares completions"):
        assert score(logging(max), "a", "bbb", workers=1).metrics == {"length": 3}


def test_a_reward_can_start_processes_of_its_own():
    def exit_code(completion):
        child = multiprocessing.get_context(completion or None).Process(target=sys.exit, args=(7,))
        child.start()
        child.join()
        return child.exitcode

    assert score(exit_code, "", "spawn", workers=1).by_reward == {"exit_code": [7, 7]}


def test_what_cannot_run_in_a_worker_is_refused():
    async def awaited(completion):
        return 0

    database = sqlite3.connect(":memory:")
    with pytest.raises(GroupwiseError, match="Open connections inside the function"):
        Scorer(lambda completion: database.total_changes, workers=1)
    with pytest.raises(GroupwiseError, match="no effect on async rewards"):
        Scorer(awaited, workers=1)


def test_functions_from_two_files_of_one_name_work_in_any_pool(tmp_path):
    functions = []
    for number in (1, 2):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "rewards.py").write_text(f"def mine(completion):\n    return {number}\n")
        functions.append(imported(folder / "rewards.py").mine)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert [pool.submit(each, "").result() for each in functions] == [1, 2]
    assert score(functions, "a").rows() == [(1, 2)]
