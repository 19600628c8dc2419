"""Checks that the loss and the gradient stay finite when a policy finds a valid token very unlikely."""

from groupwise.audit.batches import FULL, LOG_PROBS, PLAIN, Batch, differing, filled
from groupwise.audit.search import Evidence, smallest
from groupwise.audit.subject import Subject

_OVERFLOWS, _UNDERFLOWS = -100.0, -200.0  # in float32, exp(100 - 3) is infinite and exp(-200) is 0


def overflow(subject: Subject) -> Evidence | None:
    step = subject.draw(FULL)
    extremes = [{name: _OVERFLOWS} for name in LOG_PROBS if name in step] + [dict.fromkeys(LOG_PROBS, _UNDERFLOWS)]
    return smallest(_overflows, subject, (filled(step, step["mask"], values) for values in extremes))


def _overflows(subject: Subject, step: Batch) -> Evidence | None:
    call = subject.call(step)
    if call.finite or call.error is not None:  # a refusal keeps it from the weights too
        return None
    tame = {name: each.masked_fill(each <= _OVERFLOWS, PLAIN[name]) for name, each in step.items() if name in LOG_PROBS}
    if not subject.call(step | tame).finite:
        return None
    names = differing(tame, step)
    symptom = "gradient" if call.loss.isfinite() else "loss"
    value, where = step[names[0]].min().item(), " and ".join(map(subject.spelling, names))
    return Evidence(
        subject, f"A valid token with {where} of {value:g} makes the {symptom} non-finite.", (call,), symptom
    )
