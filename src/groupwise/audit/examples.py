"""Writes a finding's evidence as runnable Python: each call, with what it prints in a comment."""

import re

from torch import Tensor

from groupwise.audit.context import argument, index
from groupwise.audit.search import Evidence
from groupwise.audit.subject import DIFFERENTIABLE, Call, Subject, loss_in


def example(evidence: Evidence) -> str:
    """Returns code that reproduces the evidence by calling `loss_fn`. A later call redefines only what differs."""
    subject, lines, current = evidence.subject, [], dict[str, str]()
    imports = {"import torch"}
    for call in evidence.calls:
        lines.append("")
        for line in _setup(subject, call):
            target = re.split(r" =|\(", line)[0]
            if line.startswith(("import ", "from ")):
                imports.add(line)
            elif current.get(target) != line or target in DIFFERENTIABLE:  # a fresh leaf has no gradient yet
                lines.append(line)
                current[target] = line
        lines += _call(subject, call)
    if any(re.search(r"\b(nan|inf)\b", line) for line in current.values()):
        imports.add("from math import inf, nan")
    return "\n".join([*sorted(imports, key=lambda line: (line.startswith("from"), line)), *lines])


def _setup(subject: Subject, call: Call) -> list[str]:
    tensors = [
        f"{name} = torch.tensor({_literal(values)}{', requires_grad=True' * (name in DIFFERENTIABLE)})"
        for name, values in subject.laid_out(call.step).items()
    ]
    context = [argument(name, subject.function, call.step, call.rows) for name in subject.keywords.context]
    return tensors + [line for each in context for line in each.setup]


def _call(subject: Subject, call: Call) -> list[str]:
    copy = ".clone()" * call.writes
    arguments = [f"{own}={name}{index(call.rows)}{copy}" for name, own in subject.keywords.inputs.items()]
    arguments += [
        f"{name}={argument(name, subject.function, call.step, call.rows).code}" for name in subject.keywords.context
    ]
    arguments += [f"{name}={value!r}" for name, value in call.options.items()]
    code = f"loss_fn({', '.join(arguments)})"
    if call.error is not None:
        return [f"{code}  # raises {type(call.error).__name__}"]

    loss, taken = loss_in(call.result)
    lines = [*["torch.manual_seed(0)"] * call.draws, f"loss = {code}{taken}"]
    if not loss.requires_grad:
        return [*lines, f"print(loss.item(), loss.requires_grad)  # {_literal(call.loss)} False"]
    shown = [(name, each) for name, each in zip(DIFFERENTIABLE, call.gradient, strict=False) if each.any()]
    shown = shown or [("logps", call.gradient[0])]
    printed = ", ".join(["loss.item()", *(f"{name}.grad" for name, _ in shown)])
    values = " ".join(_literal(each, digits=5) for each in (call.loss, *(gradient for _, gradient in shown)))
    return [*lines, "loss.backward()", f"print({printed})  # {values}"]


def _literal(values: Tensor, digits: int = 7) -> str:
    """Formats a tensor as a Python literal. Inputs have few digits, so they read back exactly."""
    if values.ndim:
        return f"[{', '.join(_literal(each, digits) for each in values)}]"
    return repr(float(f"{values.item():.{digits}g}") + 0.0 if values.is_floating_point() else values.item())
