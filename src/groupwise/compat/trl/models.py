"""The model and its processing class, from the trainer's arguments."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from groupwise.errors import GroupwiseError, warn
from groupwise.model.loading import ModelSource
from groupwise.model.vision import has_vision

_FOR_EVERY_FILE = ("revision", "trust_remote_code", "token", "cache_dir", "subfolder", "local_files_only")


def model_source(
    model: Any, processing_class: Any, quantization_config: Any, peft_config: Any, args: Any
) -> ModelSource:
    options = {name: value for name, value in (args.model_init_kwargs or {}).items() if name != "device_map"}
    if quantization_config is not None:
        if "quantization_config" in options:
            raise GroupwiseError("quantization_config is given to the trainer and in model_init_kwargs. Keep one.")
        options["quantization_config"] = quantization_config
    named = isinstance(model, str | os.PathLike)
    if options and not named:
        warn("model_init_kwargs and quantization_config have no effect on a model that is already loaded.")
    options = ({"trust_remote_code": True} if args.trust_remote_code else {}) | (options if named else {})
    finding = {name: value for name, value in options.items() if name in _FOR_EVERY_FILE}
    if named and options:
        model = _loaded(model, options, finding, args.device)
    tokenizer = processing_class
    if tokenizer is None and isinstance(model, torch.nn.Module):
        if not (tokenizer := getattr(model, "name_or_path", None)):
            raise GroupwiseError("A model that was built in memory needs processing_class, its tokenizer.")
        if not has_vision(model.config):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer, **finding)
    source = ModelSource(model, tokenizer, peft_config)
    if source.tokenizer.pad_token is None:
        source.tokenizer.pad_token = source.tokenizer.eos_token
    if processing_class is None:  # for a rollout_func that calls generate
        source.tokenizer.padding_side = source.tokenizer.truncation_side = "left"
    return source


def _loaded(name: Any, options: dict[str, Any], finding: dict[str, Any], device: torch.device) -> Any:
    kind = AutoModelForImageTextToText if has_vision(AutoConfig.from_pretrained(name, **finding)) else None
    placed = {} if device.type == "cpu" else {"device_map": device}
    dtype = options.pop("torch_dtype", None) or torch.float32
    return (kind or AutoModelForCausalLM).from_pretrained(name, **{"dtype": dtype} | options | placed)
