"""Rewards for worker processes. They import little, so that a worker starts quickly."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

from groupwise.rewards.scoring import Scorer, TrainerState
from groupwise.types import Group, Prompt, Rollout


def groups_of(*texts):
    return [Group(Prompt("row 1", "q", (1,), {}), tuple(Rollout((5,), (0,), text, "stop", 0) for text in texts))]


def five_way_join():
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t(x)")
    database.executemany("INSERT INTO t VALUES (?)", [(x,) for x in range(1000)])
    database.execute("SELECT SUM(a.x + e.x) FROM t a, t b, t c, t d, t e")


def obeys(completion, folder=None):
    """Does what the completion says. Its processes leave their ids in `folder`."""
    if completion == "fork":
        sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
        child, without_variables = subprocess.Popen(sleeper), subprocess.Popen(sleeper, env={})
        starter = f"import subprocess; print(subprocess.Popen({sleeper}, start_new_session=True, stdout=-3).pid)"
        orphan = int(subprocess.check_output([sys.executable, "-c", starter]))
        for pid in (os.getpid(), child.pid, without_variables.pid, orphan):
            Path(folder, str(pid)).touch()
    if completion in ("join", "fork"):
        five_way_join()
    if completion == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.2 * (completion == "wait"))
    return {"score": 1 / (completion != "raise"), "pid": os.getpid()}


if __name__ == "__main__":
    Scorer(lambda completion: obeys(completion, sys.argv[1]), workers=1)(groups_of("fork"), TrainerState(0, 1))
