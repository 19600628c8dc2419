"""Shrinks a batch that shows a fault to a minimal one that still does."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from groupwise.audit.batches import PLAIN, Batch
from groupwise.audit.subject import Call, Subject


@dataclass(frozen=True)
class Evidence:
    """The calls that show a fault, and a sentence that describes it."""

    subject: Subject
    sentence: str
    calls: tuple[Call, ...]
    symptom: str = ""  # what shrinking must not trade for a milder one


Trial = Callable[[Subject, Batch], Evidence | None]


def smallest(trial: Trial, subject: Subject, steps: Iterable[Batch]) -> Evidence | None:
    """Returns the evidence from the first of `steps` that fails the trial, or None if none does.

    The batch is shrunk until it has no row, column or value that the failure does not need.
    """
    for step in steps:
        if (evidence := trial(subject, step)) is not None:
            break
    else:
        return None
    while True:
        for simpler in _simpler(step):
            if (found := trial(subject, simpler)) is not None and found.symptom == evidence.symptom:
                step, evidence = simpler, found
                break
        else:
            return evidence


def _simpler(step: Batch) -> Iterator[Batch]:
    """Yields simpler batches, the largest cuts first. None has an empty row, which is a fault of its own."""
    mask = step["mask"]
    rows, columns = map(range, mask.shape)
    fewer_rows = [[row] for row in rows] + [[each for each in rows if each != row] for row in rows]
    for kept in fewer_rows if len(rows) > 1 else []:
        yield {name: each[kept] for name, each in step.items()}
    for kept in ([each for each in columns if each != column] for column in columns):
        if mask[:, kept].any(1).all():
            yield {name: each[:, kept] if each.ndim == 2 else each for name, each in step.items()}
    if (mask[:, 1:] & ~mask[:, :-1]).any():  # with the valid tokens first, more columns can go
        order = (~mask).argsort(dim=1, stable=True)
        yield {name: each.gather(1, order) if each.ndim == 2 else each for name, each in step.items()}

    odd = {name: each != PLAIN[name] for name, each in step.items() if name != "mask" and (each != PLAIN[name]).any()}
    for name in reversed(odd):
        yield step | {name: torch.full_like(step[name], PLAIN[name])}
    for name, where in odd.items():
        for position in where.nonzero().tolist() if where.sum() > 1 else []:
            values = step[name].clone()
            values[tuple(position)] = PLAIN[name]
            yield step | {name: values}
