"""`check_loss`, which runs every check of the audit on one loss."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from groupwise.audit.batches import FULL
from groupwise.audit.effects import no_effect, switched_off
from groupwise.audit.examples import example
from groupwise.audit.fitting import callable_loss, fitted, pairs_rows
from groupwise.audit.overflow import overflow
from groupwise.audit.padding import empty_rows, nan_in_padding, padding
from groupwise.audit.search import Evidence
from groupwise.audit.shapes import as_paired_rows, lucky_advantages, lucky_square
from groupwise.audit.split import split_evidence, weighed_by
from groupwise.audit.subject import Subject


@dataclass(frozen=True)
class Finding:
    """A fault that the audit found in a loss, with code that reproduces it."""

    kind: str
    message: str  # one sentence
    example: str  # Python that shows it, on the smallest input

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}\n\n{self.example}"


@dataclass(frozen=True)
class Audit:
    """The full result of auditing a loss: its findings, and notes on how it was called."""

    findings: list[Finding]
    inputs: list[str]  # the keywords that the loss was called with
    weighed_by: str | None  # what its micro-batches must be weighed by, if adding them is not enough
    switched_off: list[str]  # inputs that its settings leave idle


def check_loss(loss_fn: Callable[..., Any], /) -> list[Finding]:
    """Tests a policy loss for bugs that raise no error in training, such as padding that leaks into the gradient.

    `loss_fn` is called by keyword on small CPU batches. Its parameters must have the tensor names of `Objective`, verl
    or Trinity-RFT. docs/audit.md lists the checks.

    Returns:
        The findings, or an empty list if there are none. Each has a `kind`, a one-sentence `message`, and an `example`
        that reproduces it.
    """
    named = inspect.isfunction(loss_fn) or inspect.isclass(loss_fn)
    name = loss_fn.__name__ if named else ""
    return audited(loss_fn, f"loss_fn = {name}" if name.isidentifier() else "# loss_fn is what you checked").findings


def audited(loss_fn: Any, definition: str) -> Audit:
    """Runs every check on a loss. `definition` is the code that sets `loss_fn` in the examples."""
    if inspect.isclass(loss_fn):
        definition += "\nloss_fn = loss_fn(**loss_fn.default_args())"
    with _undisturbed():
        subjects = fitted(callable_loss(loss_fn))
        findings = [Finding(kind, each.sentence, f"{definition}\n{example(each)}") for kind, each in _faults(subjects)]
        first = subjects[0]
        inputs = [*first.keywords.inputs.values(), *first.keywords.context]
        return Audit(findings, inputs, weighed_by(first), switched_off(first))


def _faults(subjects: list[Subject]) -> Iterator[tuple[str, Evidence]]:
    first = subjects[0]
    if first.call(first.draw(FULL)).error is not None and (square := lucky_square(first)):
        yield "shape", square
        return  # no other batch can be tried

    def in_any_layout(check: Callable[[Subject], Evidence | None]) -> Evidence | None:
        return next(filter(None, map(check, subjects)), None)

    split, shape = in_any_layout(split_evidence), lucky_advantages(first)
    if split and pairs_rows(first):
        shape, split = as_paired_rows(split), None
    found = {
        "padding": in_any_layout(padding),
        "nan_padding": in_any_layout(nan_in_padding),
        "split": split,
        "empty_rows": in_any_layout(empty_rows),
        "shape": shape,
        "overflow": overflow(first),
    }
    yield from ((kind, evidence) for kind, evidence in found.items() if evidence)
    yield from (("no_effect", evidence) for evidence in no_effect(first) if evidence)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Enables gradients whatever the caller has set, preserves its random state, and silences warnings."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
