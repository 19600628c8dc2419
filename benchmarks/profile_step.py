"""Where a step's time goes: python -m benchmarks.profile_step WORKLOAD."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any
from unittest.mock import patch

import torch
import typer

from benchmarks.compare import DataOption, checked_names
from benchmarks.processes import DATA, processor
from benchmarks.side_groupwise import make_trainer
from benchmarks.workloads import WORKLOADS
from groupwise.model.kernels.cpu import library

# An operation counts towards the first part that has a piece of its name.
_PARTS = {
    "Whole layers in sampling": ("kernel decoder_layer",),
    "Other products with weights": ("kernel product", "kernel pair_columns", "_linear_pointwise", "aten::mm", "addmm"),
    "Other attention": ("kernel tree_attention", "kernel paged_attention", "flash_attention"),
    "Norms, SwiGLU, rotations, the head's softmax and the draw": ("kernel ",),
    "AdamW, and any copy of the weights for the sampler": ("_reorder_linear_weight", "_fused_adamw"),
    "Compiled code": ("CompiledFxGraph",),
    "Entering compiled code": ("Dynamo", "Compiled", "Pregraph", "AOTDispatcher", "groupwise::"),
}
_REST = "Other operations, and Python"


class _NamedKernels:
    """The CPU kernels, each of which shows in the profile under its name."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._kernels = load()

    def __getattr__(self, name: str) -> Any:
        return torch.profiler.record_function(f"kernel {name}")(getattr(self._kernels, name))


def main(
    workload: Annotated[str, typer.Argument(help=f"One of {', '.join(WORKLOADS)}.")], data: DataOption = DATA
) -> None:
    """Print the shares of one step's time."""
    profiler = torch.profiler.profile()
    trainer = make_trainer(
        WORKLOADS[checked_names([workload])[0]], data, 2, lambda step: profiler.start() if step["step"] == 1 else None
    )
    with patch.object(library, "library", partial(_NamedKernels, library.library)):
        total = trainer.train()[1]["step_time"]
    profiler.stop()
    seconds = _own_seconds(profiler)
    seconds[_REST] = total - sum(seconds[part] for part in _PARTS)
    print(f"{processor()}: {total:.1f} s under the profiler")
    for part in filter(seconds.get, (*_PARTS, _REST)):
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
