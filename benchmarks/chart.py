"""Draws the last comparison for the manual: python -m benchmarks.chart."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import typer

from benchmarks.compare import RESULTS
from benchmarks.processes import ROOT
from benchmarks.workloads import Measurement

_OURS, _THEIRS = ("#0b5cad", "#7db7ee"), ("#666666", "#c4c4c4")  # sampling, update


def main(output: Path = ROOT / "docs/step-time.svg") -> None:
    """Draw the results of the last benchmarks.compare."""
    if not RESULTS.exists():
        raise typer.BadParameter("There is nothing to draw. Run python -m benchmarks.compare first.")
    results = json.loads(RESULTS.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "groupwise", "font.family": "sans-serif"})
    bars = [len(sides) for sides in results.values()]
    size = 8, 0.6 + 0.3 * len(bars) + 0.22 * sum(bars)
    figure, panels = plt.subplots(
        len(bars), squeeze=False, sharex=True, height_ratios=bars, figsize=size, layout="constrained"
    )
    for panel, (workload, sides) in zip(panels[:, 0], results.items(), strict=True):
        ours = Measurement(**sides["groupwise"])
        for label, values in sides.items():
            result = Measurement(**values)
            seconds, sampling = result.mean("seconds"), result.mean("sampling_seconds")
            dark, light = _OURS if result == ours else _THEIRS
            panel.barh(label, sampling, color=dark)
            bar = panel.barh(label, seconds - sampling, left=sampling, color=light)
            ratio = "" if result == ours else f" ({result.seconds_per_token / ours.seconds_per_token:.1f}x)"
            panel.bar_label(bar, [f"{seconds:.1f} s{ratio}"], padding=4)
        panel.set_title(workload, loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1, 0].set_xlabel("Seconds a step: sampling (dark), then the update (light). Ratios are per sampled token.")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
