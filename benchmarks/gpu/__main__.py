"""The GPU tests, then the GPU benchmark: PYTHONPATH=src python -m benchmarks.gpu."""

import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.report import HEADER, measured_rates, row


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(CASES)}. By default, all.")] = None,
    tests: Annotated[bool, typer.Option(help="Run the GPU tests first.")] = True,
    benchmark: Annotated[bool, typer.Option(help="Run the benchmark.")] = True,
    steps: Annotated[int, typer.Option(min=2, help="For each side. The first is dropped.")] = 3,
) -> None:
    """Test the GPU path, then time it beside generate and a padded backward pass."""
    from benchmarks.gpu import baseline, ours

    if unknown := set(cases or ()) - set(CASES):
        raise typer.BadParameter(f"Unknown case {unknown.pop()!r}. Accepted: {', '.join(CASES)}.")
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        print("Skipped: torch finds no GPU here.")
        return
    if tests:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu"]
        if failed := subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode:
            raise typer.Exit(failed)
    if not benchmark:
        return

    def alone(function: Callable, *arguments: object) -> object:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
            return fresh_process.submit(function, *arguments).result()

    rates = alone(measured_rates, device)
    print(rates, "", HEADER, sep="\n", flush=True)
    for name in cases or CASES:
        sides = [alone(side.run, CASES[name], device, steps) for side in (ours, baseline)]
        print(row(name, *sides, ours.least_work(CASES[name]), rates), flush=True)


if __name__ == "__main__":
    typer.run(main)
