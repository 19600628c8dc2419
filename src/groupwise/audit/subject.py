"""Calls the loss under audit, and records each call's loss and gradient."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from groupwise.audit import batches
from groupwise.audit.batches import Batch
from groupwise.audit.context import argument
from groupwise.audit.keywords import Keywords
from groupwise.errors import GroupwiseError

DIFFERENTIABLE = ("logps", "entropies")
EVERY_ROW = slice(None)


@dataclass(frozen=True)
class Tolerance:
    """A comparison tolerance. The default allows for float32, and for a small constant that guards a denominator."""

    relative: float = 1e-3
    absolute: float = 1e-6

    def close(self, got: Tensor, want: Tensor) -> bool:
        """Compares relative to the largest expected value, so that one which cancels to nearly 0 is not a finding."""
        return bool(((got - want).abs() <= self.relative * want.abs().max() + self.absolute).all())


@dataclass(frozen=True)
class Call:
    """One call of the loss on some rows of a step, with its result."""

    step: Batch
    rows: slice
    options: Mapping[str, Any]
    loss: Tensor
    gradient: Tensor  # (inputs, B, T), over the whole step, for each of DIFFERENTIABLE that the loss takes
    result: Any = None
    error: Exception | None = None
    draws: bool = False  # it drew random numbers
    writes: bool = False  # it changed its inputs in place

    @property
    def finite(self) -> bool:
        return bool(self.loss.isfinite() and self.gradient.isfinite().all())


@dataclass(frozen=True)
class Subject:
    """The loss under audit, with one way of calling it: keywords, mask dtype and input shapes."""

    function: Callable[..., Any]
    keywords: Keywords
    mask_dtype: torch.dtype = torch.bool
    per_row: tuple[str, ...] = ()  # inputs of shape (B,)
    column: bool = False  # those inputs are passed as (B, 1)
    options: Mapping[str, Any] = field(default_factory=dict)
    tolerance: Tolerance = field(default_factory=Tolerance)
    _calls: dict[str, Call] = field(default_factory=dict, init=False, repr=False)

    def draw(self, mask: Iterable[str], drift: float = 0.5, seed: int = 0) -> Batch:
        return batches.drawn(self.keywords.inputs, self.per_row, mask, drift, seed)

    def steps(self, mask: Iterable[str]) -> list[Batch]:
        """Returns an off-policy batch, and an on-policy one in which even narrow clipping leaves a gradient."""
        return [self.draw(mask), self.draw(mask, drift=0, seed=1)]

    def spelling(self, name: str) -> str:
        return self.keywords.inputs[name]

    def laid_out(self, step: Batch) -> Batch:
        columns = {name: step[name][:, None] for name in self.per_row if self.column}
        return step | columns | {"mask": step["mask"].to(self.mask_dtype)}

    def call(self, step: Batch, rows: slice = EVERY_ROW) -> Call:
        """Calls the loss on these rows. The result is cached, since many trials share a reference."""
        key = repr([rows, *(each.tolist() for each in step.values())])
        if key not in self._calls:
            self._calls[key] = self.call_afresh(step, rows)
        return self._calls[key]

    def call_afresh(self, step: Batch, rows: slice = EVERY_ROW) -> Call:
        """Runs the loss forward and backward, uncached. A call that raises gets NaN for its loss and gradient."""
        leaves = {name: step[name].clone().requires_grad_() for name in DIFFERENTIABLE if name in step}
        inputs = {self.spelling(name): each[rows].clone() for name, each in (self.laid_out(step) | leaves).items()}
        seeded = torch.default_generator.manual_seed(0).get_state()
        try:
            context = {name: argument(name, self.function, step, rows).value for name in self.keywords.context}
            result = self.function(**inputs, **context, **self.options)
            loss = loss_in(result)[0].reshape(())
            if loss.requires_grad:
                loss.backward(inputs=list(leaves.values()))
        except Exception as error:
            nothing = torch.full((len(leaves), *step["mask"].shape), torch.nan)
            return Call(step, rows, self.options, torch.tensor(torch.nan), nothing, error=error)
        gradient = torch.stack([torch.zeros_like(each) if each.grad is None else each.grad for each in leaves.values()])
        draws = not torch.equal(seeded, torch.default_generator.get_state())
        writes = any(each._version for each in inputs.values())
        return Call(step, rows, self.options, loss.detach().float(), gradient, result, None, draws, writes)

    def change(self, call: Call, reference: Call) -> str | None:
        """Describes the worst way in which `call` differs from `reference`, as in "changes the loss", or returns None.

        `call` may have more rows or columns. Its gradient there should be 0.
        """
        if not reference.finite:
            return None
        if call.error is not None:
            return f"makes it raise {type(call.error).__name__}"
        if not self.tolerance.close(call.loss, reference.loss):
            return "changes the loss" if call.loss.isfinite() else "makes the loss non-finite"
        more_rows, more_columns = (call.gradient.shape[axis] - reference.gradient.shape[axis] for axis in (1, 2))
        want = torch.nn.functional.pad(reference.gradient, (0, more_columns, 0, more_rows))
        for where, valid in (("at valid tokens", call.step["mask"]), ("in the padding", ~call.step["mask"])):
            got = torch.where(valid, call.gradient, want)
            if not self.tolerance.close(got, want):
                harm = "changes the gradient" if got.isfinite().all() else "makes the gradient non-finite"
                return f"{harm} {where}"
        return None


def loss_in(result: Any) -> tuple[Tensor, str]:
    """Returns the scalar loss in a result, and the code that extracts it."""
    if isinstance(result, tuple | list) and result:
        loss, code = result[0], "[0]"
    elif isinstance(result, Mapping) and "loss" in result:
        loss, code = result["loss"], '["loss"]'
    else:
        loss, code = (result.loss, ".loss") if hasattr(result, "loss") else (result, "")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise NotALoss(f"returned {what}. Return a scalar tensor, (loss, metrics), or an object with .loss.")
    return loss, code


class NotALoss(GroupwiseError):
    """The error for a result that holds no scalar tensor."""
