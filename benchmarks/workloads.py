"""The work that both trainers are given, and the record that each returns."""

import json
import resource
import sys
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.hybrid import hybrid_model
from benchmarks.vision import VISION_MODEL, picture_row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
GROUP_SIZE = 8
LEARNING_RATE = 1e-6
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
_FIRST_ROW = 100
_RESULT_TOKENS = 32
_SYSTEM_CHARACTERS = 1135  # 500 tokens, with the tool's schema


@dataclass(frozen=True)
class Workload:
    prompts: int
    new_tokens: int  # in a turn
    worked_examples: int = 0
    turns: int = 1  # with more, a tool answers between them, and the examples are a system prompt
    trl_rows: int = 2  # in a micro-batch: the fastest that the search has found, and where the next one starts
    bf16: bool = False  # for matrix products, over float32 weights
    lora: bool = False
    pictures: bool = False
    hybrid: bool = False
    distils: bool = False  # by the reverse KL over the whole vocabulary, in place of a reward

    @property
    def model(self) -> str:
        return VISION_MODEL if self.pictures else hybrid_model(MODEL) if self.hybrid else MODEL

    @property
    def has_a_limit(self) -> bool:
        """Whether limit.py knows all of its matrix products."""
        return not (self.bf16 or self.lora or self.pictures or self.hybrid or self.distils)

    def rows(self, data: Path, steps: int) -> list[dict[str, Any]]:
        if self.pictures:
            return [picture_row(number) for number in range(steps * self.prompts)]
        problems = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
        examples = "".join(f"{p['question']}\n{p['answer']}\n\n" for p in problems[: self.worked_examples])
        asked = problems[_FIRST_ROW : _FIRST_ROW + steps * self.prompts]
        system = []
        if self.turns > 1:
            system, examples = [{"role": "system", "content": examples[:_SYSTEM_CHARACTERS]}], ""
        return [
            {"prompt": [*system, {"role": "user", "content": examples + p["question"]}], "answer": p["answer"]}
            for p in asked
        ]

    @property
    def completion_tokens(self) -> int:
        """Enough for every turn and result."""
        return self.turns * self.new_tokens + (self.turns - 1) * _RESULT_TOKENS


WORKLOADS = {
    "chat": Workload(prompts=4, new_tokens=128),
    "long": Workload(prompts=2, new_tokens=384, trl_rows=1),
    "context": Workload(prompts=2, new_tokens=32, worked_examples=4),
    "agent": Workload(prompts=2, new_tokens=32, worked_examples=4, turns=4),
    "chat-bf16": Workload(prompts=4, new_tokens=128, trl_rows=4, bf16=True),
    "lora": Workload(prompts=4, new_tokens=128, trl_rows=4, lora=True),
    "vision": Workload(prompts=2, new_tokens=32, pictures=True),
    "hybrid-chat": Workload(prompts=4, new_tokens=128, hybrid=True),
    "hybrid-context": Workload(prompts=2, new_tokens=32, worked_examples=4, trl_rows=1, hybrid=True),
    "distill": Workload(prompts=4, new_tokens=128, trl_rows=8, distils=True),
}


def hashed(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward under which no group is tied, so that no work can be skipped."""
    return [zlib.crc32(json.dumps(ids).encode()) / 2**32 for ids in completion_ids]


@dataclass
class Measurement:
    """The lists have an entry for each step. The first step warms up, and is left out of every mean."""

    start_up_seconds: float = 0.0
    seconds: list[float] = field(default_factory=list)
    sampling_seconds: list[float] = field(default_factory=list)
    sampled_tokens: list[float] = field(default_factory=list)
    limit_seconds: list[float] = field(default_factory=list)
    weights_limit_seconds: list[float] = field(default_factory=list)  # the limit without attention
    skipped_shares: list[float] = field(default_factory=list)
    peak_gib: float = 0.0

    def mean(self, name: str) -> float:
        values = getattr(self, name)
        return fmean(values[1:] or values)

    @property
    def seconds_per_token(self) -> float:
        return self.mean("seconds") / self.mean("sampled_tokens")

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
