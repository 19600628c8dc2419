"""Implements `--processes N`: reruns the command under torchrun, on this machine and listening on loopback only."""

import os
import signal
import sys
from collections.abc import Sequence
from threading import Thread
from time import sleep
from typing import NoReturn
from urllib.parse import urlsplit

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LAUNCHER = "GROUPWISE_LAUNCHER"
_POLL_SECONDS = 0.2


def launch(processes: int, arguments: Sequence[str]) -> NoReturn:
    """Runs `groupwise` with `arguments` on `processes` ranks, and exits with their status."""
    import logging

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from groupwise.runtime.heartbeat import listening_store

    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // processes, 1)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")  # its 30 seconds are too few to end a step and save
    logging.disable()  # the ranks say what went wrong
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK)
    os.environ[_LAUNCHER] = str(os.getpid())
    store = listening_store("127.0.0.1")  # torchrun shares a store that is already at its port
    flags = ["--master-addr=127.0.0.1", f"--master-port={store.port}", f"--nproc-per-node={processes}"]
    try:
        run.main([*flags, "--module", "--", "groupwise", *arguments])
    except SignalException as stopped:
        sys.exit(128 + stopped.sigval)
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        if failure.exitcode < 0:
            print(
                f"Error: rank {rank} was ended by {failure.signal_name()}. The same command continues.", file=sys.stderr
            )
        sys.exit(abs(failure.exitcode))
    sys.exit(0)


def end_with_the_launcher() -> None:
    """Makes a rank that `launch` started die with the launcher.

    torchrun gives each rank a session of its own, where it would outlive a SIGKILL of the launcher.
    """

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if (launcher := os.environ.pop(_LAUNCHER, None)) is not None:
        Thread(target=watch, args=(int(launcher),), daemon=True).start()


def keep_nccl_on_loopback(server_url: str | None) -> None:
    """Binds NCCL to loopback in a rank that `launch` started, unless weights may go to a server on another machine."""
    is_local = server_url is None or urlsplit(server_url).hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
    if is_local and os.environ.get("GLOO_SOCKET_IFNAME") == _LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _LOOPBACK)
