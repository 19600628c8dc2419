"""Finds, by trial, the input shapes and the mask dtype that a loss is written for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from groupwise.audit.batches import FULL
from groupwise.audit.keywords import ways_to_call
from groupwise.audit.subject import Call, NotALoss, Subject, Tolerance, loss_in
from groupwise.calling import described, name_of
from groupwise.errors import GroupwiseError
from groupwise.objective.objective import Objective

SQUARE = ("11", "11")


def callable_loss(function: Any) -> Callable[..., Any]:
    """Returns the loss ready to call, as a trainer would: it instantiates a class, or fills in a constant length."""
    if isinstance(function, Objective) and function.aggregation == "constant" and not function.max_completion_length:
        return Objective(**function.options | {"max_completion_length": len(FULL[0])})
    if isinstance(function, type):
        if not hasattr(function, "default_args"):
            raise GroupwiseError(f"{function.__name__} is a class. Audit an instance of it.")
        try:
            return function(**function.default_args())  # Trinity-RFT's convention
        except Exception as error:
            reason = described(error).removesuffix(".")
            raise GroupwiseError(f"Making {function.__name__} raised {reason}. Audit an instance.") from error
    if not callable(function):
        raise GroupwiseError(f"A loss is a function or a callable object, not {function!r:.60}.")
    return function


def fitted(function: Callable[..., Any]) -> list[Subject]:
    """Returns the first way of calling the loss that works, plus one with per-token advantages if it takes both."""
    working, failures = [], []
    for subject in _candidates(function):
        if (call := subject.call(subject.draw(FULL))).error is not None:
            failures.append(call.error)
        elif pairs_rows(subject):
            working.append((subject, call))
        else:
            working = [(subject, call)]
            break
    if working:
        subject, call = working[0]
        _require_steady(subject, call)
        subject = replace(subject, tolerance=_tolerance(subject, call))
        return [subject, *_per_token_too(subject, call)]
    for subject in _candidates(function):
        if subject.call(subject.draw(SQUARE)).error is None:
            return [subject]
    raise _refusal(function, failures)


def pairs_rows(subject: Subject) -> bool:
    """Returns whether the loss broadcasts every row against every other, as (B,) times (B, 1) does."""
    with _PairedRows(len(FULL)) as watch:
        subject.call_afresh(subject.draw(FULL))
    return watch.seen


class _PairedRows(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.square, self.seen = (rows, rows), False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.shape[:2] == self.square:
            shapes = [each.shape for each in args if isinstance(each, Tensor) and each.ndim]
            # Pairs that are meant are written a[:, None] * b[None, :], with equal ranks.
            self.seen |= len(set(map(len, shapes))) > 1 and all(shape[:2] != self.square for shape in shapes)
        return result


def _candidates(function: Callable[..., Any]) -> Iterator[Subject]:
    for keywords in ways_to_call(function):
        if isinstance(function, Objective):
            keywords = replace(keywords, context=(*keywords.context, "controller"))
        advantages, weights = ([name] * (name in keywords.inputs) for name in ("advantages", "is_weights"))
        per_row = [(advantages, False), (advantages + weights, False)]
        # The peers' trainers give advantages per token. Ours gives them per row unless turns have rewards.
        ours = [*per_row, (advantages, True), ([], False)]
        layouts = ours if keywords.convention == "groupwise" else [([], False), *per_row]
        for (names, column), dtype in product(layouts, (torch.bool, torch.float32, torch.int64)):
            yield Subject(function, keywords, dtype, tuple(names), column)


def _tolerance(subject: Subject, call: Call) -> Tolerance:
    """Returns the tolerance for this loss: wider in 16 bits, and narrower if it is divided by a large constant."""
    usual, dtype = subject.tolerance, loss_in(call.result)[0].dtype
    rounding = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    size = max(call.loss.abs().item(), call.gradient.abs().max().item()) or 1.0
    return Tolerance(max(usual.relative, 4 * rounding), min(usual.absolute, 1e-4 * size))


def _per_token_too(subject: Subject, call: Call) -> list[Subject]:
    if "advantages" not in subject.per_row:
        return []
    other = replace(subject, per_row=tuple(name for name in subject.per_row if name != "advantages"))
    spread = call.step["advantages"][:, None].expand_as(call.step["mask"])
    agrees = subject.change(other.call(call.step | {"advantages": spread}), call) is None
    return [other] if agrees and not subject.column and not pairs_rows(other) else []


def _require_steady(subject: Subject, call: Call) -> None:
    name = name_of(subject.function)
    if not call.finite:
        raise GroupwiseError(
            f"{name} gives a non-finite loss or gradient on an ordinary batch with no padding, so there is nothing "
            "to compare with. Fix that first; torch.autograd.detect_anomaly() shows where it starts."
        )
    if subject.change(subject.call_afresh(call.step), call) is not None:
        raise GroupwiseError(
            f"{name} gives two results for one input, so no two calls can be compared. Wrap it in a function that "
            "resets its state, or seeds its random numbers, before each call."
        )


def _refusal(function: Callable[..., Any], failures: list[Exception]) -> GroupwiseError:
    if (unusable := next((each for each in failures if isinstance(each, NotALoss)), None)) is not None:
        return GroupwiseError(f"{name_of(function)} {unusable}")
    reasons = "; or ".join(list(dict.fromkeys(described(each).removesuffix(".") for each in failures))[:3])
    return GroupwiseError(
        f"{name_of(function)} failed on an ordinary batch of CPU tensors, with every shape of advantages and type of "
        f"mask: {reasons}. If it needs a setting or a config of its own, bind that with functools.partial."
    )
