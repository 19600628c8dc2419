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
from groupwise.policy.stored_base import BASE_FOLDER


def is_adapted(model: Any) -> bool:
    """Whether it is in peft's wrapper."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def unwrapped(model: Any) -> Any:
    return model.get_base_model() if is_adapted(model) else model


def has_adapter(model: Any) -> bool:
    """Whether it has peft's layers, in the wrapper or injected without it."""
    return bool(_adapter_layers(model))


def active_adapter(model: Any) -> str:
    """The name of the one adapter that is trained and saved."""
    layers = _adapter_layers(model)
    names = {name for layer in layers for name in layer.active_adapters}
    if len(names) != 1:
        raise GroupwiseError(f"The model has {len(names)} active adapters, and one is saved. Pick it with set_adapter.")
    if any(layer.merged or layer.disable_adapters for layer in layers):
        raise GroupwiseError("The model's adapter is merged or disabled, so it cannot learn. Unmerge or enable it.")
    return names.pop()


def changed_its_base(config: Any) -> bool:
    """Whether an adapter's initialisation rewrites the base's weights."""
    method = str(getattr(config, "init_lora_weights", "")).lower()
    return method.startswith(("pissa", "olora", "corda", "astra", "lora_ga", "loftq"))


def base_of(name: str) -> str | None:
    """The base model's name, if `name` is a saved adapter."""
    if (file := find_adapter_config_file(name)) is None:
        return None
    lora_config(_peft().PeftConfig.from_pretrained(name))
    if Path(name, BASE_FOLDER, "config.json").exists():  # also if the folder has moved since it was saved
        return str(Path(name, BASE_FOLDER))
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
    names = [f".{name}" for name, _ in model.named_modules()]
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            adapted = _peft().get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise GroupwiseError(f"peft cannot add this adapter: {error} Check peft_config's target_modules.") from error
    # peft complains only if none of them matches. Those that stand for fused experts it has taken off the list.
    listed = adapted.active_peft_config.target_modules
    for target in sorted(listed) if isinstance(listed, set) else ():
        if not any(name.endswith(f".{target}") for name in names):
            adapted.unload()
            raise GroupwiseError(f"The model has no module {target!r}. Check peft_config's target_modules.")
    return adapted


def with_saved_adapter(model: PreTrainedModel, name: str) -> Any:
    return _peft().PeftModel.from_pretrained(model, name, is_trainable=True)


def unsaved_parameters(model: Any) -> list[str]:
    """Those that are trained, and that saving the adapter alone would leave out."""
    if not is_adapted(model) and not getattr(model, "_hf_peft_config_loaded", False):
        return []
    saved = ["lora_", "modules_to_save", "trainable_tokens"]
    saved += ["bias"] * any(getattr(config, "bias", "none") != "none" for config in model.peft_config.values())
    return [name for name, p in model.named_parameters() if p.requires_grad and not any(s in name for s in saved)]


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


def _adapter_layers(model: Any) -> list[Any]:
    if "peft" not in sys.modules:
        return []
    return [layer for layer in model.modules() if isinstance(layer, _peft().tuners.tuners_utils.BaseTunerLayer)]


def _peft() -> Any:
    return optional_package("peft", "peft")
