"""A program as an agent: a process for each episode."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import sha256
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event
from typing import IO, Any
from uuid import uuid4

from groupwise.envs.agents.agent import Agent, Running, Start
from groupwise.envs.agents.lifetime import Shared
from groupwise.envs.json_values import as_json
from groupwise.errors import GroupwiseError, quoted
from groupwise.event_loop import Worker
from groupwise.rewards import reaper
from groupwise.types import Prompt, find_column

_LONGEST_RESULT, _LONGEST_ERROR = 1 << 22, 1 << 12  # bytes
_SECONDS_BETWEEN_LOOKS = 0.1


class ProgramFailed(Exception):
    """The failure of an agent's process. `output` is the end of what it wrote to its standard error."""

    def __init__(self, how: str, output: str = "") -> None:
        lines = output.strip().splitlines()[::-1]
        cause = next((line for line in lines if re.match(r"[\w.]*Error\b", line)), lines[0] if lines else "")
        super().__init__(f"{how}: {cause}" if cause else how)
        self.output = output


class CommandAgent(Agent):
    """A command that reads its row as JSON, and writes its result on its last line. No shell runs it."""

    def __init__(self, words: Any) -> None:
        is_a_list = isinstance(words, list | tuple) and all(isinstance(w, str | int | os.PathLike) for w in words)
        if not is_a_list or not words:
            raise GroupwiseError(f"An agent's command is a list of words, as [python, agent.py], not {quoted(words)}.")
        self.words = [str(word) for word in words]
        if shutil.which(self.words[0]) is None:
            raise GroupwiseError(f"The agent's program {quoted(self.words[0])} is not on the PATH, or cannot be run.")
        self.files = [word for word in self.words[1:] if os.path.isfile(word)]  # noqa: PTH113 - a word may be too long
        self.name = " ".join(Path(word).name for word in (self.words[0], *self.files))
        self._mark, self._numbers = uuid4().hex, count()
        self._reaper = Shared(partial(reaper.watching, self._mark))

    @property
    def definition(self) -> Any:
        return [sha256(Path(w).read_bytes()).hexdigest() if w in self.files else w for w in self.words[1:]]

    def in_use(self) -> Shared:
        return self._reaper

    def check_row(self, prompt: Prompt, row: Mapping[str, Any]) -> None:
        for name, cell in row.items():
            try:
                as_json(cell)
            except TypeError as error:
                raise GroupwiseError(
                    f"{prompt.source}: the agent gets its row as JSON, and {error}. Remove the column {quoted(name)}."
                ) from error

    def start(self, start: Start) -> Running:
        worker, stopped, mark = Worker(), Event(), f"{self._mark}/{next(self._numbers)}/"
        result = worker.submit(lambda: self._run(start, mark, stopped))
        worker.retire()

        def stop() -> Future:
            stopped.set()
            return result

        return Running(result, stop)

    def _run(self, start: Start, mark: str, stopped: Event) -> Any:
        environment = {
            "OPENAI_AGENTS_DISABLE_TRACING": "1",  # or the Agents SDK would send the episode to OpenAI
            **os.environ,
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), start.base_url),
            "OPENAI_API_KEY": start.api_key,
            "GROUPWISE_SEED": str(start.seed),
            reaper.VARIABLE: mark,
        }
        # Files, since a pipe fills up, and stays open while any descendant lives.
        with ExitStack() as stack:
            row, output, errors = (stack.enter_context(TemporaryFile()) for _ in range(3))
            row.write(json.dumps(as_json(_in_lower_case_too(start.row))).encode() + b"\n")
            row.seek(0)
            process = subprocess.Popen(
                self.words, stdin=row, stdout=output, stderr=errors, env=environment, start_new_session=True
            )
            while process.returncode is None and not stopped.is_set():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_BETWEEN_LOOKS)
            reaper.kill_group(process.pid)
            reaper.kill_marked(mark)
            if code := process.wait():
                raise ProgramFailed(f"ended with status {code}", _tail(errors, _LONGEST_ERROR))
            text = _tail(output, _LONGEST_RESULT)
            if output.tell() > _LONGEST_RESULT and "\n" not in text.rstrip():
                raise ProgramFailed(f"wrote a last line of over {_LONGEST_RESULT >> 20} MiB")
        return _result_in(text.replace("\r\n", "\n"))


def _result_in(output: str) -> Any:
    """Returns the JSON object or string that ends a program's output, or else its last line, even if that is empty."""
    lines = output.rstrip().split("\n")
    is_indented = lines[-1] == "}" and "{" in lines
    with suppress(ValueError, RecursionError):
        start = len(lines) - 1 - (lines[::-1].index("{") if is_indented else 0)
        if isinstance(value := json.loads("\n".join(lines[start:])), Mapping | str):
            return value
    return output.removesuffix("\n").rpartition("\n")[2]


def _in_lower_case_too(row: Mapping[str, Any]) -> dict[str, Any]:
    """Adds "question" beside "Question", as a function that names it would get that column."""
    names = (str(name).strip().lower() for name in row)
    return dict(row) | {name: row[column] for name in names if (column := find_column(row, name)) is not None}


def _tail(file: IO[bytes], size: int) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
    return file.read().decode(errors="replace")
