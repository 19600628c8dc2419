"""Loads a model with its config, tokenizer, image processor and LoRA adapter, and checks that it can be trained.

The config, tokenizer and processor load first, so that input is checked before the weights are read.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import has_file, is_torchvision_available, logging

from groupwise.checks import flag, whole
from groupwise.errors import GroupwiseError, optional_package, unknown_name
from groupwise.model import lora
from groupwise.model.adapter_base import StoredBase
from groupwise.model.lora import AdapterParts, InitialLora, initial_lora
from groupwise.model.vision import has_vision

_WITHOUT_EFFECT = {"image_seq_length", "image_processor_type", "return_tensors", "device", "disable_grouping"}


class ModelSource:
    """A model to train, given as a hub id, a folder, a saved adapter or a loaded model.

    The config, tokenizer and processor are read at once. The weights are not read until `load`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        peft_config: Any = None,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._loaded: Any = None
        self._base: str | None = None  # of a saved adapter
        self.peft_config = None if peft_config is None else lora.lora_config(peft_config)
        inner = lora.unwrapped(model)
        if isinstance(model, str | os.PathLike):
            self.name = os.path.expanduser(model)  # noqa: PTH111 - a hub id is not a path
            with _explaining_errors("model", self.name):
                self._base = lora.base_of(self.name)
            with _explaining_errors("base model" if self._base else "model", self._base or self.name):
                self.config = AutoConfig.from_pretrained(self._base or self.name)
            if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_vision(self.config):
                raise GroupwiseError(f"{self.name!r} is a {self.config.model_type} model, not a causal language model.")
            if tokenizer is None:
                tokenizer = self._base if self._base and not has_file(self.name, "tokenizer_config.json") else self.name
        elif isinstance(inner, PreTrainedModel) and inner.can_generate() and not inner.config.is_encoder_decoder:
            self._loaded, self.config, self.name = model, inner.config, inner.name_or_path or type(inner).__name__
            if inner is not model:
                lora.lora_config(model.active_peft_config)
            if tokenizer is None:
                raise GroupwiseError("A model that is already loaded needs tokenizer=... as well.")
        else:
            raise GroupwiseError(
                f"model must be a hub id, a folder or a transformers causal language model, not {type(model).__name__}."
            )
        if self.peft_config is not None and (self._base or hasattr(inner, "peft_config")):
            raise GroupwiseError("This model has an adapter already, which is trained further. Remove peft_config.")
        self.stored_base = StoredBase(inner.name_or_path if self._loaded is not None else self._base or self.name)
        self.initial_lora: dict[str, InitialLora] = {}
        self.processor = _processor(tokenizer, self.config, processor_kwargs)
        self.tokenizer = _tokenizer(self.processor.tokenizer if self.processor else tokenizer)
        if self.processor and self.processor.chat_template:
            self.tokenizer.chat_template = self.processor.chat_template

    @property
    def context_length(self) -> int | None:
        """Returns the most tokens that a sequence may have, or None if the config sets no limit."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length its frequencies follow the longest row, so a row's log-probs would depend on its batch.
            return rope["original_max_position_embeddings"]
        limit = getattr(config, "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def device(self) -> torch.device | None:
        """Returns the accelerator that a loaded model is already on, or None."""
        return self._loaded.device if self._loaded is not None and self._loaded.device.type != "cpu" else None

    def load(self, device: torch.device, seed: int = 0) -> Any:
        """Returns the model on `device`, in float32 or wider, since usual updates round to nothing in half precision.

        With an adapter, the result is peft's wrapper. `seed` fixes a new adapter's initial weights.
        """
        model = self._read() if self._loaded is None else self._loaded
        if self.tokenizer.vocab_size > (embedded := len(model.get_input_embeddings().weight)):
            raise GroupwiseError(
                f"The tokenizer has {self.tokenizer.vocab_size:,} tokens and the model {embedded:,}. "
                "Use the model's own tokenizer."
            )
        if self.peft_config is not None:
            model = lora.with_new_adapter(model, self.peft_config, seed)
        for layer in model.modules():
            # In eval mode, bitsandbytes would repack the weights for a kernel that has no backward pass.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        # torch's own conversion leaves a quantised model's packed weights alone, where transformers' refuses.
        torch.nn.Module.to(model, device, torch.promote_types(model.dtype, torch.float32))
        if lora.has_adapter(model):
            self.initial_lora = initial_lora(model)
            config = model.peft_config[lora.active_adapter(model)]
            if self._loaded is None and config.layer_replication:  # its layers are not those of the stored base
                self.stored_base.remember(AdapterParts.of(model).base)
        return model

    def _read(self) -> Any:
        with _explaining_errors("model", self.name), quiet_transformers():
            kind = AutoModelForImageTextToText if has_vision(self.config) else AutoModelForCausalLM
            model, found = kind.from_pretrained(self.stored_base.name, dtype=torch.float32, output_loading_info=True)
            if found["missing_keys"]:
                raise GroupwiseError(
                    f"{self._base or self.name!r} has no weights for {min(found['missing_keys'])}, which would be "
                    "random. Use a whole language model. To train it as it is, load it yourself and pass the model."
                )
            if self._base or self.peft_config is not None:
                self.stored_base.remember(model)
            return lora.with_saved_adapter(model, self.name) if self._base else model


def check_trainable(model: Any) -> None:
    """Refuses a model that has nothing to train, would lose trained weights on saving, or is quantised without LoRA."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        fix = (
            "Load its adapter with is_trainable=True, or pass the adapter's folder as the model"
            if hasattr(model, "peft_config")
            else "Call model.requires_grad_(True)"
        )
        raise GroupwiseError(f"No parameter of the model requires a gradient. {fix}.")
    if unsaved := lora.unsaved_parameters(model):
        raise GroupwiseError(
            f"{unsaved[0]} would be trained, and lost when the adapter is saved. Freeze the base model, or name that "
            "module in modules_to_save."
        )
    if getattr(model, "is_quantized", False) and not hasattr(model, "peft_config"):
        raise GroupwiseError("A quantised model's weights cannot be trained. Give peft_config, to train an adapter.")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides transformers' progress bars within the block, since they would litter a log file."""
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _processor(given: Any, config: Any, settings: Mapping[str, Any] | None) -> Any:
    """Returns the configured processor, or None for a text model or a vision model that is given a bare tokenizer."""
    if has_vision(config) and isinstance(given, str | os.PathLike):
        with _explaining_errors("processor", os.fspath(given)):
            given = load_processor(os.fspath(given), config)
    if has_vision(config) and isinstance(given, ProcessorMixin):
        return configured(given, settings or {})
    if settings:
        raise GroupwiseError("processor_kwargs has no effect without a vision model and its processor. Remove it.")
    return None


