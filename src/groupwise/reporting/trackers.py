"""Logs metrics to TensorBoard, Weights & Biases and Trackio. A resumed run continues the same tracker run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

from groupwise.errors import GroupwiseError, optional_package
from groupwise.redaction import command_line_redacted
from groupwise.reporting.records import plain

Log = Callable[[int, dict[str, float]], object]

NAMES = ("tensorboard", "wandb", "trackio")  # also the names of their packages and of our extras


@dataclass
class Trackers:
    """The experiment trackers that `report_to` names."""

    names: Sequence[str]
    folder: Path
    project: str
    run_name: str
    recipe: Mapping[str, Any]
    _logs: list[Log] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._packages = {name: optional_package(name, name) for name in self.names}

    def open(self, steps_logged: int, closing: ExitStack) -> None:
        closing.callback(self._logs.clear)
        for name in self._packages:
            try:
                with command_line_redacted():
                    self._logs.append(closing.enter_context(getattr(self, f"_{name}")(steps_logged)))
            except Exception as error:
                raise GroupwiseError(f"{name} did not start: {error} Fix that, or take it out of report_to.") from error

    def log(self, metrics: Mapping[str, float]) -> None:
        for log in self._logs:
            log(int(metrics["step"]), {name: value for name, value in metrics.items() if name != "step"})

    @contextmanager
    def _tensorboard(self, steps_logged: int) -> Iterator[Log]:
        from torch.utils.tensorboard import SummaryWriter

        def log(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        # The purge hides what a killed run logged after its last checkpoint.
        with SummaryWriter(self.folder / "tensorboard", purge_step=steps_logged + 1) as writer:
            yield log

    @contextmanager
    def _wandb(self, steps_logged: int) -> Iterator[Log]:
        id_file = self.folder / "wandb/run-id"
        if not steps_logged or not id_file.exists():
            id_file.parent.mkdir(parents=True, exist_ok=True)
            id_file.write_text(uuid4().hex)
        about = {"project": self.project, "name": self.run_name, "config": plain(self.recipe), "dir": self.folder}
        with self._packages["wandb"].init(id=id_file.read_text(), resume="allow", reinit="create_new", **about) as run:
            run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint
            yield lambda step, metrics: run.log({"step": step} | metrics)

    @contextmanager
    def _trackio(self, steps_logged: int) -> Iterator[Log]:
        resume = "allow" if steps_logged else "never"
        run = self._packages["trackio"].init(self.project, self.run_name, config=plain(self.recipe), resume=resume)
        try:
            yield lambda step, metrics: run.log(metrics, step=step)
        finally:
            run.finish()
