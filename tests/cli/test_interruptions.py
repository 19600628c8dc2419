"""The command, stopped and given again."""

import os
import signal
import time

import psutil
import pytest

from scripts.kill_and_resume import kills
from tests.processes import command, exit_codes, started, wait_until
from tests.rewards.test_workers import alive
from tests.runs import REWARDS, kept_steps, logged, read_lines, write_project

WAITS = """
import pathlib, time

def waits(completions, trainer_state):
    while trainer_state.global_step == 2 and pathlib.Path("hold").exists():
        pathlib.Path("waiting").touch()
        time.sleep(0.01)
    return [0] * len(completions)
"""
STUCK = """
from groupwise.rewards import limits
from tests.rewards.untrusted import five_way_join

limits._STUCK_SECONDS = 0.5
"""
TRAIN = ("train", "recipe.yaml", "--rewards", "[rewards.py:noisy, rewards.py:waits]", "--steps", "4")


@pytest.fixture
def project(tmp_path):
    write_project(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS + WAITS)
    return tmp_path


def finished(project, *flags):
    return exit_codes([started(command, project, *TRAIN, *flags)]) == [0]


def test_sigkill(project):
    assert [kill.same_result for kill in kills(project, 3)] == [True] * 3


def test_the_ranks_end_when_the_command_that_started_them_is_killed(project):
    (project / "rewards.py").write_text("import os, time\nopen(f'rank-{os.getpid()}', 'w')\ntime.sleep(600)")
    run = started(command, project, *TRAIN, "--processes", "1")
    wait_until(lambda: list(project.glob("rank-*")))
    run.kill()
    wait_until(lambda: not alive([int(file.name[5:]) for file in project.glob("rank-*")]), 30)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_the_same_command_continues(project, number, code):
    flags = ("--save_steps", "null")
    (project / "hold").touch()
    run = started(command, project, *TRAIN, *flags)
    wait_until((project / "waiting").exists)
    os.kill(run.pid, number)
    assert exit_codes([run]) == [code]
    assert kept_steps(project / "runs/recipe") == [2]
    (project / "hold").unlink()
    assert finished(project, *flags) and finished(project, *flags)  # a finished run is left alone
    assert "Resuming runs/recipe after step 2 of 4" in (project / "output.txt").read_text()
    assert logged(project / "runs/recipe") == logged(project / "runs/recipe-2")


@pytest.mark.parametrize(("limit", "number", "code"), [("1", None, 2), ("600", signal.SIGINT, 130)])
def test_a_reward_that_nothing_can_interrupt_ends_the_run_with_a_checkpoint(project, limit, number, code):
    (project / "rewards.py").write_text(REWARDS + WAITS.replace("time.sleep(0.01)", "five_way_join()") + STUCK)
    (project / "hold").touch()
    run = started(command, project, *TRAIN, "--save_steps", "null", "--reward_timeout", limit)
    wait_until((project / "waiting").exists)
    if number:
        time.sleep(0.5)  # until it is inside SQLite
        os.kill(run.pid, number)
    assert exit_codes([run]) == [code]
    assert "cannot be interrupted, so the process ends. Set reward_workers" in (project / "output.txt").read_text()
    assert kept_steps(project / "runs/recipe") == [2]
    (project / "hold").unlink()
    assert finished(project)
    assert "Resuming runs/recipe after step 2 of 4" in (project / "output.txt").read_text()


def test_processes(project):
    (project / "hold").touch()
    run = started(command, project, *TRAIN, "--processes", "2", "--fsdp")
    wait_until(lambda: (project / "waiting").exists() or not run.is_alive(), 300)
    family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    listening = [each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"]
    (project / "hold").unlink()
    assert exit_codes([run]) == [0], (project / "output.txt").read_text()
    assert set(listening) == {"127.0.0.1"}
    assert (project / "output.txt").read_text().count("Saved the model of step 4") == 1
    assert [step["step"] for step in read_lines(project / "runs/recipe/metrics.jsonl")] == [1, 2, 3, 4]
    assert any(project.glob("runs/recipe/checkpoints/step-4/model/shard-00002*"))
