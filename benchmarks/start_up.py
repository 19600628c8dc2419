"""Start-up of a first run, and of a later one that finds the compilers' caches: python -m benchmarks.start_up."""

from tempfile import TemporaryDirectory

import typer

from benchmarks.compare import DataOption, WorkloadNames, checked_names
from benchmarks.processes import DATA, measure, processor
from benchmarks.workloads import WORKLOADS


def main(workloads: WorkloadNames = None, data: DataOption = DATA) -> None:
    """Time the making of a trainer, from after `import groupwise` until it can take a step."""
    names = checked_names(workloads)
    print(processor(), "", "| Workload | First run (s) | Later run (s) |", "|---|---|---|", sep="\n")
    for name in names:
        with TemporaryDirectory() as cache:
            runs = [measure("groupwise", WORKLOADS[name], data, 1, cache=cache, only_start=True) for _ in range(2)]
        print(f"| `{name}` | {runs[0].start_up_seconds:.1f} | {runs[1].start_up_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
