"""Checks for inputs and options that a loss accepts and then does not use."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from groupwise.audit.batches import FULL, LOG_PROBS, Batch
from groupwise.audit.keywords import never_reads
from groupwise.audit.search import Evidence, smallest
from groupwise.audit.subject import DIFFERENTIABLE, Call, Subject
from groupwise.objective.objective import Objective


def no_effect(subject: Subject) -> Iterator[Evidence | None]:
    """Yields evidence for each input or option that has no effect, or that `logps` gets no gradient."""
    keywords, steps = subject.keywords, subject.steps(FULL)
    if not any(subject.call(step).gradient[0].any() for step in steps):
        yield smallest(_gets_no_gradient, subject, steps)
        return  # which explains every other input too
    skipped = {"logps", "mask"}
    if "plan" in keywords.context and not isinstance(subject.function, Objective):
        skipped.add("entropies")  # its own plan might filter by them, and ours does not
    for name, own in keywords.inputs.items():
        if own in keywords.named and name not in skipped and not any(_is_used(s, name) for s in _switched(subject)):
            trial = partial(_changes_no_gradient, name)
            yield smallest(partial(trial, True), subject, steps) or smallest(partial(trial, False), subject, steps)
    for name, default in keywords.options.items():
        if isinstance(default, int | float | str | None) and never_reads(subject.function, name):
            yield smallest(partial(_ignores_option, name), subject, steps)


def switched_off(subject: Subject) -> list[str]:
    """Returns the inputs that only another setting would use.

    The other checks have not run the code that reads them.
    """
    keywords = subject.keywords
    idle = [name for name, own in keywords.inputs.items() if own in keywords.named and name not in ("logps", "mask")]
    idle = [name for name in idle if not _is_used(subject, name)]
    return [subject.spelling(name) for name in idle if any(_is_used(each, name) for each in _switched(subject))]


def _switched(subject: Subject) -> Iterator[Subject]:
    """Yields the loss as it is, then with each numeric option changed: `ref_logps` is rightly unused at `beta=0`."""
    yield subject
    for name, default in subject.keywords.options.items():
        if isinstance(default, int | float | None):
            yield replace(subject, options={name: _another(default)})


def _another(value: float | str | None) -> float | str:
    if isinstance(value, str):
        return f"not {value}"
    if isinstance(value, int) and value:
        return False if value is True else value + 1
    return True if value is False else (value or 1) / 2


def _variations(name: str, values: Tensor) -> list[Tensor]:
    """Returns small and large changes to an input, and a reordering, to get past thresholds and rankings."""
    if name in LOG_PROBS:
        return [values - 0.5, values / 8, values - 8, values.flip(0)]
    return [values * 2, values / 16, values.flip(0), *([-values] if name == "advantages" else [])]


def _is_used(subject: Subject, name: str) -> bool:
    for step in subject.steps(FULL):
        reference = subject.call(step)
        if reference.error is not None:
            return False
        if name in DIFFERENTIABLE and reference.gradient[DIFFERENTIABLE.index(name)].any():
            return True
        for values in _variations(name, step[name]):
            call = subject.call(step | {name: values})
            if not _same(call.gradient, reference.gradient):
                return True
            only_logged = _same(call.loss, reference.loss) and _numbers(call.result) != _numbers(reference.result)
            if only_logged and name != "advantages":
                return True
    return False


def _same(one: Tensor, other: Tensor) -> bool:
    """Compares with no absolute tolerance, so that a term with a tiny coefficient still counts."""
    return torch.allclose(one, other, rtol=1e-6, atol=0)


def _numbers(result: Any) -> list[str]:
    """Returns every number in a result and its metrics, as text so that NaN equals NaN."""
    if hasattr(result, "metrics"):
        result = result.metrics
    if isinstance(result, Mapping | tuple | list):
        each = result.values() if isinstance(result, Mapping) else result
        return [number for part in each for number in _numbers(part)]
    if hasattr(result, "tolist"):
        return [repr(result.tolist())]
    return [repr(result)] if isinstance(result, int | float) else []


def _gets_no_gradient(subject: Subject, step: Batch) -> Evidence | None:
    call = subject.call(step)
    sentence = f"No gradient reaches {subject.spelling('logps')}, so the loss trains nothing."
    return Evidence(subject, sentence, (call,)) if call.finite and not call.gradient[0].any() else None


def _changes_no_gradient(name: str, changes_loss: bool, subject: Subject, step: Batch) -> Evidence | None:
    calls = subject.call(step), subject.call(step | {name: _variations(name, step[name])[0]})
    if not _same_gradient(*calls) or _same(calls[0].loss, calls[1].loss) == changes_loss:
        return None
    effect = (
        "changes the value of the loss, but never its gradient" if changes_loss else "has no effect with these settings"
    )
    return Evidence(subject, f"{subject.spelling(name)} {effect}.", calls)


def _ignores_option(name: str, subject: Subject, step: Batch) -> Evidence | None:
    default = subject.keywords.options[name]
    calls = tuple(replace(subject, options={name: value}).call(step) for value in (default, _another(default)))
    return Evidence(subject, f"{name} is accepted but has no effect.", calls) if _same_gradient(*calls) else None


def _same_gradient(one: Call, other: Call) -> bool:
    return one.finite and other.finite and _same(one.gradient, other.gradient)
