"""The drop-in's model folders: what they hold, and what is sent to the hub."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.utils import PushInProgress

from groupwise.errors import optional_package
from groupwise.model.lora import active_adapter
from groupwise.model.saving import save_model
from groupwise.runtime.signals import uninterrupted


def save(trainer: Any, folder: Path, write_more: Callable[[Path], object] = lambda _: None) -> None:
    """Writes what transformers' `Trainer` does: the model, its processing class and the arguments. On one rank."""

    def write(new: Path) -> None:
        torch.save(trainer.args._publishable(), new / "training_args.bin")
        write_more(new)

    with uninterrupted():
        save_model(
            trainer.model,
            trainer._native.source,
            folder,
            tokenizer=trainer.processing_class,
            quantised_by_name=True,
            write_more=write,
        )


def push(trainer: Any, checkpoint: Path) -> None:
    """Starts sending the model, and the checkpoint if `hub_strategy` asks for it.

    transformers' own routine would copy files over the last model one by one, and pickle the token beside them.
    """
    args, under_way = trainer.args, trainer.push_in_progress
    is_busy = under_way is not None and not under_way.is_done()
    if not trainer.is_world_process_zero() or args.hub_strategy == "end" or (is_busy and not args.hub_always_push):
        return
    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    trainer.create_model_card()
    save(trainer, Path(args.output_dir))
    uploads: list[dict[str, Any]] = [{"folder_path": args.output_dir, "ignore_patterns": ["_*", "checkpoint-*"]}]
    if place := {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(args.hub_strategy.value):
        uploads.append({"folder_path": str(checkpoint), "path_in_repo": place})
    target = {"repo_id": trainer.hub_model_id, "token": args.hub_token, "revision": args.hub_revision}
    message = f"Training in progress, step {trainer.state.global_step}"
    jobs = [
        trainer._hub.upload_folder(commit_message=message, run_as_future=True, **target, **each) for each in uploads
    ]
    trainer.push_in_progress = PushInProgress([*(under_way.jobs if is_busy else ()), *jobs])


def load_first_half(model: Any, folder: Path) -> None:
    """Loads the trained part of an adapter that was saved at twice its rank, for the original base."""
    weights = load_file(folder / "adapter_model.safetensors")
    for name, tensor in weights.items():
        if name.endswith((".lora_A.weight", ".lora_B.weight")):
            weights[name] = tensor.chunk(2, int(name.endswith(".lora_B.weight")))[0]
    optional_package("peft", "peft").set_peft_model_state_dict(model, weights, active_adapter(model))
