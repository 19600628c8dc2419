"""Takes a model with an adapter apart, to save the two or to merge them. The model itself is never changed."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from groupwise.errors import GroupwiseError, optional_package
from groupwise.policy.adapters import active_adapter, changed_its_base, unwrapped

_PREFIX = "base_model.model."  # of every name in an adapter's file


@dataclass(frozen=True)
class AdapterParts:
    """`config` and `weights`, loaded onto `base`, compute what the model does."""

    base: PreTrainedModel  # shares its tensors with the model
    config: Any
    weights: dict[str, Tensor]

    @classmethod
    def of(cls, model: Any) -> "AdapterParts":
        model, name = unwrapped(model), active_adapter(model)
        weights = _peft().get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        views = (vars(layer).get("kwargs") for layer in model.modules())  # of tied weights, which cannot be copied
        base = deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers(), *views)})
        config = vars(base).pop("peft_config")[name]
        if changed_its_base(config):  # or loading it would change the base a second time
            config.init_lora_weights, config.loftq_config = True, {}
        base._hf_peft_config_loaded = False
        _remove_adapters(base)
        return cls(base, config, {_PREFIX + key: tensor.detach() for key, tensor in weights.items()})

    def on_the_original_base(self, initial: Mapping[str, "InitialLora"]) -> "AdapterParts":
        """Undoes an initialisation such as PiSSA's, which moves a part s B0 A0 of each weight into the adapter.

        W + s B A = (W + s B0 A0) + s [B, -B0] [A; A0], so the original base takes an adapter of twice the rank.
        """
        if not initial:
            return self
        weights, config = dict(self.weights), deepcopy(self.config)
        for name, (first_a, first_b, scaling) in initial.items():
            layer: Any = self.base.get_submodule(name)
            change = scaling * first_b @ first_a
            whole = layer.weight.detach().cpu() + (change if isinstance(layer, nn.Linear) else change.T)
            layer.weight = nn.Parameter(whole, requires_grad=False)
            a, b = (f"{_PREFIX}{name}.lora_{letter}.weight" for letter in "AB")
            weights[a], weights[b] = torch.cat([weights[a].cpu(), first_a]), torch.cat([weights[b].cpu(), -first_b], 1)
        gain = 2**0.5 if config.use_rslora else 2  # keeps s as it is
        config.r, config.lora_alpha = 2 * config.r, gain * config.lora_alpha
        config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
        config.alpha_pattern = {name: gain * alpha for name, alpha in config.alpha_pattern.items()}
        return replace(self, config=config, weights=weights)

    def merged(self, device: torch.device) -> PreTrainedModel:
        """A new model on `device`. A quantised base is dequantised, since quantising the sum would lose the adapter."""
        if getattr(self.config, "layer_replication", None):
            raise GroupwiseError(
                "An adapter with layer_replication cannot be merged. Save it alone, without merge=True."
            )
        try:
            with torch.random.fork_rng(devices=[]):
                model = _peft().get_peft_model(_unquantised_copy(self.base, device), deepcopy(self.config))
            _peft().set_peft_model_state_dict(model, dict(self.weights))
            _untie_adapted_embeddings(model.get_base_model())
            return model.merge_and_unload()
        except RuntimeError as error:
            raise GroupwiseError(
                f"This adapter cannot be merged. Save it alone, without merge=True. ({error})"
            ) from error


InitialLora = tuple[Tensor, Tensor, float]  # A, B and their scaling


def initial_lora(model: Any) -> dict[str, InitialLora]:
    """A copy of each LoRA layer's weights, if its initialisation took them out of the base. Otherwise nothing."""
    model, name = unwrapped(model), active_adapter(model)
    config = model.peft_config[name]
    # What was lost in quantising cannot be put back.
    if not changed_its_base(config) or config.init_lora_weights == "loftq" or getattr(model, "is_quantized", False):
        return {}
    layers = {key: layer for key, layer in model.named_modules() if name in getattr(layer, "r", ())}
    if any(type(layer) is not _peft().tuners.lora.Linear for layer in layers.values()):
        return {}
    return {
        key: (_copied(layer.lora_A[name].weight), _copied(layer.lora_B[name].weight), layer.scaling[name])
        for key, layer in layers.items()
    }


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _remove_adapters(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, _peft().utils.other.AuxiliaryTrainingWrapper):
            child = child.original_module
        if isinstance(child, _peft().tuners.tuners_utils.BaseTunerLayer):
            child = child.get_base_layer()
        setattr(module, name, child)
        _remove_adapters(child)


def _unquantised_copy(base: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    copies: dict[int, Any] = {}
    for layer in base.modules():
        if type(layer).__name__ in ("Linear4bit", "Linear8bitLt"):
            copies[id(layer)] = plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight = nn.Parameter(
                _peft().utils.integrations.dequantize_module_weight(layer).to(device, torch.float32)
            )
            if layer.bias is not None:
                plain.bias = nn.Parameter(layer.bias.to(device, torch.float32, copy=True))
    if getattr(base, "is_quantized", False) and not copies:
        raise RuntimeError("only a base that bitsandbytes has quantised can be dequantised")
    plain_parameters = (p for p in base.parameters() if type(p) is nn.Parameter)
    copy = deepcopy(base, copies | {id(p): nn.Parameter(p.detach().to(device, copy=True)) for p in plain_parameters})
    if copies:
        copy.hf_quantizer.remove_quantization_config(copy)
        copy.is_loaded_in_4bit = copy.is_loaded_in_8bit = False
    return nn.Module.to(copy, device)


def _untie_adapted_embeddings(model: PreTrainedModel) -> None:
    """Merging into a weight that two layers share would change both."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(isinstance(layer, _peft().tuners.tuners_utils.BaseTunerLayer) for layer in ends):
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _peft() -> Any:
    return optional_package("peft", "peft")
