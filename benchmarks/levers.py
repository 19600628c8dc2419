"""What the CPU kernels gain, and skipping tied groups under a real reward: python -m benchmarks.levers."""

import typer

from benchmarks.compare import DataOption, WorkloadNames, checked_names
from benchmarks.processes import DATA, measure, processor
from benchmarks.workloads import WORKLOADS

_VARIANTS = {
    "defaults": {},
    "compiled, without the CPU kernels": {"torch_compile": True},
    "rewarded for the right number": {"real_reward": True},
}


def main(workloads: WorkloadNames = None, data: DataOption = DATA) -> None:
    """Time a step without the CPU kernels, and under a reward that leaves groups tied."""
    names = checked_names(workloads)
    header = "| Workload | Variant | Step (s) | Sampling | Update | Rows skipped | Start-up (s) |"
    print(processor(), "", header, "|---" * 7 + "|", sep="\n")
    for name in names:
        for label, settings in _VARIANTS.items():
            result = measure("groupwise", WORKLOADS[name], data, 3, **settings)
            seconds, sampling = result.mean("seconds"), result.mean("sampling_seconds")
            print(
                f"| `{name}` | {label} | {seconds:.1f} | {sampling:.1f} | {seconds - sampling:.1f} "
                f"| {result.mean('skipped_shares'):.0%} | {result.start_up_seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
