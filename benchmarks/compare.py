"""groupwise beside TRL on two CPU cores or more: python -m benchmarks.compare."""

import json
import os
import platform
import resource
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from benchmarks.workloads import WORKLOADS, Measurement, Workload

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared/gsm8k/train.jsonl"
_PEER = ROOT / ".venv-trl"
_PEER_PACKAGES = ["trl==1.16.0", "torch", "transformers"]
_MEMORY_CAP = 16 << 30
_KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "MALLOC_TOP_PAD_": str(64 << 20)}
_TRL_ROWS = {"chat": 4, "long": 2, "context": 2}  # in a micro-batch


def measure(
    side: str, workload: Workload, data: Path, steps: int, *, keep_heap: bool = False, **settings: Any
) -> Measurement:
    """Runs one side in a process of its own, under the memory cap."""
    python = _peer_python() if side == "trl" else sys.executable
    job = json.dumps({"workload": asdict(workload), "data": str(data.absolute()), "steps": steps, "settings": settings})
    print(f"Measuring {side} on {workload} with {settings}", file=sys.stderr)
    with TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        subprocess.run(
            [python, "-m", f"benchmarks.side_{side}", job, result],
            cwd=ROOT,
            env=os.environ | (_KEEP_HEAP if keep_heap else {}),
            stdout=sys.stderr,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP)),
            check=True,
        )
        print(result.read_text(), file=sys.stderr)
        return Measurement(**json.loads(result.read_text()))


def _peer_python() -> Path:
    python, installed = _PEER / "bin/python", _PEER / ".installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", _PEER], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
        subprocess.run([*install, *_PEER_PACKAGES], check=True, stdout=sys.stderr)
        installed.touch()
    return python


def _trl(name: str, data: Path, steps: int) -> Measurement:
    settings = {"per_device_train_batch_size": _TRL_ROWS[name], "gradient_checkpointing": False}
    return measure("trl", WORKLOADS[name], data, steps, keep_heap=True, **settings)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return f"{names[0].partition(': ')[2] if names else platform.processor()}, {os.cpu_count()} cores"


def _row(name: str, side: str, result: Measurement, ours: Measurement) -> str:
    seconds, sampling = result.mean("seconds"), result.mean("sampling_seconds")
    share = f"{result.mean('limit_seconds') / seconds:.0%}" if result.limit_seconds else ""
    ratio = "" if result is ours else f"{result.seconds_per_token / ours.seconds_per_token:.2f}"
    return (
        f"| `{name}` | {side} | {seconds:.1f} | {sampling:.1f} | {seconds - sampling:.1f} "
        f"| {result.mean('sampled_tokens'):,.0f} | {ratio} | {share} | {result.peak_gib:.1f} "
        f"| {result.start_up_seconds:.0f} |"
    )


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(WORKLOADS)}.")] = None,
    data: Annotated[Path, typer.Option(exists=True, help="GSM8K's training set as JSON Lines.")] = DATA,
    steps: Annotated[int, typer.Option(min=3, help="For each side. The first is dropped.")] = 3,
) -> None:
    if unknown := set(workloads or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"Unknown workload {unknown.pop()!r}. Accepted: {', '.join(WORKLOADS)}.")
    print(processor(), end="\n\n")
    print("| Workload | Trainer | Step (s) | Sampling | Update | Tokens | Ratio | Of limit | Peak GiB | Start-up (s) |")
    print("|---" * 10 + "|", flush=True)
    for name in workloads or WORKLOADS:
        ours = measure("groupwise", WORKLOADS[name], data, steps)
        print(_row(name, "groupwise", ours, ours), flush=True)
        print(_row(name, "TRL", _trl(name, data, steps), ours), flush=True)


if __name__ == "__main__":
    typer.run(main)
