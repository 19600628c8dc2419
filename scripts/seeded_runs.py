"""Prints checksums of seeded runs on tiny models, to show that a change to the code leaves training as it was.

Run `python -m scripts.seeded_runs > FILE` before and after the change, on one machine, and compare the two files.
"""

import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file

from groupwise import Objective, TrainConfig, Trainer
from groupwise.compat import trl
from tests.chats import chat_trainer, follow_scripts
from tests.compat.trl.sides import trainer_of
from tests.processes import on_ranks
from tests.runs import ADAPTIVE, noisy, seed_everything, untimed
from tests.tiny import Echo, rows, tiny_model, tiny_tokenizer, tiny_trainer, vowels, weights
from tests.tiny_vision import picture_rows, tiny_vision_model

_FOUR_UPDATES = {"steps": 6, "steps_per_generation": 2, "num_iterations": 2}


def _checksum(value: Any) -> str:
    data = value.numpy().tobytes() if torch.is_tensor(value) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def _trained(make: Callable[..., Trainer], folder: Path) -> dict[str, str]:
    seed_everything()
    trainer = make(output_dir=folder / "run")
    history = untimed(trainer.train())
    trainer.save(folder / "model")
    saved = sorted(item for file in folder.glob("model/*.safetensors") for item in load_file(file).items())
    return {
        "metrics": _checksum(history),
        "rollouts": _checksum("".join(file.read_text() for file in folder.glob("run/rollouts.jsonl"))),
        "weights": _checksum(torch.cat([tensor.flatten() for _, tensor in saved])),
    }


def _tiny(folder: Path, **options: Any) -> dict[str, str]:
    return _trained(partial(tiny_trainer, **{"steps": 4} | options), folder)


def _on_two_ranks(folder: Path, **options: Any) -> dict[str, str]:
    return on_ranks(2, partial(_tiny, prompts_per_batch=3, **options), folder)[0]


def _with_tools(folder: Path) -> dict[str, str]:
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    def make(**config: Any) -> Trainer:
        return chat_trainer(rows(2), vowels, tools=[add], config={"steps": 2, "learning_rate": 1e-2} | config)

    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    with pytest.MonkeyPatch.context() as patch:
        follow_scripts(patch, [call, "It is three."], ["No idea."])
        return _trained(make, folder)


def _with_pictures(folder: Path) -> dict[str, str]:
    model, processor = tiny_vision_model()
    return _tiny(folder, model=model, tokenizer=processor, data=picture_rows(), steps=2)


def _on_conversations(folder: Path) -> dict[str, str]:
    def make(**config: Any) -> Trainer:
        stored = [row | {"completion": "abc"[: 1 + row["number"] % 3]} for row in rows()]
        settings = TrainConfig(steps=4, prompts_per_batch=3, learning_rate=1e-2, progress=False, **config)
        return Trainer(tiny_model(), conversations=stored, tokenizer=tiny_tokenizer(), config=settings)

    return _trained(make, folder)


def _drop_in(folder: Path) -> dict[str, str]:
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    options = {"max_steps": 4, "beta": 0.1, "num_iterations": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainer = trainer_of(trl, str(folder), rollout_func=None, eval_dataset=rows(5), output_dir=str(folder), **options)
    trainer.callback_handler.callbacks.pop()  # it prints the timings
    trainer.train()
    logs = [{k: v for k, v in step.items() if "per_second" not in k} for step in untimed(trainer.state.log_history)]
    return {"metrics": _checksum(logs), "weights": _checksum(weights(trainer.model))}


RUNS = {
    "plain": partial(_tiny, objective="dapo", evaluate={"data": rows(3), "samples": 2}, eval_steps=2),
    "four updates": partial(_tiny, rewards=noisy, **_FOUR_UPDATES),
    "KL": partial(_tiny, objective=ADAPTIVE, sync_ref_model=True, ref_model_sync_steps=2, **_FOUR_UPDATES),
    "KL in the reward": partial(_tiny, objective=Objective(beta=0.1, use_kl_in_reward=True), **_FOUR_UPDATES),
    "dynamic sampling": partial(_tiny, rewards=noisy, resample_rounds=2, token_budget=20),
    "LoRA": partial(_tiny, peft_config={"r": 2, "target_modules": "all-linear"}, objective=Objective(beta=0.1)),
    "experts": lambda folder: _tiny(folder, model=tiny_model("mixtral"), router_aux_loss_coef=0.5, num_iterations=2),
    "fallback": lambda folder: _tiny(folder, model=tiny_model("bloom")),
    "environment": partial(_tiny, environment=Echo, max_new_tokens=80, max_turn_tokens=3, per_turn_advantages=True),
    "tools": _with_tools,
    "pictures": _with_pictures,
    "conversations": _on_conversations,
    "two ranks": partial(_on_two_ranks, **_FOUR_UPDATES),
    "two ranks, sharded": partial(_on_two_ranks, fsdp=True, objective=ADAPTIVE, **_FOUR_UPDATES),
    "drop-in": _drop_in,
}

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name, run in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(name, run(Path(scratch)), flush=True)
