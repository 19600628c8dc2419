"""`Verifiers`: an environment of the verifiers library as a run's data, agent and reward."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

from groupwise.checks import optional, text, whole
from groupwise.envs.agents.agent import Agent, Running, Start
from groupwise.envs.agents.command import ProgramFailed
from groupwise.envs.agents.lifetime import Shared
from groupwise.envs.agents.verifiers_process import VerifiersFailed, VerifiersProcess
from groupwise.envs.json_values import as_json
from groupwise.errors import GroupwiseError, quoted, warn
from groupwise.types import Prompt

_VERSION = "0.4"  # the runner keeps verifiers off its cloud by what this version's code does
_MOST_TASKS, _MOST_OF_ENDLESS_TASKS = 100_000, 10_000
_HOW_TO_INSTALL = (
    f"Run: python -m venv .venv-verifiers && .venv-verifiers/bin/pip install 'verifiers=={_VERSION}.*'. Install the "
    "environment there too, and set python to .venv-verifiers."
)
_PRINTS_THE_VERSION = "import importlib.metadata as m; print('verifiers', m.version('verifiers'))"


class Verifiers(Agent):
    """An environment of the verifiers library, as a trainer's `agent`. It supplies the data and a reward too.

    It runs in a child process on this machine. The attribute `data` is a list of its tasks, each a row of the task's
    fields. Further rewards can name those fields, and `env_metrics`: a dict of the episode's metrics and named rewards.

    Args:
        id: the name of an installed task set. "user-sim+my-tasks" pairs one with another environment.
        python: the interpreter that has verifiers 0.4 and the task set, or its environment's folder. By default, ours.
        max_tasks: how many tasks `data` has at most. By default 100,000, or 10,000 of an endless task set.
        args: the settings of the task set and of the environment, such as its roles.
    """

    def __init__(
        self, id: str, *, python: str | os.PathLike[str] | None = None, max_tasks: int | None = None, **args: Any
    ) -> None:
        self.id = self.name = text("A verifiers environment's id", id)
        self.python, self.args = None if python is None else _interpreter(python), args
        self.max_tasks = optional(whole(at_least=1))("max_tasks", max_tasks)
        try:
            self._args = as_json(args)
        except TypeError as error:
            raise GroupwiseError(f"{id} gets its arguments as JSON, and {error}. Give plain values.") from error
        self._in_use, self._lock = Shared(self._running), Lock()

    @property
    def data(self) -> list[dict[str, Any]]:
        """The tasks, each as a row of its fields."""
        return self._description["rows"]

    @property
    def definition(self) -> Any:
        return [self.id, self._args, self._description["code"]]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._in_use:
            self._alive()  # now, so that no episode's clock runs while it starts again
            yield

    def names(self, column: str) -> bool:
        return column in self._description["fields"]

    def check_row(self, prompt: Prompt, row: Mapping[str, Any]) -> None:
        try:
            task = self._task(prompt, row)
        except TypeError as error:
            raise GroupwiseError(f"{prompt.source}: {self.id} gets its task as JSON, and {error}.") from error
        if lacking := [name for name in self._description["required"] if name not in task]:
            raise GroupwiseError(
                f"A task of {self.id} needs {lacking[0]!r}, and {prompt.source} has no such column. Add it, or leave "
                "data out to get the environment's own tasks."
            )

    def start(self, start: Start) -> Running:
        task = self._task(start.prompt, start.row)
        return self._alive().ask("play", base_url=start.base_url, api_key=start.api_key, row=task)

    def _task(self, prompt: Prompt, row: Mapping[str, Any]) -> dict[str, Any]:
        cells = {**row, "prompt": prompt.content} if prompt.content else row
        return as_json({name: cell for name, cell in cells.items() if self.names(name)})

    @cached_property
    def _description(self) -> dict[str, Any]:
        limits = {"most": self.max_tasks or _MOST_TASKS, "most_if_endless": self.max_tasks or _MOST_OF_ENDLESS_TASKS}
        with self._in_use:
            description = self._awaited(self._alive().ask("describe", **limits))
        if description["is_cut"] and self.max_tasks is None:
            warn(f"Only the first {_MOST_TASKS:,} tasks of {self.id} are read. For more, set max_tasks.")
        return description

    @contextmanager
    def _running(self) -> Iterator[None]:
        _check_version(self.python)
        self._process = self._loaded()
        try:
            yield
        finally:
            self._process.close()

    def _alive(self) -> VerifiersProcess:
        """Returns the process, after starting it again if it has died."""
        with self._lock:
            if self._process.failure is not None:
                self._process.close()
                self._process = self._loaded()
            return self._process

    def _loaded(self) -> VerifiersProcess:
        process = VerifiersProcess(self.python or sys.executable)
        try:
            self._awaited(process.ask("load", id=self.id, args=self._args))
        except BaseException:
            process.close()
            raise
        return process

    def _awaited(self, request: Running) -> Any:
        try:
            return request.result.result()
        except ProgramFailed as failure:
            why = failure.error if isinstance(failure, VerifiersFailed) else f"the trainer {failure}"
            message = f"Cannot use the verifiers environment {quoted(self.id)}: {why.rstrip('.')}."
            trace = "\n".join(failure.output.splitlines()[-8:])
            raise GroupwiseError(f"{message}\n{trace}".rstrip()) from None


def _interpreter(python: Any) -> str:
    """Returns an interpreter's absolute path. Links stay, since that of an environment leads out of it."""
    if not isinstance(python, str | os.PathLike):
        raise GroupwiseError(f"python must be an interpreter's path or its environment's folder, not {quoted(python)}.")
    given = Path(python).expanduser()
    file = given / "bin" / "python" if given.is_dir() else given
    if (found := shutil.which(file.absolute()) or shutil.which(file)) is None:
        raise GroupwiseError(
            f"python={quoted(os.fspath(python))} is no interpreter, or folder with bin/python. {_HOW_TO_INSTALL}"
        )
    return os.path.abspath(found)  # noqa: PTH100


def _check_version(python: str | None) -> None:
    command = [python or sys.executable, "-c", _PRINTS_THE_VERSION]
    try:
        printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
    except OSError as error:
        raise GroupwiseError(f"{python} cannot be run: {error.strerror}. {_HOW_TO_INSTALL}") from error
    version = next((line.split()[1] for line in printed.splitlines() if line.startswith("verifiers ")), None)
    if version is None or not version.startswith(f"{_VERSION}."):
        has = "does not have verifiers" if version is None else f"has verifiers {version}, and {_VERSION} is needed"
        raise GroupwiseError(f"{command[0]} {has}. {_HOW_TO_INSTALL}")
