"""Real processes that start quickly: they are forked from one that has imported torch and transformers."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess
from time import monotonic, sleep

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("groupwise.cli.main", "groupwise.cli.recipe", "groupwise.cli.train", "peft", "bitsandbytes", "pytest"),
        *("torch.distributed.checkpoint", "torch.distributed.fsdp", "torch._dynamo"),
        *(f"transformers.models.{kind}.modeling_{kind}" for kind in ("llama", "gpt2")),
        *("tests.shared_trials", "tests.frozen_heap"),
    ]
)


def started(function, *arguments):
    process = FORKS.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def command(folder, *arguments, outputs=("output.txt", "output.txt")):
    """As the `groupwise` command in `folder`, with its standard output and error in those files there."""
    from groupwise.cli.main import main

    os.chdir(folder)
    for stream, name in enumerate(outputs, start=1):
        with Path(name).open("a") as output:
            os.dup2(output.fileno(), stream)
    sys.argv = ["groupwise", *map(str, arguments)]
    main()


def finished_command(folder, *arguments):
    """What `subprocess.run` would return for it."""
    (code,) = exit_codes([started(partial(command, outputs=("out.txt", "err.txt")), folder, *arguments)], 900)
    return CompletedProcess(arguments, code, *(Path(folder, name).read_text() for name in ("out.txt", "err.txt")))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def started_ranks(size, function, *arguments, results=None):
    """With the variables that torchrun sets, but without its agent, which would end the survivors itself."""
    port = free_port()
    return [started(_as_rank, rank, size, port, results, function, arguments) for rank in range(size)]


def on_ranks(size, function, *arguments):
    """Each rank's result."""
    with tempfile.TemporaryDirectory() as results:
        assert exit_codes(started_ranks(size, function, *arguments, results=results), 600) == [0] * size
        return [pickle.loads(Path(results, str(rank)).read_bytes()) for rank in range(size)]


def exit_codes(processes, seconds=120):
    """None for one that is still running then, which is killed."""
    deadline = monotonic() + seconds
    for process in processes:
        process.join(max(deadline - monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def wait_until(condition, seconds=120):
    deadline = monotonic() + seconds
    while not condition():
        assert monotonic() < deadline
        sleep(0.002)


def _as_rank(rank, size, port, results, function, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_RUN_ID="test")
    result = function(*arguments)
    if results:
        Path(results, str(rank)).write_bytes(pickle.dumps(result))
