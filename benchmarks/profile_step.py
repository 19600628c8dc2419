"""Where a step's time goes: python -m benchmarks.profile_step WORKLOAD."""

from collections import Counter
from typing import Annotated

import torch
import typer

from benchmarks.compare import DataOption, checked_names
from benchmarks.processes import DATA, processor
from benchmarks.side_groupwise import make_trainer
from benchmarks.workloads import WORKLOADS

# An operation counts towards the first part that has a piece of its name.
_PARTS = {
    "Products with weights": ("_linear_pointwise",),
    "torch's attention kernel": ("flash_attention",),
    "Compiled code, with a step's attention to its own tokens": ("CompiledFxGraph",),
    "Copying weights for the sampler, and AdamW": ("_reorder_linear_weight", "_fused_adamw"),
    "Entering compiled code": ("Dynamo", "Compiled", "Pregraph", "AOTDispatcher", "groupwise::"),
}
_REST = "Other operations, and Python"


def main(
    workload: Annotated[str, typer.Argument(help=f"One of {', '.join(WORKLOADS)}.")], data: DataOption = DATA
) -> None:
    """Print the shares of one step's time."""
    profiler = torch.profiler.profile()
    trainer = make_trainer(
        WORKLOADS[checked_names([workload])[0]], data, 2, lambda step: profiler.start() if step["step"] == 1 else None
    )
    total = trainer.train()[1]["step_time"]
    profiler.stop()
    seconds = _own_seconds(profiler)
    seconds[_REST] = total - sum(seconds[part] for part in _PARTS)
    print(f"{processor()}: {total:.1f} s under the profiler")
    for part in (*_PARTS, _REST):
        print(f"{seconds[part] / total:4.0%}  {part}")


def _own_seconds(profiler: torch.profiler.profile) -> Counter[str]:
    """From the raw events, since `key_averages` takes minutes on a step's worth of them."""
    seconds, enclosing = Counter[str](), []
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda e: (e.start_ns(), -e.end_ns())):
        part = next((part for part, pieces in _PARTS.items() if any(piece in event.name() for piece in pieces)), None)
        if part is not None:
            enclosing = [(end, outer) for end, outer in enclosing if end > event.start_ns()]
            seconds[part] += event.duration_ns() / 1e9
            if enclosing:
                seconds[enclosing[-1][1]] -= event.duration_ns() / 1e9
            enclosing.append((event.end_ns(), part))
    return seconds


if __name__ == "__main__":
    typer.run(main)