def _tokenizer(tokenizer: Any) -> PreTrainedTokenizerBase:
    if isinstance(tokenizer, str | os.PathLike):
        with _explaining_errors("tokenizer", os.fspath(tokenizer)):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise GroupwiseError(f"tokenizer must be a hub id, a folder or a tokenizer, not {type(tokenizer).__name__}.")
    return tokenizer


@contextmanager
def _explaining_errors(kind: str, name: str) -> Iterator[None]:
    """Turns an error in loading `name` into a `GroupwiseError` that gives the likely cause."""
    try:
        yield
    except GroupwiseError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        detail = str(error).strip().partition("\n")[0]
        if isinstance(error, SafetensorError):
            cause = f"Its weights are damaged, cut short or only Git LFS pointers. Fetch them again. ({detail})"
        elif Path(name, "run.json").exists():
            cause = f"It is a run's folder. A run of the command saves its model to {Path(name, 'model')}."
        elif Path(name).is_dir():
            cause = f"The folder does not hold one that transformers can read: {detail}"
        elif kind == "base model" and Path(name).is_absolute():
            cause = (
                "If it has moved, put its new place in base_model_name_or_path of the adapter's adapter_config.json."
            )
        elif not isinstance(error, OSError):
            cause = detail
        else:
            cause = (
                "It is not a folder, and the Hugging Face hub did not provide it. Check the spelling, "
                "the network and, for a private or gated model, that you are logged in."
            )
        raise GroupwiseError(f"Cannot load the {kind} {name!r}. {cause}") from error


def load_processor(name: str, config: Any) -> Any:
    """Loads a vision model's processor. Without torchvision, its video processor is left out."""
    optional_package("PIL", "vision")
    kind = PROCESSOR_MAPPING.get(type(config), None)
    if kind is None or "video_processor" not in kind.get_attributes() or is_torchvision_available():
        return AutoProcessor.from_pretrained(name)
    return without_video(kind).from_pretrained(name)


def without_video(kind: Any) -> Any:
    """Returns a subclass of a processor class that has no video processor.

    It keeps the class's name, which is what a saved processor records.
    """
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})


def configured(processor: Any, settings: Mapping[str, Any]) -> Any:
    """Returns a copy of the processor with `settings` applied, so that they are saved with the model.

    An unknown setting is an error, where transformers would ignore it.
    """
    processor = deepcopy(processor)
    of_images = processor.image_processor.to_dict()
    own = ["image_seq_len"] * hasattr(processor, "image_seq_len")
    known = {*of_images, *processor.image_processor.valid_kwargs.__annotations__} - _WITHOUT_EFFECT
    for name, value in settings.items():
        if name in own:
            setattr(processor, name, whole(at_least=1)(name, value))
        elif name in known:
            of_images[name] = flag(name, value) if name.startswith("do_") else value
        else:
            raise unknown_name("key of processor_kwargs", name, sorted({*known, *own}))
    try:
        processor.image_processor = type(processor.image_processor).from_dict(of_images)
    except (TypeError, ValueError) as error:
        raise GroupwiseError(f"The processor refuses processor_kwargs: {error}") from error
    # Some processors have defaults for a call, which would win over the image processor's own.
    for_calls = getattr(processor, "images_kwargs", None) or {}
    processor.images_kwargs = {name: settings.get(name, value) for name, value in for_calls.items()}
    return processor
