"""groupwise beside TRL on a CPU: python -m benchmarks.compare."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.processes import DATA, ROOT, measure, processor, processor_facts
from benchmarks.trl_search import best_settings, settings
from benchmarks.workloads import WORKLOADS, Measurement

RESULTS = ROOT / "runs/compare.json"
DataOption = Annotated[Path, typer.Option(exists=True, dir_okay=False, help="GSM8K's training set as JSON Lines.")]
WorkloadNames = Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(WORKLOADS)}. By default, all.")]
_COLUMNS = (
    "Workload, Trainer, Step (s), Sampling, Update, Tokens, Ratio, Of limit, Peak GiB, Start-up (s), First step (s)"
)


def checked_names(names: list[str] | None) -> list[str]:
    if unknown := set(names or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"Unknown workload {unknown.pop()!r}. Accepted: {', '.join(WORKLOADS)}.")
    return names or list(WORKLOADS)


def _row(name: str, side: str, result: Measurement, ours: Measurement) -> str:
    seconds, sampling = result.mean("seconds"), result.mean("sampling_seconds")
    share = ""
    if result is ours and ours.limit_seconds:
        share = f"{ours.mean('limit_seconds') / seconds:.0%} ({ours.mean('weights_limit_seconds') / seconds:.0%})"
    ratio = "" if result is ours else f"{result.seconds_per_token / ours.seconds_per_token:.2f}"
    return (
        f"| `{name}` | {side} | {seconds:.1f} | {sampling:.1f} | {seconds - sampling:.1f} "
        f"| {result.mean('sampled_tokens'):,.0f} | {ratio} | {share} | {result.peak_gib:.2f} "
        f"| {result.start_up_seconds:.0f} | {result.seconds[0]:.0f} |"
    )


def main(
    workloads: WorkloadNames = None,
    data: DataOption = DATA,
    steps: Annotated[int, typer.Option(min=3, help="For each side. The first is dropped.")] = 3,
    drop_in: Annotated[bool, typer.Option(help="Also time TRL's script with groupwise's import.")] = False,
    trl: Annotated[bool, typer.Option(help="Without TRL's rows, nothing is saved for the chart.")] = True,
    trl_defaults: Annotated[str, typer.Option(help="Where TRL's defaults are timed too, as in chat,long.")] = "chat",
    search: Annotated[bool, typer.Option(help="Find TRL's best settings here, or take the recorded ones.")] = True,
) -> None:
    """Time a step of groupwise and of TRL, tuned and with its defaults. On two cores, this takes hours."""
    names, untuned = checked_names(workloads), checked_names(trl_defaults.split(",")) if trl_defaults else []
    if not workloads and "_bf16" not in processor_facts().get("flags", ""):
        names = [name for name in names if not WORKLOADS[name].bf16]
        print("This processor has no bfloat16, so the workloads in it are left out.")
    chosen = {name: WORKLOADS[name] for name in names if trl}
    tuned = {name: best_settings(each, data) if search else settings(each.trl_rows) for name, each in chosen.items()}
    print(processor(), *(f"TRL's best on {name}: {best}" for name, best in tuned.items()), "", sep="\n")
    print(f"| {_COLUMNS.replace(',', ' |')} |\n{'|---' * len(_COLUMNS.split(','))}|", flush=True)
    results: dict[str, dict[str, Measurement]] = {}
    RESULTS.parent.mkdir(exist_ok=True)
    for name in names:
        workload, sides = WORKLOADS[name], results.setdefault(name, {})
        wanted = [("groupwise", "groupwise", {"with_limit": trl and workload.has_a_limit})]
        if drop_in and not workload.distils:
            wanted.append(("groupwise, drop-in", "drop_in", {}))
        if trl:
            wanted.append(("TRL, tuned", "trl", tuned[name] | {"keep_heap": True}))
        if trl and name in untuned:
            wanted.append(("TRL, defaults", "trl", {}))
        for label, side, options in wanted:
            sides[label] = measure(side, workload, data, steps, **options)
            print(_row(name, label, sides[label], sides["groupwise"]), flush=True)
            if trl:
                RESULTS.write_text(json.dumps(results, default=asdict))


if __name__ == "__main__":
    typer.run(main)
