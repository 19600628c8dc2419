"""Writes a model, or its adapter, so that transformers or peft opens it with the log-probs that it had in training."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedModel

from groupwise.errors import Diverged, GroupwiseError, warn
from groupwise.policy.adapter_parts import AdapterParts
from groupwise.policy.adapters import active_adapter, changed_its_base, has_adapter, unwrapped
from groupwise.policy.loading import ModelSource, quiet_transformers
from groupwise.policy.model_folder import replace_model
from groupwise.policy.policies import PlainPolicy
from groupwise.policy.rows import Row
from groupwise.policy.sharding import gathered
from groupwise.policy.stored_base import BASE_FOLDER


def save_model(
    model: Any,
    source: ModelSource,
    folder: Path,
    *,
    merge: bool = False,
    tokenizer: Any = None,
    quantised_by_name: bool = False,
    write_more: Callable[[Path], object] = lambda _: None,
) -> None:
    """Saves `model`, which was loaded from `source`, with its tokenizer.

    Args:
        merge: writes a whole model in place of an adapter.
        tokenizer: in place of the source's.
        quantised_by_name: an adapter names the model that its base was quantised from, as TRL's does.
        write_more: is given the new files' folder, to add others that must appear together with them.
    """
    if merge and not has_adapter(model):
        raise GroupwiseError("merge=True is for a model with an adapter, and this one has none. Remove it.")
    check_finite(unwrapped(model))
    adapter_alone = has_adapter(model) and not merge

    def write(new: Path) -> None:
        if adapter_alone:
            _save_with_its_base(model, source, new, folder, quantised_by_name)
        else:
            _save_whole(AdapterParts.of(model).merged(torch.device("cpu")) if merge else model, new)
        (tokenizer or source.processor or source.tokenizer).save_pretrained(new)
        write_more(new)

    with quiet_transformers():
        replace_model(folder, write, adapter=adapter_alone)


def save_adapter(parts: AdapterParts, folder: Path) -> None:
    """In peft's format."""
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in parts.weights.items()}
    # peft reads DoRA's magnitudes under either name. Under peft's own, transformers would leave them out.
    weights = {name + ".weight" * name.endswith("lora_magnitude_vector"): tensor for name, tensor in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    kind = {"base_model_class": type(parts.base).__name__, "parent_library": type(parts.base).__module__}
    parts.config.inference_mode = True
    parts.config.save_pretrained(str(folder), auto_mapping_dict=None if parts.config.task_type else kind)


@torch.no_grad()
def check_finite(model: PreTrainedModel) -> None:
    """Refuses a model that has diverged. Finite weights can be so large that its log-probs are not."""
    size = gathered(torch.nn.utils.get_total_norm([p for p in model.parameters() if p.requires_grad]))
    if not size.isfinite() or not PlainPolicy(model).score([Row((1, 2), (3, 4))], 1.0)[0].isfinite().all():
        raise Diverged


def _save_with_its_base(model: Any, source: ModelSource, new: Path, folder: Path, quantised_by_name: bool) -> None:
    """The adapter names its base, which is saved too if no name loads it."""
    parts, stored = AdapterParts.of(model).on_the_original_base(source.initial_lora), source.stored_base
    if getattr(parts.base, "is_quantized", False) and quantised_by_name:
        is_named = bool(stored.name) and not changed_its_base(model.peft_config[active_adapter(model)])
    else:
        is_named = stored.equals(parts.base, but_biases=getattr(parts.config, "bias", "none") != "none")
    parts.config.base_model_name_or_path = stored.name if is_named else str(folder.resolve() / BASE_FOLDER)
    if not is_named:
        why = f"is quantised, or differs from what {stored.name!r} loads" if stored.name else "was made in memory"
        warn(f"The adapter's base {why}, so it is saved too, in {BASE_FOLDER} inside the adapter's folder.")
        if getattr(parts.config, "layer_replication", None):  # the base has the copies already
            parts.config.layer_replication = None
            parts.base.load_state_dict({k: v.clone() for k, v in parts.base.state_dict().items()}, assign=True)
        _save_whole(parts.base, new / BASE_FOLDER)
    save_adapter(parts, new)


def _save_whole(model: PreTrainedModel, folder: Path) -> None:
    # transformers can refuse to save generation settings that it loaded, and would lose the weights over them.
    shipped, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = shipped
    shipped.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
