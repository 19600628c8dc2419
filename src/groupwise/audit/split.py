"""Checks gradient accumulation: a step's micro-batches must add up to the loss and the gradient of the whole."""

from collections.abc import Iterator

import torch

from groupwise.audit.batches import RAGGED, Batch, cleaned
from groupwise.audit.search import Evidence, smallest
from groupwise.audit.subject import Call, Subject

_PARTS = (slice(None, 1), slice(1, None))


def split_evidence(subject: Subject) -> Evidence | None:
    return smallest(_parts_differ, subject, _steps(subject))


def weighed_by(subject: Subject) -> str | None:
    """Returns what the caller must weight each micro-batch by, "rows" or "tokens".

    None if neither is needed or fits.
    """
    fitting = [_fitting_weights(subject, *_calls(subject, step)) for step in _steps(subject)]
    first = next((name for name in fitting[0] if all(name in others for others in fitting)), None)
    return None if first == "nothing" else first


def _steps(subject: Subject) -> Iterator[Batch]:
    return map(cleaned, subject.steps(RAGGED))


def _calls(subject: Subject, step: Batch) -> tuple[Call, ...]:
    return subject.call(step), *(subject.call(step, rows) for rows in _PARTS)


def _fitting_weights(subject: Subject, whole: Call, *parts: Call) -> list[str]:
    mask = whole.step["mask"]
    weights = {"nothing": [1.0] * len(parts)}
    if not subject.keywords.knows_the_step:  # then a mean over the part is the best that it can do
        weights["rows"] = [len(mask[part.rows]) / len(mask) for part in parts]
        weights["tokens"] = [int(mask[part.rows].sum()) / int(mask.sum()) for part in parts]

    def adds_up(shares: list[float]) -> bool:
        losses = torch.stack([share * part.loss for share, part in zip(shares, parts, strict=True)])
        gradients = torch.stack([share * part.gradient for share, part in zip(shares, parts, strict=True)])
        # Compared together with its terms, which set the tolerance when they cancel.
        got, want = (torch.cat([total[None], losses]) for total in (losses.sum(), whole.loss))
        return subject.tolerance.close(got, want) and subject.tolerance.close(gradients.sum(0), whole.gradient)

    return [name for name, shares in weights.items() if adds_up(shares)]


def _parts_differ(subject: Subject, step: Batch) -> Evidence | None:
    if len(step["mask"]) < 2:
        return None
    whole, *parts = calls = _calls(subject, step)
    if not whole.finite or _fitting_weights(subject, *calls):
        return None
    if error := next((part.error for part in parts if part.error is not None), None):
        sentence = f"It takes a batch, but raises {type(error).__name__} on a micro-batch of the same rows."
    elif subject.keywords.knows_the_step:
        sentence = "Given the whole step's counts, two micro-batches do not add up to the result of one batch."
    else:
        sentence = "Two micro-batches do not give the result of one batch, added or weighed by their rows or tokens."
    return Evidence(subject, sentence, calls, sentence)
