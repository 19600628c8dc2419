"""Exports a model's weights for another program: under its checkpoint's names, with any adapter merged in."""

from typing import Any

import torch
from torch import Tensor

from groupwise.model.backbone import text_layers
from groupwise.model.lora import (
    AdapterParts,
    active_adapter,
    changed_its_base,
    has_adapter,
    mergeable_layers,
    merged_weight,
    unwrapped,
)


@torch.no_grad()
def exported(model: Any, dtype: torch.dtype, device: torch.device, untied: bool = False) -> dict[str, Tensor]:
    """Returns the weights by their checkpoint names, in `dtype` on `device`, without changing the model.

    Fused experts are split again. Of tied weights only the first is returned, unless `untied`.
    """
    from transformers.core_model_loading import revert_weight_conversion

    unusual = has_adapter(model) and plain_lora_rank(model) is None
    model = AdapterParts.of(model).merged(device) if unusual else unwrapped(model)
    adapted, repeated = set(mergeable_layers(model)), dict(model.named_parameters(remove_duplicate=False)).keys()
    tied, weights = repeated - dict(model.named_parameters()).keys(), {}
    for name, tensor in model.state_dict().items():
        if (name in tied and not untied) or ".lora_" in name:
            continue
        if name.endswith(".base_layer.weight") and (layer := model.get_submodule(name.rsplit(".", 2)[0])) in adapted:
            tensor = merged_weight(layer)
        wanted = dtype if tensor.is_floating_point() else tensor.dtype
        weights[name.replace(".base_layer.", ".")] = tensor.to(device, wanted, copy=name in tied)
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, weights).items()}


def plain_lora_rank(model: Any) -> int | None:
    """Returns the LoRA rank if only ordinary LoRA on the decoder layers' linear layers is trained, and else None."""
    if not has_adapter(model) or (config := model.peft_config[active_adapter(model)]).peft_type != "LORA":
        return None
    inside = {id(p) for layer in text_layers(unwrapped(model)) for p in layer.parameters()}
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    unusual = config.use_dora or config.lora_bias or config.target_parameters or config.layer_replication
    if unusual or config.rank_pattern or config.alpha_pattern or config.fan_in_fan_out or changed_its_base(config):
        return None
    return config.r if all(".lora_" in name and id(p) in inside for name, p in trained.items()) else None
