"""Kills reward workers or agents' programs, and every process that they started.

Run as a program, it does so when the trainer dies, even of SIGKILL. The processes are found by an environment variable,
which a process keeps when it leaves its parent or its session.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import sleep

import psutil

VARIABLE = "GROUPWISE_CHILD"

_POLL_SECONDS = 0.2


@contextmanager
def watching(mark: str) -> Iterator[None]:
    """Kills the marked processes at the end of the block, or when this process dies within it."""
    reaper = subprocess.Popen([sys.executable, "-P", __file__, str(os.getpid()), mark], start_new_session=True)
    try:
        yield
    finally:
        kill_marked(mark)
        reaper.kill()
        reaper.wait()


def kill_group(leader: int) -> None:
    with suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(leader, 9)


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
                kill_group(process.pid)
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
