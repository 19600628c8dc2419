"""`groupwise audit`, which runs the checks of `check_loss` on a loss in a file."""

import keyword
from pathlib import Path
from typing import Annotated

import typer

from groupwise.errors import GroupwiseError


def audit(
    loss: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="A function, or a callable object.")],
) -> None:
    """Check a policy loss for faults that raise no error in training. A finding makes the exit status 1."""
    file, _, name = loss.rpartition(":")
    if not file.lower().endswith(".py") or not name:
        raise GroupwiseError(f"Name the loss as FILE.py:FUNCTION, not {loss!r}.")

    from groupwise.audit.check import audited
    from groupwise.cli.references import function

    result = audited(function("loss", loss, Path()), _definition(Path(file).expanduser(), name))
    for finding in result.findings:
        print(f"{finding}\n")
    count = len(result.findings)
    print(f"{count or 'No'} finding{'s' * (count != 1)} in {name}, called with {', '.join(result.inputs)}.")
    for each in result.switched_off:
        print(f"Its settings leave {each} idle. To check that code too, switch it on with functools.partial.")
    if result.findings:
        print("docs/audit.md gives the usual fix for each kind.")
        raise typer.Exit(1)
    if result.weighed_by:
        print(f"When you accumulate gradients, weigh each micro-batch by its share of the {result.weighed_by}.")


def _definition(file: Path, name: str) -> str:
    """Returns code that imports the loss as `loss_fn`, when run in the working directory."""
    path = [f"import sys; sys.path.append({str(file.parent)!r})"] if file.parent != Path() else []
    if file.stem.isidentifier() and not keyword.iskeyword(file.stem) and "." not in name:
        return "\n".join([*path, f"from {file.stem} import {name} as loss_fn"])
    return "\n".join([*path, f"import importlib; loss_fn = importlib.import_module({file.stem!r}).{name}"])
