"""How time and memory grow with the prompts per step: python -m benchmarks.growth."""

from dataclasses import replace

import typer

from benchmarks.compare import DataOption, WorkloadNames, checked_names
from benchmarks.processes import DATA, measure, processor
from benchmarks.workloads import WORKLOADS

_FACTOR = 10


def main(workloads: WorkloadNames = None, data: DataOption = DATA) -> None:
    """Time a step and its peak memory at ten times the prompts."""
    names = checked_names(workloads)
    print(processor(), "", "| Workload | Prompts | Step (s) | Tokens | Peak GiB |", "|---" * 5 + "|", sep="\n")
    for name in names:
        for factor, steps in ((1, 3), (_FACTOR, 2)):
            workload = replace(WORKLOADS[name], prompts=WORKLOADS[name].prompts * factor)
            result = measure("groupwise", workload, data, steps)
            print(
                f"| `{name}` | {workload.prompts} | {result.mean('seconds'):.1f} "
                f"| {result.mean('sampled_tokens'):,.0f} | {result.peak_gib:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
