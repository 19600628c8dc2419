"""Each measurement runs in a process of its own, under a memory cap. The peer gets an environment of its own too."""

import json
import os
import platform
import resource
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub.constants import HF_HOME

from benchmarks.workloads import Measurement, Workload

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared/gsm8k/train.jsonl"
PEER = ROOT / ".venv-trl"
_PEER_PACKAGES = ["trl==1.16.0", "torch", "transformers", "peft", "pillow"]
_MEMORY_CAP = 16 << 30
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "MALLOC_TOP_PAD_": str(64 << 20)}


def measure(
    side: str, workload: Workload, data: Path, steps: int, *, keep_heap: bool = False, cache: str = "", **settings: Any
) -> Measurement:
    python = _peer_python() if side == "trl" else sys.executable
    job = json.dumps({"workload": asdict(workload), "data": str(data.absolute()), "steps": steps, "settings": settings})
    print(f"Measuring {side} on {workload} with {settings}", file=sys.stderr)
    with TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        subprocess.run(
            [python, "-m", f"benchmarks.side_{side}", job, result],
            cwd=ROOT,
            # By default with empty compiler caches, so that start-up is what a first run pays.
            env=os.environ
            | {"TORCHINDUCTOR_CACHE_DIR": cache or folder, "XDG_CACHE_HOME": cache or folder, "HF_HOME": HF_HOME}
            | (KEEP_HEAP if keep_heap else {}),
            stdout=sys.stderr,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP)),
            check=True,
        )
        print(result.read_text(), file=sys.stderr)
        return Measurement(**json.loads(result.read_text()))


def processor_facts() -> dict[str, str]:
    """Returns what Linux says of the processor, and nothing on other systems."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def processor() -> str:
    facts = processor_facts()
    family = f" (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else ""
    return f"{facts.get('model name') or platform.processor()}{family}, {os.cpu_count()} cores"


def _peer_python() -> Path:
    python, installed = PEER / "bin/python", PEER / ".installed"
    if not installed.exists() or installed.read_text().split() != _PEER_PACKAGES:
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
        subprocess.run([*install, *_PEER_PACKAGES], check=True, stdout=sys.stderr)
        installed.write_text(" ".join(_PEER_PACKAGES))
    return python
