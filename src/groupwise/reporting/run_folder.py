"""The files of a run: run.json, metrics.jsonl and rollouts.jsonl, and the lock that keeps other runs out."""

import json
import math
import os
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from shutil import rmtree
from typing import Any

from filelock import FileLock, Timeout

from groupwise.errors import FolderTaken, GroupwiseError
from groupwise.files import Log, replace_text
from groupwise.reporting.records import lines, plain
from groupwise.version import __version__

FORMAT_VERSION = 1
FINISHED = ".finished"  # the command has saved the last step's model
SAVED_MODELS = ("model", "best")
_CHECKPOINTED = ".checkpointed"
_LOGS = ("metrics.jsonl", "rollouts.jsonl")
_PEEK_SECONDS = 0.5  # a command that looks for its own run holds each folder's lock for a moment


class RunFolder:
    """A run's output folder. Nothing is written until `claim`, so a run that fails to start leaves nothing behind."""

    def __init__(self, path: Path) -> None:
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise GroupwiseError(f"output_dir {path} cannot be made: {existing} is not a folder that you can write to.")
        self.path, self._lock = (
            path.absolute(),
            FileLock(path.absolute() / ".lock", timeout=_PEEK_SECONDS, thread_local=False),
        )
        self._logs = {name: Log(self.path / name) for name in _LOGS}
        self._as_left = self._marks()

    def recipe(self) -> dict[str, Any] | None:
        """Returns the recipe of the run in this folder, or None if there is no run. Raises if that run is live."""
        if not any(self._marks()):
            return None
        self.claim()
        self.release()
        try:
            run = json.loads((self.path / "run.json").read_bytes())
            format_version, recipe = run["format_version"], run["recipe"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise FolderTaken(self.path, "whose run.json cannot be read") from error
        if format_version != FORMAT_VERSION:
            raise FolderTaken(self.path, f"of format {format_version}, which needs a later groupwise")
        return recipe

    def history(self) -> list[dict[str, float]]:
        file = self._logs["metrics.jsonl"].path
        whole_lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        history = []
        for line in whole_lines:
            try:
                history.append({name: math.nan if value is None else value for name, value in json.loads(line).items()})
            except ValueError:  # what a power cut leaves after the last checkpoint
                continue
        return history

    @property
    def has_had_weights(self) -> bool:
        """Returns whether the run ever wrote a checkpoint or a saved model."""
        saved = any(file for name in SAVED_MODELS for file in (self.path / name).glob("*.safetensors"))
        return saved or (self.path / _CHECKPOINTED).exists()

    def mark_checkpointed(self) -> None:
        (self.path / _CHECKPOINTED).touch()

    @property
    def claimed(self) -> bool:
        return self._lock.is_locked

    def claim(self) -> None:
        """Creates and locks the folder. The OS drops the lock when the process ends, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            remedy = "wait for that process to end, or stop it"
            raise FolderTaken(self.path, "that is live: another process is writing to it", remedy) from None
        if self._marks() != self._as_left:
            self._lock.release()
            raise FolderTaken(self.path, "that has gone on since this Trainer was made", "make a new Trainer")

    def remove_leftovers(self) -> None:
        """Removes the weights that a killed run was handing to a vLLM server."""
        for folder in list(self.path.glob(".for-vllm-*")):
            rmtree(folder)

    def release(self) -> None:
        if self.claimed:
            self._as_left = self._marks()
            self._lock.release()

    def start(self, recipe: Mapping[str, Any], log_sizes: Mapping[str, int]) -> None:
        """Writes run.json, and truncates the logs to `log_sizes`, dropping what was logged after the checkpoint."""
        versions = {"groupwise": __version__, "python": platform.python_version()}
        versions |= {package: version(package) for package in ("torch", "transformers")}
        run = {"format_version": FORMAT_VERSION, "versions": versions, "recipe": recipe}
        replace_text(self.path / "run.json", json.dumps(plain(run), indent=2) + "\n")
        for name, log in self._logs.items():
            if log.path.exists():
                log.rewind(log_sizes.get(name, 0))

    def add(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        self._logs[name].add(lines(records))

    def flushed_sizes(self) -> dict[str, int]:
        return {name: log.flushed_size() for name, log in self._logs.items()}

    def _marks(self) -> list[tuple[int, int] | None]:
        """Returns the size and modification time of each of the run's files, to detect changes by another run."""
        files = (self.path / name for name in ("run.json", *_LOGS))
        return [(file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None for file in files]
