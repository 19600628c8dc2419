"""A case's line of the table, against what the card is measured to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from benchmarks.gpu.cases import Step, clock

HEADER = (
    "| Case | Step (s) | Sampling | First step (s) | Baseline (s) | Its sampling | Ratio | Update, of peak "
    "| Sampling, of bandwidth |\n" + "|---" * 9 + "|"
)


@dataclass(frozen=True)
class Rates:
    card: str
    operations: float  # a second, in one large bfloat16 product
    bytes: float  # a second, read and written in one large copy

    def __str__(self) -> str:
        return f"{self.card}: {self.operations / 1e12:.0f} TFLOP/s and {self.bytes / 1e9:,.0f} GB/s, as measured"


def measured_rates(device: torch.device, side: int = 8192) -> Rates:
    def seconds(work: Callable[[], object], repeats: int = 10) -> float:
        work()
        began = clock(device)
        for _ in range(repeats):
            work()
        return (clock(device) - began) / repeats

    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    source, target = matrix.repeat(2, 8, 1)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return Rates(
        card, 2 * side**3 / seconds(lambda: matrix @ matrix), 2 * source.nbytes / seconds(lambda: target.copy_(source))
    )


def row(name: str, ours: Sequence[Step], baseline: Sequence[Step], work: tuple[float, float], rates: Rates) -> str:
    assert {step.sampled_tokens for step in ours} == {step.sampled_tokens for step in baseline}
    (sampling, update), (their_sampling, their_update) = (
        (fmean(step.sampling_seconds for step in side[1:]), fmean(step.update_seconds for step in side[1:]))
        for side in (ours, baseline)
    )
    step, theirs, first = sampling + update, their_sampling + their_update, ours[0]
    return (
        f"| `{name}` | {step:.1f} | {sampling:.1f} | {first.sampling_seconds + first.update_seconds:.0f} "
        f"| {theirs:.1f} | {their_sampling:.1f} | {theirs / step:.1f} "
        f"| {work[0] / update / rates.operations:.0%} | {work[1] / sampling / rates.bytes:.0%} |"
    )
