"""Checks for shapes that broadcast by accident, so that a row silently gets another row's values."""

from dataclasses import replace
from functools import partial

from groupwise.audit.batches import Batch, widened
from groupwise.audit.fitting import SQUARE
from groupwise.audit.search import Evidence, smallest
from groupwise.audit.subject import Subject


def lucky_square(subject: Subject) -> Evidence | None:
    """Checks for a loss that runs only when the batch has as many rows as columns."""
    return smallest(_needs_a_square, subject, [subject.draw(SQUARE)])


def lucky_advantages(subject: Subject) -> Evidence | None:
    """Checks that (B,) advantages are not broadcast along the tokens of a square batch.

    Under the objective's keywords advantages may come per row, so a loss that wants another shape must refuse them.
    """
    if subject.keywords.convention != "groupwise" or "advantages" not in subject.keywords.inputs:
        return None
    if "advantages" in subject.per_row and not subject.column:
        return None
    per_row = replace(subject, per_row=tuple({*subject.per_row, "advantages"}), column=False)
    return smallest(partial(_spreads_along_tokens, subject.column), per_row, per_row.steps(SQUARE))


def as_paired_rows(split: Evidence) -> Evidence:
    """Rewords a failed micro-batch check to name its cause: rows that are broadcast against each other."""
    sentence = "Tensors of different rank are broadcast to (rows, rows), so each row meets the other rows' values."
    return replace(split, sentence=sentence)


def _needs_a_square(subject: Subject, step: Batch) -> Evidence | None:
    if step["mask"].shape != (len(SQUARE), len(SQUARE)):
        return None
    square, wider = subject.call(step), subject.call(widened(step))
    if square.error is not None or wider.error is None:
        return None
    sentence = "Its shapes broadcast only by luck, as when a batch has as many rows as columns."
    return Evidence(subject, sentence, (square, wider))


def _spreads_along_tokens(column: bool, subject: Subject, step: Batch) -> Evidence | None:
    if step["mask"].shape != (len(SQUARE), len(SQUARE)):
        return None
    meant = step["advantages"][:, None].repeat(1, 1 if column else len(SQUARE))
    call, reference = subject.call(step), subject.call(step | {"advantages": meant})
    if call.error is not None or subject.change(call, reference) is None:
        return None
    sentence = "Advantages of shape (rows,) are broadcast along the tokens when a batch has as many rows as columns."
    return Evidence(subject, sentence, (reference, call))
