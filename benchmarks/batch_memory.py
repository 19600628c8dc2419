"""A rank's memory for the batch, with twice the ranks and twice the prompts: python -m benchmarks.batch_memory.

It needs Linux. Each rank first trains on a small batch that fills the same KV cache and micro-batches. The figure is
how far the real batch then raises its peak resident memory, from reading the prompts to the checkpoint.
"""

import sys
from pathlib import Path
from random import Random
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from typing import Any

import torch

from groupwise import Objective
from groupwise.runtime.device import peak_memory
from tests.processes import on_ranks
from tests.tiny import EOS, tiny_model, tiny_trainer, vowels

PROMPTS_A_RANK, TO_WARM_UP, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS = 128, 16, 8, 128, 256
SETUPS: dict[str, dict[str, Any]] = {
    "One update": {},
    "KL, an entropy filter, and a checkpoint in mid-batch": {
        "objective": Objective.preset("grpo", beta=0.1, top_entropy_quantile=0.2),
        "steps_per_generation": 2,
    },
}


def _peak_after(prompts: int, folder: Path, options: dict[str, Any]) -> int:
    model, random = tiny_model("phi", num_hidden_layers=1, max_position_embeddings=512), Random(0)
    model.lm_head.bias.data[EOS] = -100  # so that every rank has as many tokens
    data = [{"prompt": "".join(random.choices(ascii_lowercase[2:], k=PROMPT_TOKENS))} for _ in range(prompts)]
    batch = {"prompts_per_batch": prompts, "group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS, "stop_token_ids": ()}
    # The cache has room for all the rows that run at a time. Preemption would add the engine's memory to the figure.
    limits = {"token_budget": 1024, "kv_cache_tokens": 2 * TO_WARM_UP * (PROMPT_TOKENS + GROUP_SIZE * NEW_TOKENS)}
    tiny_trainer(model, data, vowels, steps=1, output_dir=folder, **batch, **limits, **options).train()
    return peak_memory(torch.device("cpu"))


def _added_by_the_batch(ranks: int, prompts: int, folder: Path, options: dict[str, Any]) -> int:
    torch.set_num_threads(1)  # by default each rank takes every core, and they wait for each other's threads
    before = _peak_after(ranks * TO_WARM_UP, folder / "small", options)
    return _peak_after(prompts, folder / "real", options) - before


def _by_rank(ranks: int, prompts: int, options: dict[str, Any]) -> list[int]:
    with TemporaryDirectory() as scratch:
        added = on_ranks(ranks, _added_by_the_batch, ranks, prompts, Path(scratch), options)
        with Path(scratch, "real/rollouts.jsonl").open() as log:
            assert sum(1 for _ in log) == prompts
    return added


def main(ranks: int) -> None:
    """The last row of a set-up doubles only the prompts, to show that the figure follows what a rank holds."""
    print(
        "| Set-up | Ranks | Prompts | MB on each rank | Growth on the first | Of the largest |",
        "|---" * 6 + "|",
        sep="\n",
    )
    prompts = ranks * PROMPTS_A_RANK
    for name, options in SETUPS.items():
        first: list[int] = []
        for sizes in ((ranks, prompts), (2 * ranks, 2 * prompts), (ranks, 2 * prompts)):
            added = _by_rank(*sizes, options)
            first = first or added
            cells = [name, *sizes, ", ".join(f"{each / 1e6:.0f}" for each in added)]
            cells += [f"{added[0] / first[0] - 1:+.1%}", f"{max(added) / max(first) - 1:+.1%}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
