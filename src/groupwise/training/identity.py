"""What makes two runs the same run, so that one may continue the other."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import PurePath
from typing import Any
from zlib import crc32

import torch
from torch import nn

from groupwise.data.checksums import digest
from groupwise.data.template import with_dotted_names_as_text
from groupwise.objective.objective import Objective
from groupwise.reporting.records import plain
from groupwise.training.config import TrainConfig

# They change speed, memory, what is kept or what ends a run, and the update by rounding at most.
MAY_CHANGE = (
    *("token_budget", "gradient_checkpointing", "bf16", "torch_compile", "device", "fsdp", "progress", "output_dir"),
    *("vllm_server_base_url", "vllm_server_timeout", "max_staleness"),
    *("eval_steps", "save_steps", "save_total_limit", "metric_for_best_model", "greater_is_better"),
    *("check_rewards", "on_reward_error", "reward_timeout", "reward_workers", "reward_concurrency", "episode_timeout"),
    *("report_to", "project", "run_name"),
)
_PLACES = ("model", "ref_model", "data", "conversations")
_SAMPLED_VALUES = 4096
_SUMMED_VALUES = 1 << 20


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    """Between a run folder's recipe and this run's. An option that the folder's release lacked had its default."""
    defaults = {"config": asdict(TrainConfig()), "objective": Objective().options}
    known = {key: plain(values) | theirs.get(key, {}) for key, values in defaults.items()}
    there, here = dict(_options({**theirs, **known})), dict(_options(plain(ours)))
    if there["lr_scheduler_type"] == "constant" and here["steps"] > there["steps"]:
        there["steps"] = here["steps"]
    if (template := there["prompt_template"]) and with_dotted_names_as_text(template) == here["prompt_template"]:
        there["prompt_template"] = here["prompt_template"]  # 0.1.0 stored it. The checksums tell if the prompts differ
    # peft adds keys from one release to the next.
    names = [name for name in here | there if (name in here and name in there) or "." not in name]
    changed = [name for name in names if there.get(name) != here.get(name) and name in {*here, *theirs}]
    return [f"{name} is {there.get(name)!r:.60} there and {here.get(name)!r:.60} here" for name in changed]


def fingerprints(model: nn.Module) -> dict[str, int]:
    """Of evenly spaced values of each parameter."""
    sums = {"trained": 0, "frozen": 0}
    for parameter in model.parameters():
        values, kind = parameter.data.flatten(), "trained" if parameter.requires_grad else "frozen"
        sample = values[:: 1 + len(values) // _SAMPLED_VALUES].cpu().double()
        sums[kind] = crc32(sample.numpy().tobytes(), sums[kind])
    return sums


def weights_checksum(model: Any, vocabulary: int) -> tuple[str, bool]:
    """A checksum of a model's weights that is the same on any device, and whether it leaves any out.

    It leaves out what a program draws at random each time that it starts: the half of a new adapter that is multiplied
    by zeros, and the embeddings of tokens that were added to the `vocabulary`.
    """
    parameters, sums, skips = dict(model.named_parameters()), [], False
    ends = {
        id(p) for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end for p in end.parameters()
    }
    for name, parameter in parameters.items():
        values = parameter.data
        if (other := _other_half(name)) in parameters and not parameters[other].any():
            values = values[:0]
        elif id(parameter) in ends:
            values = values[:vocabulary]
        skips |= values.shape != parameter.shape
        bits = values.flatten().view(torch.int32 if values.element_size() >= 4 else torch.uint8)
        sums.append(torch.stack([part.sum() for part in bits.split(_SUMMED_VALUES)]).tolist())
    scalings = [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]
    return digest([sums, scalings]), skips


def _other_half(name: str) -> str | None:
    """The matrix that starts at zero, if this is the random one of a LoRA layer."""
    other = name.replace(".lora_A.", ".lora_B.").replace(".lora_embedding_B.", ".lora_embedding_A.")
    return None if other == name else other


def _options(recipe: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in recipe.items():
        if key in ("config", "objective"):
            yield from ((name, item) for name, item in value.items() if name not in MAY_CHANGE)
        elif key == "peft_config":
            yield key, "set"
            unread = ("peft_version", "base_model_name_or_path")
            yield from ((f"{key}.{name}", item) for name, item in value.items() if name not in unread)
        else:
            yield key, _without_folders(value) if key in _PLACES else value


def _without_folders(place: Any) -> Any:
    """A project may move. A checkpoint's own checksums tell whether these are the same weights and prompts."""
    if isinstance(place, list):
        return [each | {"data": _without_folders(each["data"])} for each in place]
    return place and PurePath(place).name
