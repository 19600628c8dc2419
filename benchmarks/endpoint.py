"""The `agent` workload through the endpoint, beside the same through `tools`: python -m benchmarks.endpoint."""

from statistics import fmean
from typing import Annotated

import typer

from benchmarks.compare import DataOption
from benchmarks.processes import DATA, measure, processor
from benchmarks.workloads import WORKLOADS


def main(
    data: DataOption = DATA,
    steps: Annotated[int, typer.Option(min=3, help="In each run. The first is dropped.")] = 4,
    rounds: Annotated[int, typer.Option(min=1, help="Runs of each side, in alternation.")] = 2,
) -> None:
    print(processor(), "", "| Through | Step (s) | Sampling | Tokens |", "|---|---|---|---|", sep="\n")
    per_token: dict[str, list[float]] = {"tools": [], "the endpoint": []}
    for side in [*per_token] * rounds:
        result = measure("groupwise", WORKLOADS["agent"], data, steps, endpoint=side != "tools")
        per_token[side].append(result.seconds_per_token)
        seconds, sampling, tokens = map(result.mean, ("seconds", "sampling_seconds", "sampled_tokens"))
        print(f"| {side} | {seconds:.2f} | {sampling:.2f} | {tokens:,.0f} |", flush=True)
    print(f"\nThe endpoint takes {fmean(per_token['the endpoint']) / fmean(per_token['tools']):.3f} times as long.")


if __name__ == "__main__":
    typer.run(main)
