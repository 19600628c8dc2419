"""LoRA through peft. It puts its layers inside the transformers model, which every pass then uses as it is."""

import json
import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from groupwise.checks import number, whole
from groupwise.errors import GroupwiseError, optional_package, unknown_name


def is_adapted(model: Any) -> bool:
    """Whether it is in peft's wrapper."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def unwrapped(model: Any) -> Any:
    return model.get_base_model() if is_adapted(model) else model


def base_of(name: str) -> str | None:
    """The base model's name, if `name` is a saved adapter."""
    if (file := find_adapter_config_file(name)) is None:
        return None
    lora_config(_peft().PeftConfig.from_pretrained(name))
    if not (base := json.loads(Path(file).read_text(encoding="utf-8")).get("base_model_name_or_path")):
        raise GroupwiseError(f"The adapter {name!r} names no base model. Load it with peft, and pass the result.")
    return base


def lora_config(given: Any) -> Any:
    """A `LoraConfig` of our own, from one or from its keys."""
    peft = _peft()
    if isinstance(given, Mapping):
        keys = [field.name for field in fields(peft.LoraConfig)]
        if unknown := [key for key in given if key not in keys]:
            raise unknown_name("key of peft_config", unknown[0], keys)
        try:
            given = peft.LoraConfig(**{"task_type": "CAUSAL_LM", **given})
        except (TypeError, ValueError) as error:
            raise GroupwiseError(f"peft refuses peft_config: {error}") from error
    # Other methods, and activated LoRA, act in the wrapper's own forward pass.
    if type(given) is not peft.LoraConfig or given.alora_invocation_tokens:
        raise GroupwiseError(f"An adapter must be LoRA, without invocation tokens, and not {given!r:.60}.")
    whole(at_least=1)("peft_config's r", given.r)
    number(above=0)("peft_config's lora_alpha", given.lora_alpha)
    return deepcopy(given)


def with_new_adapter(model: PreTrainedModel, config: Any, seed: int) -> Any:
    # peft complains only if none of them matches.
    names, listed = [f".{name}" for name, _ in model.named_modules()], config.target_modules
    for target in sorted(listed) if isinstance(listed, set) else ():
        if not any(name.endswith(f".{target}") for name in names):
            raise GroupwiseError(f"The model has no module {target!r}. Check peft_config's target_modules.")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return _peft().get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise GroupwiseError(f"peft cannot add this adapter: {error} Check peft_config's target_modules.") from error


def with_saved_adapter(model: PreTrainedModel, name: str) -> Any:
    return _peft().PeftModel.from_pretrained(model, name, is_trainable=True)


def merged(model: Any) -> PreTrainedModel:
    """A copy: adding an adapter to the base and taking it off again would not restore the base."""
    if model.active_peft_config.layer_replication:
        raise GroupwiseError("An adapter with layer_replication cannot be merged. Save it alone, without merge=True.")
    try:
        copy = deepcopy(model)
        _untie_adapted_embeddings(copy.get_base_model())
        return copy.merge_and_unload()
    except RuntimeError as error:
        raise GroupwiseError(f"This adapter cannot be merged. Save it alone, without merge=True. ({error})") from error


def unsaved_parameters(model: Any) -> list[str]:
    """Those that are trained, and that saving the adapter alone would leave out."""
    if not is_adapted(model) and not getattr(model, "_hf_peft_config_loaded", False):
        return []
    saved = ["lora_", "modules_to_save", "trainable_tokens"]
    saved += ["bias"] * any(getattr(config, "bias", "none") != "none" for config in model.peft_config.values())
    return [name for name, p in model.named_parameters() if p.requires_grad and not any(s in name for s in saved)]


def _untie_adapted_embeddings(model: PreTrainedModel) -> None:
    """Merging into a weight that two layers share would change both."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(isinstance(layer, _peft().tuners.tuners_utils.BaseTunerLayer) for layer in ends):
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def mergeable_layers(model: Any) -> list[Any]:
    """The LoRA layers that equal one product with a changed weight. DoRA and a quantised base do not."""
    if "peft" not in sys.modules:
        return []
    return [
        layer
        for layer in model.modules()
        if type(layer) is _peft().tuners.lora.Linear
        and type(layer.base_layer) is torch.nn.Linear
        and not (layer.lora_variant or layer.merged or layer.disable_adapters or any(layer.lora_bias.values()))
    ]


def merged_weight(layer: Any) -> torch.Tensor:
    """A new tensor, for one of `mergeable_layers`."""
    changes = (layer.get_delta_weight(name) for name in layer.active_adapters if name in layer.lora_A)
    return sum(changes, layer.base_layer.weight)


def _peft() -> Any:
    return optional_package("peft", "peft")
