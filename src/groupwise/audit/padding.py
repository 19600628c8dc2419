"""Checks that padding, and rows that are all padding, affect neither the loss nor the gradient."""

import math

from groupwise.audit.batches import (
    FULL,
    LOG_PROBS,
    PLAIN,
    RAGGED,
    Batch,
    cleaned,
    differing,
    filled,
    widened,
    with_empty_row,
)
from groupwise.audit.search import Evidence, smallest
from groupwise.audit.subject import Subject


def padding(subject: Subject) -> Evidence | None:
    steps = subject.steps(RAGGED)
    return (
        smallest(_values_matter, subject, steps)
        or smallest(_gets_a_gradient, subject, steps)
        or smallest(_width_matters, subject, subject.steps(FULL))
        # Finite, but its exponential is not.
        or smallest(
            _values_matter, subject, (_padded(steps[0], {name: -100}) for name in LOG_PROBS if name in steps[0])
        )
    )


def nan_in_padding(subject: Subject) -> Evidence | None:
    step = subject.draw(RAGGED)
    together = [dict.fromkeys(PLAIN, junk) for junk in (math.nan, -math.inf, math.inf)]
    # One NaN can hide another: a clamp passes no gradient where its own input is NaN.
    alone = [{name: math.nan} for name in step if name != "mask"]
    return smallest(_non_finite_values_matter, subject, (_padded(step, values) for values in together + alone))


def empty_rows(subject: Subject) -> Evidence | None:
    steps = subject.steps(FULL)
    return (
        smallest(_its_advantage_matters, subject, steps[:1])
        or smallest(_its_presence_matters, subject, steps)
        or smallest(_nothing_is_not_zero, subject, steps[:1])
    )


def _padded(step: Batch, values: dict[str, float]) -> Batch:
    return filled(cleaned(step), ~step["mask"], values)


def _values_matter(subject: Subject, step: Batch) -> Evidence | None:
    if not (names := differing(step, clean := cleaned(step))):
        return None
    call, reference = subject.call(step), subject.call(clean)
    if (symptom := subject.change(call, reference)) is None:
        return None
    junk = step[names[0]][step[names[0]] != clean[names[0]]][0].item()
    what = "A NaN" if math.isnan(junk) else f"A value of {junk:g}"
    where = " and ".join(map(subject.spelling, names))
    return Evidence(subject, f"{what} in the padding of {where} {symptom}.", (reference, call), symptom)


def _non_finite_values_matter(subject: Subject, step: Batch) -> Evidence | None:
    return _values_matter(subject, step) if not all(each.isfinite().all() for each in step.values()) else None


def _gets_a_gradient(subject: Subject, step: Batch) -> Evidence | None:
    call = subject.call(step)
    if call.error is not None or not call.gradient[:, ~step["mask"]].any():
        return None
    return Evidence(subject, "A masked position gets a gradient other than 0.", (call,))


def _width_matters(subject: Subject, step: Batch) -> Evidence | None:
    call, reference = subject.call(widened(step)), subject.call(step)
    symptom = subject.change(call, reference)
    return Evidence(subject, f"One more column of padding {symptom}.", (reference, call), symptom) if symptom else None


def _its_advantage_matters(subject: Subject, step: Batch) -> Evidence | None:
    call, reference = (subject.call(with_empty_row(step, advantage)) for advantage in (1, 0))
    if (symptom := subject.change(call, reference)) is None:
        return None
    return Evidence(subject, f"The advantage of a row with no valid token {symptom}.", (reference, call), symptom)


def _its_presence_matters(subject: Subject, step: Batch) -> Evidence | None:
    call, reference = subject.call(with_empty_row(step, 0)), subject.call(step)
    if (symptom := subject.change(call, reference)) is None:
        return None
    return Evidence(subject, f"Adding a row with no valid token {symptom}.", (reference, call), symptom)


def _nothing_is_not_zero(subject: Subject, step: Batch) -> Evidence | None:
    call = subject.call(step | {"mask": step["mask"] & False})
    if call.finite and not call.gradient.any():
        return None
    if call.error is not None:
        symptom = f"makes it raise {type(call.error).__name__}"
    else:
        symptom = "gets a gradient other than 0" if call.loss.isfinite() else "makes the loss non-finite"
    return Evidence(subject, f"A batch with no valid token {symptom}.", (call,), symptom)
