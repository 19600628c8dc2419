"""Kills reward workers and every process that they started.

Run as a program, it does so when the trainer dies, even of SIGKILL. The processes are found by an environment variable,
which a process keeps when it leaves its parent or its session.
"""

import os
import sys
from contextlib import suppress
from time import sleep

import psutil

VARIABLE = "GROUPWISE_REWARD_WORKER"

_POLL_SECONDS = 0.2


def kill_marked(mark: str) -> None:
    """Kills the processes whose variable starts with `mark`, their descendants and the process groups they lead."""
    while marked := [process for process in psutil.process_iter() if _mark_of(process).startswith(mark)]:
        family = list(marked)
        for process in marked:
            with suppress(psutil.Error):
                family += process.children(recursive=True)
        for process in family:
            with suppress(psutil.Error, OSError):
                process.kill()
                if hasattr(os, "killpg"):
                    os.killpg(process.pid, 9)
        sleep(0.005)


def _mark_of(process: psutil.Process) -> str:
    try:
        return process.environ().get(VARIABLE, "")
    except (psutil.Error, OSError):  # it has ended, or is another user's
        return ""


if __name__ == "__main__":
    while psutil.Process().ppid() == int(sys.argv[1]):
        sleep(_POLL_SECONDS)
    kill_marked(sys.argv[2])
