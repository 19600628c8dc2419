"""What a million rows add before the first step, and what a refusal costs: python -m benchmarks.data_size.

Each case runs in a fresh process, on a tiny model with SmolLM2's tokenizer, and is compared with a run on eight rows.
"""

import json
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import pandas
import psutil

from groupwise import GroupwiseError
from groupwise.cli.recipe import read_recipe
from groupwise.rewards import final_number
from tests.chats import chat_trainer
from tests.hostile import FILES

_ROWS = 1_000_000
_CAP = 2 * 2**30  # bytes above the import's own
_STORY = "A shop has {} boxes with {} pens in each, and sells {} pens on each working day of the week. " * 2


def _problems(count: int) -> Iterator[tuple[str, str]]:
    """Of about 230 characters, as GSM8K's are."""
    draw = Random(0).randrange
    for _ in range(count):
        yield _STORY.format(*(draw(10_000) for _ in range(6))) + "How many pens are left?", str(draw(10**7))


def _write(path: Path, count: int) -> None:
    rows: Iterator[dict[str, Any]] = ({"prompt": question, "answer": answer} for question, answer in _problems(count))
    if path.stem != "text":
        rows = (row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows)
    if path.stem == "verl":
        rows = (
            {
                "data_source": "sums",
                "prompt": row["prompt"],
                "reward_model": {"style": "rule", "ground_truth": row["answer"]},
                "extra_info": {"split": "train", "index": number},
            }
            for number, row in enumerate(rows)
        )
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    else:
        getattr(pandas.DataFrame(rows), f"to_{path.suffix[1:]}")(path, index=False)


def _peak_mb() -> float:
    """The process's own: ru_maxrss starts at its parent's."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def _first_step(path: Path) -> tuple[float, float]:
    start = time.perf_counter()
    chat_trainer(path, final_number, config={"max_new_tokens": 2, "max_prompt_length": 400}).train()
    return time.perf_counter() - start, _peak_mb()


def _refusal(path: Path) -> tuple[float, float]:
    cap, before, start = psutil.Process().memory_info().vms + _CAP, _peak_mb(), time.perf_counter()
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    try:
        read_recipe(path) if path.suffix == ".yaml" else chat_trainer(path, final_number)
    except GroupwiseError:
        return time.perf_counter() - start, _peak_mb() - before
    raise AssertionError(f"{path.name} was not refused")


def _alone(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main(folder: Path) -> None:
    _write(few := folder / "text.jsonl", 8)
    base_seconds, base_mb = min(_alone(_first_step, few) for _ in range(2))
    for name in ("text.jsonl", "text.csv", "text.parquet", "chats.jsonl", "verl.parquet"):
        _alone(_write, path := folder / name, _ROWS)
        seconds, mb = _alone(_first_step, path)
        print(f"{name}, {path.stat().st_size / 1e6:.0f} MB: {seconds - base_seconds:.1f} s, {mb - base_mb:.0f} MB")
        path.unlink()
    for name, (make, _) in FILES.items():
        (folder / name).write_bytes(make())
        print("{} is refused: {:.1f} s, {:.0f} MB".format(name, *_alone(_refusal, folder / name)))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
