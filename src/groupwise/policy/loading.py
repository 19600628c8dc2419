"""Loading and saving. Tokenizer and config load first, so that input is checked before the weights are read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from groupwise.errors import GroupwiseError, warn


class ModelSource:
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self._loaded: PreTrainedModel | None = None
        if isinstance(model, str | os.PathLike):
            self.name = os.path.expanduser(model)  # noqa: PTH111 - a hub id is not a path
            with _explained("model", self.name):
                self.config = AutoConfig.from_pretrained(self.name)
            if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
                raise GroupwiseError(f"{self.name!r} is a {self.config.model_type} model, not a causal language model.")
            tokenizer = self.name if tokenizer is None else tokenizer
        elif isinstance(model, PreTrainedModel) and model.can_generate() and not model.config.is_encoder_decoder:
            self._loaded, self.config, self.name = model, model.config, model.name_or_path or type(model).__name__
            if tokenizer is None:
                raise GroupwiseError("A model that is already loaded needs tokenizer=... as well.")
        else:
            raise GroupwiseError(
                f"model must be a hub id, a folder or a transformers causal language model, not {type(model).__name__}."
            )
        self.tokenizer = _tokenizer(tokenizer)

    @property
    def context_length(self) -> int | None:
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length its frequencies follow the longest row, so a row's log-probs would depend on its batch.
            return rope["original_max_position_embeddings"]
        limit = getattr(config, "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    def device(self) -> torch.device | None:
        """The accelerator that a loaded model is already on."""
        return self._loaded.device if self._loaded is not None and self._loaded.device.type != "cpu" else None

    def load(self, device: torch.device) -> PreTrainedModel:
        """In float32 or wider: updates of a usual size round to nothing in half-precision weights."""
        model = self._loaded
        if model is None:
            with _explained("model", self.name), _quiet_transformers():
                model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise GroupwiseError("No parameter of the model requires a gradient. Call model.requires_grad_(True).")
        if self.tokenizer.vocab_size > (embedded := len(model.get_input_embeddings().weight)):
            raise GroupwiseError(
                f"The tokenizer has {self.tokenizer.vocab_size:,} tokens and the model {embedded:,}. "
                "Use the model's own tokenizer."
            )
        return model.to(device, torch.promote_types(model.dtype, torch.float32))


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    if any(".base_layer." in name for name in model.state_dict()) and not getattr(
        model, "_hf_peft_config_loaded", False
    ):
        warn(
            "This model has injected adapters, which from_pretrained will not restore. To open the saved weights, "
            "inject the same adapters into the base model and call load_state_dict."
        )
    folder.mkdir(parents=True, exist_ok=True)  # save_pretrained only logs that a file is in the way
    # transformers can refuse to save generation settings that it loaded, and would lose the weights over them.
    shipped, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with _quiet_transformers():
            model.save_pretrained(folder)
    finally:
        model.generation_config = shipped
    shipped.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    tokenizer.save_pretrained(folder)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its progress bars would litter a log file."""
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _tokenizer(tokenizer: Any) -> PreTrainedTokenizerBase:
    if isinstance(tokenizer, str | os.PathLike):
        with _explained("tokenizer", os.fspath(tokenizer)):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise GroupwiseError(f"tokenizer must be a hub id, a folder or a tokenizer, not {type(tokenizer).__name__}.")
    return tokenizer


@contextmanager
def _explained(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        detail = str(error).strip().partition("\n")[0]
        if isinstance(error, SafetensorError):
            cause = f"Its weights are damaged, cut short or only Git LFS pointers. Fetch them again. ({detail})"
        elif Path(name).is_dir():
            cause = f"The folder does not hold one that transformers can read: {detail}"
        elif not isinstance(error, OSError):
            cause = detail
        else:
            cause = (
                "It is not a folder, and the Hugging Face hub did not provide it. Check the spelling, "
                "the network and, for a private or gated model, that you are logged in."
            )
        raise GroupwiseError(f"Cannot load the {kind} {name!r}. {cause}") from error
